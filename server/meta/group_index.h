// Finds groups by the devices that they use, and the shards of theirs that are known to be damaged.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "proto/group.h"
#include "server/meta/keys.h"
#include "server/meta/stores.h"

namespace redfs::meta {

Task<absl::StatusOr<std::optional<Group>>> FindGroup(Transaction& transaction, InodeId inode,
                                                     GroupId id);

struct IndexEntry {
  std::string key;
  keys::IndexedGroup at;
  std::optional<Group> group;  // None if it has gone, or its record cannot be understood.
};

// Takes a page off the front of a range of GroupOnDevice or DamagedShard keys. Empty at the end.
Task<absl::StatusOr<std::vector<IndexEntry>>> TakeIndexPage(const Stores& stores, KeyRange& range);

// The devices that some group names, and those with a damaged shard. One seek for each.
Task<absl::StatusOr<std::vector<DeviceId>>> ListUsedDevices(const Stores& stores);
Task<absl::StatusOr<std::vector<DeviceId>>> ListDamagedDevices(const Stores& stores);

Task<absl::StatusOr<bool>> IsDamaged(Transaction& transaction, InodeId inode, GroupId id,
                                     ShardLocation shard);

// Records what a node has found, if the group still names the shard: one that was deleted while it
// was being read is not damaged. Returns whether it does. Replacing the shard clears the record.
Task<absl::StatusOr<bool>> MarkDamaged(Transaction& transaction, InodeId inode, GroupId id,
                                       ShardLocation shard);

}  // namespace redfs::meta
