// A job's end of a ring.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <memory>
#include <optional>
#include <span>

#include "usrbio/lib/connection.h"
#include "usrbio/protocol.h"

namespace redfs::job {

using Clock = std::chrono::steady_clock;
using usrbio::Completion;
using usrbio::Operation;
using usrbio::Submission;

inline constexpr Clock::time_point kNoDeadline = Clock::time_point::max();

// The moment at which `clock` will show `time`. Null is no deadline.
Clock::time_point DeadlineOf(const timespec* time, clockid_t clock);

// One thread at a time may push and submit, and one, which may be another, may wait.
class Ring {
 public:
  // `flags` are those of usrbio::CreateRing.
  static int Create(std::shared_ptr<Connection> connection, uint32_t entries, uint64_t flags,
                    std::unique_ptr<Ring>& ring);

  // Does not wait for the requests in flight.
  ~Ring();

  uint32_t entries() const { return entries_; }
  const Connection& connection() const { return *connection_; }

  // How many more requests fit. A request takes up room until Wait() has returned its completion.
  uint32_t room() const {
    return entries_ - (pushed_ - collected_.load(std::memory_order_acquire));
  }

  // The daemon sees the request after Submit(). REQUIRES: room() > 0.
  void Push(const Submission& request) {
    if (!connection_->inherited()) layout_->submission(pushed_++) = request;
  }
  int Submit();

  // Waits for `minimum` completions or the deadline, then takes what is ready and fits, and returns
  // the count. EINTR and ENOTCONN are returned only if nothing is ready.
  int Wait(std::span<Completion> completions, uint32_t minimum, Clock::time_point deadline);

  // A descriptor that becomes readable when a request completes after the start of the latest
  // Wait(), or the daemon goes. For the waiting thread.
  int PollFd();

 private:
  bool IsBroken() const { return layout_->header().broken.load() != 0; }
  uint32_t Ready() const;
  int SleepUntilReady(uint32_t minimum, Clock::time_point deadline);
  int RearmPipe();
  int CheckDaemon(Clock::time_point now);

  std::shared_ptr<Connection> connection_;  // Null until the ring is registered.
  usrbio::RingId id_{};
  PrivateFd file_;
  Mapping memory_;
  std::optional<usrbio::RingLayout> layout_;
  uint32_t entries_ = 0;

  uint32_t pushed_ = 0;

  std::atomic<uint32_t> collected_ = 0;
  PrivateFd pipe_;
  Clock::time_point next_daemon_check_;
};

}  // namespace redfs::job
