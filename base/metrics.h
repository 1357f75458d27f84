// Process-wide measurements. Define each at namespace scope, beside what it measures, with a
// Prometheus-style name; the metrics endpoint publishes it with "redfs_" in front. Thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace redfs {

// A count that only grows, such as "store_read_bytes_total".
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

// A level that goes up and down, such as "memory_used_bytes".
class Gauge {
 public:
  explicit Gauge(const char* name) noexcept;
  Gauge(const Gauge&) = delete;
  Gauge& operator=(const Gauge&) = delete;

  void Set(int64_t value) { value_.store(value, std::memory_order_relaxed); }
  void Add(int64_t amount) { value_.fetch_add(amount, std::memory_order_relaxed); }

  static std::map<std::string, int64_t> Snapshot();

 private:
  const char* name_;
  const Gauge* next_;
  std::atomic<int64_t> value_ = 0;
};

// How long something takes, such as "store_read_seconds".
class Histogram {
 public:
  using Clock = std::chrono::steady_clock;

  // Bucket i holds what took at most 2^i microseconds, and more than the bucket before it. The last
  // bucket has no limit.
  static constexpr size_t kBuckets = 28;

  struct Values {
    std::array<uint64_t, kBuckets> counts = {};
    uint64_t total_nanoseconds = 0;
  };

  // Observes its own lifetime.
  class Timer {
   public:
    explicit Timer(Histogram& histogram) : histogram_(histogram) {}
    Timer(const Timer&) = delete;
    Timer& operator=(const Timer&) = delete;
    ~Timer() { histogram_.Observe(Clock::now() - start_); }

   private:
    Histogram& histogram_;
    Clock::time_point start_ = Clock::now();
  };

  explicit Histogram(const char* name) noexcept;
  Histogram(const Histogram&) = delete;
  Histogram& operator=(const Histogram&) = delete;

  void Observe(std::chrono::nanoseconds elapsed);

  static std::map<std::string, Values> Snapshot();

 private:
  const char* name_;
  const Histogram* next_;
  std::array<std::atomic<uint64_t>, kBuckets> counts_ = {};
  std::atomic<uint64_t> total_nanoseconds_ = 0;
};

}  // namespace redfs
