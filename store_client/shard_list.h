// Pages through the shards of one device.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/ids.h"
#include "rpc/connection.h"

namespace redfs {

// The origin of the shards that hold backups of the metadata. No group names them.
inline constexpr uint64_t kBackupOrigin = 0;

struct ListedShard {
  ShardId id;
  InodeId inode{};  // As its first append said.
  MountId writer{};
  uint64_t length = 0;
};

// Lists in order of id. A shard that exists from the first call to the last is listed once; one
// that is made or deleted in between may or may not be.
class ShardLister {
 public:
  static constexpr uint32_t kPageShards = 4096;

  explicit ShardLister(DeviceId device, ShardId from = {}) : device_(device), from_(from) {}

  // Returns the next page, which is empty at the end. After an error it can be called again, with
  // any connection to the device's node. NotFound: that node has no such device.
  Task<absl::StatusOr<std::vector<ListedShard>>> Next(Connection& node,
                                                      uint32_t limit = kPageShards);

 private:
  DeviceId device_;
  ShardId from_;
};

}  // namespace redfs
