// A summary of a cluster, for tools that hold no lease.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task.h"
#include "proto/cluster_map.h"
#include "proto/ids.h"
#include "rpc/transport.h"

namespace redfs {

struct ClusterStatus {
  ClusterId cluster{};
  ClusterMap map;
  uint64_t mounts = 0;  // Leases that have been neither given back nor fenced.
  uint64_t inodes = 0;
  uint64_t pending_file_deletions = 0;   // Unlinked files whose shards are not yet queued.
  uint64_t pending_shard_deletions = 0;  // Shards that their nodes have yet to delete.
  std::string metadata_redundancy;       // A phrase for people, such as "one copy, in RocksDB".
};

// Asks each server in turn, once, and returns the first answer or else the last error.
Task<absl::StatusOr<ClusterStatus>> FetchClusterStatus(Transport& transport,
                                                       std::vector<Address> servers);

}  // namespace redfs
