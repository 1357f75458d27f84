#include "base/metrics.h"

#include <algorithm>
#include <bit>

#include "base/check.h"

namespace redfs {
namespace {

// Metrics join these lists during static initialisation, before there is a second thread.
constinit const Counter* first_counter = nullptr;
constinit const Gauge* first_gauge = nullptr;
constinit const Histogram* first_histogram = nullptr;

}  // namespace

Counter::Counter(const char* name) noexcept : name_(name), next_(first_counter) {
  first_counter = this;
}

std::map<std::string, uint64_t> Counter::Snapshot() {
  std::map<std::string, uint64_t> values;
  for (const Counter* counter = first_counter; counter != nullptr; counter = counter->next_) {
    values[counter->name_] += counter->value_.load(std::memory_order_relaxed);
  }
  return values;
}

uint64_t Counter::ValueOf(std::string_view name) {
  const auto values = Snapshot();
  const auto found = values.find(std::string(name));
  REDFS_CHECK(found != values.end());
  return found->second;
}

Gauge::Gauge(const char* name) noexcept : name_(name), next_(first_gauge) { first_gauge = this; }

std::map<std::string, int64_t> Gauge::Snapshot() {
  std::map<std::string, int64_t> values;
  for (const Gauge* gauge = first_gauge; gauge != nullptr; gauge = gauge->next_) {
    values[gauge->name_] += gauge->value_.load(std::memory_order_relaxed);
  }
  return values;
}

Histogram::Histogram(const char* name) noexcept : name_(name), next_(first_histogram) {
  first_histogram = this;
}

void Histogram::Observe(std::chrono::nanoseconds elapsed) {
  const auto nanoseconds = static_cast<uint64_t>(std::max<int64_t>(elapsed.count(), 1));
  const size_t bucket = std::min<size_t>(std::bit_width((nanoseconds - 1) / 1000), kBuckets - 1);
  counts_[bucket].fetch_add(1, std::memory_order_relaxed);
  total_nanoseconds_.fetch_add(nanoseconds, std::memory_order_relaxed);
}

std::map<std::string, Histogram::Values> Histogram::Snapshot() {
  std::map<std::string, Values> all;
  for (const Histogram* each = first_histogram; each != nullptr; each = each->next_) {
    Values& values = all[each->name_];
    for (size_t bucket = 0; bucket < kBuckets; ++bucket) {
      values.counts[bucket] += each->counts_[bucket].load(std::memory_order_relaxed);
    }
    values.total_nanoseconds += each->total_nanoseconds_.load(std::memory_order_relaxed);
  }
  return all;
}

}  // namespace redfs
