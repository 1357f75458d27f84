// Points restored layouts at the shards that repair, a drain or rebalancing has moved since.
#pragma once

#include <cstdint>

#include "server/meta/stores.h"
#include "store_client/node_directory.h"

namespace redfs::recovery {

// For each shard that is not where its group says, looks for a successor (see RebuiltId()) on the
// devices of the directory's map. Returns how many it found. REQUIRES: no server uses the stores.
Task<absl::StatusOr<uint64_t>> FindMovedShards(meta::Stores& stores, NodeDirectory& nodes);

}  // namespace redfs::recovery
