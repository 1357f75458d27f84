// Waits for a non-blocking descriptor to become ready.
#pragma once

#include <cstdint>

#include "base/sync.h"

namespace redfs {

// Edge-triggered: wait only after a call on the descriptor has returned EAGAIN, with no suspension
// in between. Wake-ups may be spurious. The kernel holds none of the caller's memory meanwhile, so
// giving up on a peer needs no cancellation. Must be destroyed before the descriptor is closed.
class FdWatch {
 public:
  explicit FdWatch(int fd);
  FdWatch(const FdWatch&) = delete;
  FdWatch& operator=(const FdWatch&) = delete;
  ~FdWatch();

  Condition::Awaiter Readable();
  Condition::Awaiter Writable();

  // Wakes every waiter, so that it can notice a flag of its owner's.
  void Wake();

 private:
  class Poll;

  Poll* readable_;  // Each frees itself once it is abandoned and the kernel has let go of it.
  Poll* writable_;
};

}  // namespace redfs
