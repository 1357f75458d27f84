// Process-wide counters.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace redfs {

// A count that only grows. Define one at namespace scope, beside what it counts, with a
// Prometheus-style name such as "store_read_bytes_total". Thread-safe.
class Counter {
 public:
  explicit Counter(const char* name) noexcept;
  Counter(const Counter&) = delete;
  Counter& operator=(const Counter&) = delete;

  void Add(uint64_t amount = 1) { value_.fetch_add(amount, std::memory_order_relaxed); }

  // Every counter of the process, by name.
  static std::map<std::string, uint64_t> Snapshot();
  // REQUIRES: a counter has this name.
  static uint64_t ValueOf(std::string_view name);

 private:
  const char* name_;
  const Counter* next_;
  std::atomic<uint64_t> value_ = 0;
};

}  // namespace redfs
