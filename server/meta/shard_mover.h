// Replaces some shards of a closed group: has a data node make the new ones, and commits them.
#pragma once

#include <memory>
#include <random>
#include <vector>

#include "server/meta/repair_plan.h"
#include "server/meta/upkeep_context.h"

namespace redfs::meta {

struct ShardMove {
  InodeId inode{};
  Group before;
  Group after;
  std::vector<ShardState> states;  // Of before.Shards().
};

class ShardMover {
 public:
  struct Totals {
    uint64_t repaired_shards = 0;  // Those that replaced a shard that was lacking.
    uint64_t moved_shards = 0;
    uint64_t read_bytes = 0;
    uint64_t written_bytes = 0;
  };

  ShardMover(const UpkeepContext& context, Duration repair_delay)
      : context_(context), repair_delay_(repair_delay) {}

  // The devices, as they were at most a moment ago unless `fresh`.
  std::shared_ptr<const DeviceStates> Devices(bool fresh = false);

  // Returns false if the group is no longer `move.before`; the new shards are then deleted, as they
  // are after a failure. A crash leaves them to the sweep for orphans.
  Task<absl::StatusOr<bool>> Run(ShardMove move);

  // Records that a node has found the shard damaged. Returns whether the group still names it.
  Task<absl::StatusOr<bool>> NoteDamage(InodeId inode, GroupId group, ShardLocation shard);
  // Rises with each shard for which it has.
  uint64_t damage_notes() const { return damage_notes_; }

  const Totals& totals() const { return totals_; }
  std::mt19937_64& random() { return random_; }

 private:
  Task<absl::Status> Rebuild(const ShardMove& move, MountId writer);
  Task<absl::StatusOr<bool>> Commit(const ShardMove& move);
  Task<absl::Status> Discard(const ShardMove& move);
  void Count(const ShardMove& move);

  const UpkeepContext& context_;
  const Duration repair_delay_;
  std::shared_ptr<const DeviceStates> devices_;
  Instant devices_until_;
  uint64_t damage_notes_ = 0;
  Totals totals_;
  std::mt19937_64 random_{RandomId()};
};

}  // namespace redfs::meta
