// Walks through the groups that have a shard in any state but sound, each once, in bounded memory.
#pragma once

#include <deque>
#include <memory>
#include <set>

#include "server/meta/group_index.h"
#include "server/meta/repair_plan.h"

namespace redfs::meta {

struct TroubledGroup {
  InodeId inode{};
  Group group;
  GroupHealth health;
};

class TroubledGroups {
 public:
  TroubledGroups(const Stores& stores, std::shared_ptr<const DeviceStates> devices)
      : stores_(stores), devices_(std::move(devices)) {}

  // The next few, which may be none. Records of damage to shards that have gone are deleted on the
  // way.
  Task<absl::StatusOr<std::vector<TroubledGroup>>> Next();
  bool done() const { return started_ && ranges_.empty(); }

 private:
  struct Range {
    KeyRange keys;
    bool is_damage = false;
  };

  Task<absl::Status> Start();
  Task<absl::StatusOr<GroupHealth>> Assess(InodeId inode, const Group& group);

  const Stores& stores_;
  const std::shared_ptr<const DeviceStates> devices_;
  bool started_ = false;
  std::set<DeviceId> damaged_devices_;
  std::deque<Range> ranges_;
  keys::IndexedGroup last_;
};

}  // namespace redfs::meta
