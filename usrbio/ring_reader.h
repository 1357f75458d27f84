// The daemon's only access to a ring's memory, which the job may change at any moment.
#pragma once

#include <cstdint>
#include <optional>

#include "usrbio/protocol.h"

namespace redfs::usrbio {

// Keeps its own counts, and reads each shared value once.
class RingReader {
 public:
  struct Wakeups {
    bool futex = false;
    bool pipe = false;
  };

  explicit RingReader(RingLayout layout) : layout_(layout) {}

  // A private copy of the next submission, not yet checked. None if the ring is empty or broken.
  std::optional<Submission> Take();

  // Whether the job has claimed more submissions than fit. It is final.
  bool broken() const { return broken_; }

  // The job sees the completion after Publish().
  void Complete(uint64_t user_data, int64_t result);

  // Shows the job the new completions, and that the ring is broken. Returns whom to wake.
  Wakeups Publish();
  bool has_unpublished() const { return completed_ != published_; }

  // Has the job send WakeRing after its next submission. Returns false if one is there already.
  bool FallAsleep();
  void StayAwake() { layout_.header().daemon_asleep.store(0, std::memory_order_relaxed); }

  void* futex() const { return &layout_.header().job_asleep; }

 private:
  RingLayout layout_;
  uint32_t submitted_ = 0;
  uint32_t taken_ = 0;
  uint32_t completed_ = 0;
  uint32_t published_ = 0;
  bool broken_ = false;
};

// Whether `submission` is a read or a write that lies within a buffer of `buffer_bytes`, and
// within the largest possible file.
bool IsValidTransfer(const Submission& submission, uint64_t buffer_bytes);

}  // namespace redfs::usrbio
