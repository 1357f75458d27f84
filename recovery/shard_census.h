// Sets the shards that the metadata names beside those that the devices hold, in bounded memory.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "proto/group.h"
#include "recovery/sorted_list.h"
#include "store_client/node_directory.h"
#include "store_client/shard_list.h"

namespace redfs::recovery {

struct FileGroup {
  InodeId inode{};
  GroupId group;

  friend auto operator<=>(const FileGroup&, const FileGroup&) = default;
};

struct StoredGroup {
  Group group;
  uint64_t live_bytes = 0;
};

// Nothing if the value is no valid GroupRecord.
std::optional<StoredGroup> ParseGroup(const std::string& value);

// What is known of one shard on one device.
struct CountedShard {
  ShardLocation location;
  std::optional<FileGroup> named_by;
  uint64_t needed_bytes = 0;
  bool queued = false;  // For deletion.
  std::optional<ListedShard> held;

  bool lacking() const { return needed_bytes > (held ? held->length : 0); }
};

// Add all, then Sort(), then read.
class ShardCensus {
 public:
  void AddGroup(InodeId inode, const Group& group);
  void AddQueued(const ShardLocation& location);
  // After an error, some of its shards may have been added.
  Task<absl::Status> AddDevice(NodeDirectory& nodes, DeviceId device);

  absl::Status Sort() { return facts_.Sort(); }

  absl::Status ForEach(const std::function<void(const CountedShard&)>& visit);

  // The shards with this serial that devices hold for the inode.
  absl::StatusOr<std::vector<CountedShard>> Find(InodeId inode, uint64_t serial,
                                                 std::optional<uint64_t> origin);

 private:
  struct Fact {
    enum Kind : uint8_t { kHeld, kNamed, kQueued };

    uint64_t serial = 0;
    uint64_t origin = 0;
    DeviceId device{};
    Kind kind = kHeld;
    uint64_t length = 0;
    FileGroup owner;
    MountId writer{};

    friend auto operator<=>(const Fact&, const Fact&) = default;
  };

  // Reads the facts of one shard, and moves `next` past them.
  CountedShard Gather(uint64_t& next);

  SortedList<Fact> facts_;
};

// The bytes that a device holds of a shard, or nothing if it has no such shard or is gone.
Task<absl::StatusOr<std::optional<uint64_t>>> LengthOf(NodeDirectory& nodes,
                                                       ShardLocation location);

}  // namespace redfs::recovery
