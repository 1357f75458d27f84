// Checks a running cluster's names, layouts and shards against each other, and changes nothing.
//
// Names and layouts are checked in one snapshot, where no change can look like damage. The devices
// are listed after that, so whatever seems wrong with a shard is only a suspicion, and is reported
// only if it holds for the group as it is now, both before and after a second look at its shards.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "recovery/findings.h"
#include "rpc/transport.h"

namespace redfs::recovery {

struct FsckOptions {
  std::vector<Address> metadata_servers;
  TransportOptions transport;
  bool read_data = false;
};

struct ShardCount {
  uint64_t shards = 0;
  uint64_t bytes = 0;

  void Add(uint64_t length) {
    ++shards;
    bytes += length;
  }
};

struct FsckSummary {
  std::map<ProblemKind, uint64_t> problems;
  uint64_t damaged_files = 0;
  uint64_t degraded_files = 0;  // And not damaged.

  uint64_t inodes = 0;
  uint64_t groups = 0;
  uint64_t dead_bytes = 0;  // In groups, and named by no extent.
  uint64_t verified_bytes = 0;
  uint64_t moved_shards = 0;  // Lacking, but held where a restore would find them.

  // What the devices hold.
  ShardCount named;
  ShardCount deleting;
  ShardCount backups;
  ShardCount uncommitted;  // No group names them yet, but their writer is alive.
  ShardCount orphans;      // None ever will.

  bool ok() const { return problems.empty(); }
};

// Calls `report` for each problem, once all have been found. An error means that the check could
// not be finished.
Task<absl::StatusOr<FsckSummary>> Fsck(FsckOptions options,
                                       std::function<void(const Problem&)> report);

}  // namespace redfs::recovery
