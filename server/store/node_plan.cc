#include "server/store/node_plan.h"

#include <algorithm>
#include <map>

#include "server/store/upkeep_worker.h"

namespace redfs::store {
namespace {

constexpr uint64_t kMinDeviceBytes = 16 * kMiB;

// The devices of one NUMA node.
struct Neighbours {
  std::vector<size_t> devices;
  size_t lanes = 1;
};

}  // namespace

size_t LaneCount(const StoreOptions& options) {
  return std::clamp<size_t>(options.threads, 1, std::max<size_t>(options.devices.size(), 1));
}

absl::StatusOr<MemoryPlan> MemoryPlan::For(const StoreOptions& options) {
  const uint64_t devices = std::max<size_t>(options.devices.size(), 1);
  const uint64_t lanes = LaneCount(options);
  const uint64_t budget = options.memory_bytes != 0
                              ? options.memory_bytes
                              : devices * StoreOptions::kDefaultMemoryPerDeviceBytes;
  const uint64_t needed =
      2 * std::max(lanes * BufferPool::kMinBudgetBytes, devices * kMinDeviceBytes);
  if (budget < needed) {
    return absl::InvalidArgumentError(
        fmt::format("give this data node at least {} MiB of memory", needed / kMiB));
  }
  // The smallest budgets leave no room for upkeep, which then comes on top while it works.
  const uint64_t half = (budget - std::min(kUpkeepMemoryBytes, budget - needed)) / 2;
  const uint64_t device_bytes = half / devices;
  MemoryPlan plan{.pool_bytes = half / lanes,
                  .index_bytes = device_bytes * 3 / 8,
                  .store = {.cache_bytes = device_bytes * 3 / 8,
                            .deferred_budget_bytes = std::min(device_bytes / 16, 32 * kMiB)}};
  if (options.deferred_limit_bytes) plan.store.deferred_limit_bytes = *options.deferred_limit_bytes;
  return plan;
}

LanePlan LanePlan::For(std::span<const std::optional<int>> numa_node_of_device, size_t lanes) {
  REDFS_CHECK(lanes > 0 && lanes <= numa_node_of_device.size());
  std::map<std::optional<int>, Neighbours> groups;
  for (size_t device = 0; device < numa_node_of_device.size(); ++device) {
    groups[numa_node_of_device[device]].devices.push_back(device);
  }
  if (groups.size() > lanes) {
    return For(std::vector<std::optional<int>>(numa_node_of_device.size()), lanes);
  }
  for (size_t given = groups.size(); given < lanes; ++given) {
    const auto load = [](const auto& group) {
      return static_cast<double>(group.second.devices.size()) / group.second.lanes;
    };
    ++std::ranges::max_element(groups, {}, load)->second.lanes;
  }
  LanePlan plan{.lane_of_device = std::vector<size_t>(numa_node_of_device.size())};
  for (const auto& [node, group] : groups) {
    for (size_t i = 0; i < group.devices.size(); ++i) {
      plan.lane_of_device[group.devices[i]] = plan.numa_node_of_lane.size() + (i % group.lanes);
    }
    plan.numa_node_of_lane.insert(plan.numa_node_of_lane.end(), group.lanes, node);
  }
  return plan;
}

}  // namespace redfs::store
