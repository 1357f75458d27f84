// Measures the IO that programs ask of a node, which upkeep yields to.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/units.h"

namespace redfs::store {

// Thread-safe.
class ForegroundMeter {
 public:
  // A small call costs a device about as much as one of 64 KiB.
  void Add(uint64_t bytes) {
    bytes_.fetch_add(std::max(bytes, 64 * kKiB), std::memory_order_relaxed);
  }

  // What was added since the last call.
  uint64_t Take() { return bytes_.exchange(0, std::memory_order_relaxed); }

 private:
  std::atomic<uint64_t> bytes_ = 0;
};

}  // namespace redfs::store
