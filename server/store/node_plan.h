// How a data node shares out its memory and threads among its devices. It does no IO.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/store/shard_store.h"
#include "server/store/store_server.h"

namespace redfs::store {

struct MemoryPlan {
  static absl::StatusOr<MemoryPlan> For(const StoreOptions& options);

  uint64_t pool_bytes = 0;   // For each lane.
  uint64_t index_bytes = 0;  // For each device, as is `store`.
  ShardStoreOptions store;
};

// How many network threads the node runs. One with no device would get no calls.
size_t LaneCount(const StoreOptions& options);

struct LanePlan {
  // Gives each lane devices of one NUMA node if there are lanes enough, and about as many as the
  // others. REQUIRES: 0 < lanes <= the number of devices.
  static LanePlan For(std::span<const std::optional<int>> numa_node_of_device, size_t lanes);

  std::vector<size_t> lane_of_device;
  std::vector<std::optional<int>> numa_node_of_lane;
};

}  // namespace redfs::store
