// Counting in tests.
#pragma once

#include <cstdint>

#include "base/metrics.h"

namespace redfs::testing {

// How much a counter has grown since this was made.
class Growth {
 public:
  explicit Growth(const char* counter) : counter_(counter), start_(Counter::ValueOf(counter)) {}
  uint64_t operator()() const { return Counter::ValueOf(counter_) - start_; }

 private:
  const char* counter_;
  uint64_t start_;
};

}  // namespace redfs::testing
