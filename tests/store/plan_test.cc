// How a node shares out its memory and threads.
#include <map>
#include <random>

#include "server/store/node_plan.h"
#include "server/store/upkeep_worker.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

TEST_CASE("lanes keep to one NUMA node, and share its devices evenly") {
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::vector<std::optional<int>> numa_nodes(1 + (random() % 24));
    for (auto& node : numa_nodes) node = random() % 3;
    const size_t lanes = 1 + (random() % numa_nodes.size());
    CAPTURE(round);
    const LanePlan plan = LanePlan::For(numa_nodes, lanes);
    REQUIRE(plan.numa_node_of_lane.size() == lanes);
    std::vector<int> loads(lanes);
    bool local = true;
    for (size_t device = 0; device < numa_nodes.size(); ++device) {
      const size_t lane = plan.lane_of_device[device];
      ++loads.at(lane);
      local &= plan.numa_node_of_lane[lane] == numa_nodes[device];
    }
    REQUIRE((local || lanes < 3));
    std::map<std::optional<int>, std::vector<int>> by_node;
    for (size_t i = 0; i < lanes; ++i) by_node[plan.numa_node_of_lane[i]].push_back(loads[i]);
    for (const auto& [node, shares] : by_node) {
      const auto [least, most] = std::ranges::minmax(shares);
      REQUIRE((least > 0 && most - least <= 1));
    }
  }
}

TEST_CASE("the parts of a node's memory fit its budget") {
  StoreOptions options{.devices = std::vector<DeviceOptions>(GENERATE(1, 24))};
  options.threads = GENERATE(1, 24);
  const uint64_t devices = options.devices.size();
  const MemoryPlan plan = testing::Must(MemoryPlan::For(options));
  const uint64_t per_device =
      plan.index_bytes + plan.store.cache_bytes + plan.store.deferred_budget_bytes;
  CHECK(plan.pool_bytes >= BufferPool::kMinBudgetBytes);
  CHECK(LaneCount(options) * plan.pool_bytes + devices * per_device + kUpkeepMemoryBytes <=
        devices * StoreOptions::kDefaultMemoryPerDeviceBytes);
  options.memory_bytes = LaneCount(options) * 128 * kMiB - 1;
  CHECK(absl::IsInvalidArgument(MemoryPlan::For(options).status()));
}

}  // namespace
}  // namespace redfs::store
