#include "base/memory_region.h"

#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <vector>

namespace redfs {
namespace {

struct Registry {
  struct Entry {
    std::span<char> memory;
    MemoryRegion::Pin pin;
  };

  std::shared_mutex mutex;
  std::map<const char*, Entry> regions;
  MemoryRegion::Pinner pinner;  // Never changes once `pinned` is set.
  std::atomic<bool> pinned = false;
};

// Never destroyed, as static objects may own regions.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

}  // namespace

absl::StatusOr<std::unique_ptr<MemoryRegion>> MemoryRegion::Add(std::span<char> memory) {
  Registry& registry = TheRegistry();
  Registry::Entry entry{memory};
  std::unique_lock lock(registry.mutex);
  if (registry.pinned) {
    lock.unlock();  // Transfers go on meanwhile.
    ASSIGN_OR_RETURN(entry.pin, registry.pinner(memory));
    lock.lock();
  }
  registry.regions[memory.data()] = std::move(entry);
  return std::unique_ptr<MemoryRegion>(new MemoryRegion(memory.data()));
}

MemoryRegion::~MemoryRegion() {
  Registry& registry = TheRegistry();
  std::unique_lock lock(registry.mutex);
  const auto removed = registry.regions.extract(start_);
  lock.unlock();  // Unpinning is slow too.
}

absl::Status MemoryRegion::PinAll(Pinner pinner) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  if (registry.pinned) return absl::OkStatus();
  std::vector<Pin> pins;
  for (const auto& [start, entry] : registry.regions) {
    ASSIGN_OR_RETURN(pins.emplace_back(), pinner(entry.memory));
  }
  auto pin = pins.begin();
  for (auto& [start, entry] : registry.regions) entry.pin = std::move(*pin++);
  registry.pinner = std::move(pinner);
  registry.pinned = true;
  return absl::OkStatus();
}

bool MemoryRegion::AllPinned() { return TheRegistry().pinned; }

MemoryRegion::Pin MemoryRegion::PinOf(std::span<const char> memory) {
  Registry& registry = TheRegistry();
  const std::shared_lock lock(registry.mutex);
  const auto next = registry.regions.upper_bound(memory.data());
  if (next == registry.regions.begin()) return nullptr;
  const Registry::Entry& entry = std::prev(next)->second;
  const char* end = entry.memory.data() + entry.memory.size();
  return std::less_equal()(memory.data() + memory.size(), end) ? entry.pin : nullptr;
}

}  // namespace redfs
