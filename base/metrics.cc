#include "base/metrics.h"

#include "base/check.h"

namespace redfs {
namespace {

// Counters join this list during static initialisation, before there is a second thread.
constinit const Counter* first_counter = nullptr;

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

}  // namespace redfs
