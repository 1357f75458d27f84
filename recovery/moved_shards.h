// Points restored layouts at the shards that repair, a drain or rebalancing has moved since.
#pragma once

#include <cstdint>

#include "recovery/shard_census.h"
#include "server/meta/stores.h"
#include "store_client/node_directory.h"

namespace redfs::recovery {

// For each shard that is not where the group says, looks for a successor (see RebuiltId()) in the
// sorted census. Returns how many it found.
absl::StatusOr<uint64_t> PointAtMovedShards(ShardCensus& census, InodeId inode, Group& group);

// Does that for all stored groups, with the devices of the directory's map.
// REQUIRES: no server uses the stores.
Task<absl::StatusOr<uint64_t>> FindMovedShards(meta::Stores& stores, NodeDirectory& nodes);

}  // namespace redfs::recovery
