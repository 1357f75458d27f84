// The event loop: one per thread, on io_uring, serving sockets, devices, timers and /dev/fuse.
#pragma once

#include <coroutine>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

#include "base/fd.h"
#include "base/status.h"
#include "base/task.h"
#include "base/units.h"

struct io_uring;
struct io_uring_sqe;

namespace redfs {

// Receives the result of one io_uring submission, and must live until then.
class IoCompletion {
 public:
  // `result` and `flags` are those of the completion entry.
  virtual void OnComplete(int result, uint32_t flags) = 0;

 protected:
  ~IoCompletion() = default;
};

// Only Post() may be called from another thread.
//
// A turn takes completions, fires timers, resumes every ready coroutine, runs the end-of-turn
// actions, and then submits all that was queued with one system call.
class Loop {
 public:
  // Makes the calling thread's loop. The error says what to do if io_uring is blocked.
  static absl::StatusOr<std::unique_ptr<Loop>> Create();
  static Loop& Current();
  // Whether the calling thread is this loop's.
  bool IsCurrent() const;

  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  // Turns the loop until `task` ends, and returns its result. Not for use inside a coroutine.
  template <typename T>
  T Run(Task<T> task) {
    if constexpr (std::is_void_v<T>) {
      RunToEnd(std::move(task));
    } else {
      task_internal::Result<T> result;
      RunToEnd(StoreResult(std::move(task), result));
      return result.Take();
    }
  }

  // Resumes `coroutine` later in this turn.
  void Schedule(std::coroutine_handle<> coroutine) { ready_.push_back(coroutine); }

  // Runs `action` once no coroutine is ready, which is the moment to send a batch.
  void AtEndOfTurn(std::function<void()> action) { end_of_turn_.push_back(std::move(action)); }

  // Runs `action` on this loop's thread. Thread-safe; actions from one thread keep their order.
  void Post(std::function<void()> action);

  // An entry for the caller to fill with an io_uring_prep_* function, at once. It is submitted at
  // the end of the turn. With a null `completion` the result is dropped.
  io_uring_sqe* NewSubmission(IoCompletion* completion);

  // Pins `region` once, so that IO to it need not each time. A loop has at most one such region,
  // whose pages must not be replaced. The locked-memory limit is the usual cause of failure.
  absl::Status RegisterMemory(std::span<char> region);
  void UnregisterMemory();
  // The buffer index for io_uring's fixed operations, if the bytes are registered.
  std::optional<uint16_t> RegisteredIndexOf(std::span<const char> bytes) const;

  // The time at which this turn began.
  Instant now() const { return now_; }

 private:
  friend class Timer;
  class Wakeup;

  Loop(std::unique_ptr<io_uring> ring, Fd event);

  template <typename T>
  static Task<> StoreResult(Task<T> task, task_internal::Result<T>& result) {
    result.return_value(co_await task);
  }

  void RunToEnd(Task<> task);
  void RunReady();
  void SubmitAndWait(bool may_sleep);
  void FireTimers();
  void RunPosted();

  std::unique_ptr<io_uring> ring_;
  std::unique_ptr<Wakeup> wakeup_;
  std::span<char> registered_;
  Instant now_ = Clock::now();
  std::vector<std::coroutine_handle<>> ready_;
  std::vector<std::coroutine_handle<>> resuming_;
  std::vector<std::function<void()>> end_of_turn_;
  std::multimap<Instant, class Timer*> timers_;

  std::mutex posted_mutex_;
  std::vector<std::function<void()>> posted_;
};

// Calls a function once, on the current loop, unless cancelled or destroyed first.
class Timer {
 public:
  Timer() = default;
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { Cancel(); }

  // Replaces any earlier setting. `action` may set the timer again, or destroy it.
  void Set(Duration delay, std::function<void()> action);
  void Cancel();
  bool is_set() const { return loop_ != nullptr; }

 private:
  friend class Loop;

  Loop* loop_ = nullptr;
  std::multimap<Instant, Timer*>::iterator entry_;
  std::function<void()> action_;
};

// One io_uring operation that a coroutine waits for:
//
//   IoOperation read;
//   io_uring_prep_read(read.Prepare(), fd, data, size, offset);
//   const int result = co_await read;
class IoOperation final : public IoCompletion {
 public:
  io_uring_sqe* Prepare() {
    done_ = false;
    return Loop::Current().NewSubmission(this);
  }

  struct Awaiter {
    bool await_ready() const { return operation->done_; }
    void await_suspend(std::coroutine_handle<> waiter) const { operation->waiter_ = waiter; }
    int await_resume() const { return operation->result_; }

    IoOperation* operation;
  };
  Awaiter operator co_await() { return {this}; }

 private:
  void OnComplete(int result, uint32_t flags) override;

  std::coroutine_handle<> waiter_;
  int result_ = 0;
  bool done_ = false;
};

Task<> Sleep(Duration delay);

// Resumes in the next turn, after the loop has looked for completions.
Task<> Yield();

}  // namespace redfs
