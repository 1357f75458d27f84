#include "server/meta/troubled_groups.h"

#include <algorithm>

namespace redfs::meta {
namespace {

// A group is met once for each device on which it has trouble, and counts at the least of them.
bool CountsAt(DeviceId device, const Group& group, const GroupHealth& health) {
  const std::vector<ShardLocation> shards = group.Shards();
  std::set<DeviceId> troubled;
  for (size_t i = 0; i < shards.size(); ++i) {
    if (health.states[i] != ShardState::kSound) troubled.insert(shards[i].device);
  }
  return !troubled.empty() && *troubled.begin() == device;
}

}  // namespace

Task<absl::Status> TroubledGroups::Start() {
  CO_ASSIGN_OR_RETURN(const auto used, co_await ListUsedDevices(stores_));
  CO_ASSIGN_OR_RETURN(const auto damaged, co_await ListDamagedDevices(stores_));
  damaged_devices_.insert(damaged.begin(), damaged.end());
  if (!damaged.empty()) ranges_.push_back({keys::AllDamagedShards(), /*is_damage=*/true});
  for (const DeviceId device : used) {
    if (devices_->Of(device) != ShardState::kSound) {
      ranges_.push_back({keys::GroupsOnDevice(device)});
    }
  }
  started_ = true;
  co_return absl::OkStatus();
}

Task<absl::StatusOr<std::vector<TroubledGroup>>> TroubledGroups::Next() {
  if (!started_) CO_RETURN_IF_ERROR(co_await Start());
  std::vector<TroubledGroup> found;
  if (ranges_.empty()) co_return found;
  CO_ASSIGN_OR_RETURN(auto page, co_await TakeIndexPage(stores_, ranges_.front().keys));
  const bool is_damage = ranges_.front().is_damage;
  if (page.empty()) ranges_.pop_front();

  for (IndexEntry& entry : page) {
    if (is_damage) {
      if (!entry.group || entry.group->BytesIn(keys::LocationOfDamagedShard(entry.key)) == 0) {
        KvStore& files = stores_.FilesOf(entry.at.inode);
        const std::vector<std::string> stale = {entry.key};
        CO_RETURN_IF_ERROR(co_await DeleteOnce(files, stale));
        continue;
      }
      // The other ranges cover all groups of a device that is not sound.
      if (devices_->Of(entry.at.device) != ShardState::kSound) continue;
    }
    if (!entry.group || std::exchange(last_, entry.at) == entry.at) continue;
    CO_ASSIGN_OR_RETURN(GroupHealth health, co_await Assess(entry.at.inode, *entry.group));
    if (CountsAt(entry.at.device, *entry.group, health)) {
      found.push_back({entry.at.inode, *std::move(entry.group), std::move(health)});
    }
  }
  co_return found;
}

Task<absl::StatusOr<GroupHealth>> TroubledGroups::Assess(InodeId inode, const Group& group) {
  std::vector<ShardState> states;
  for (const ShardLocation& shard : group.Shards()) {
    states.push_back(devices_->Of(shard.device));
    if (states.back() == ShardState::kLost || states.back() == ShardState::kAway ||
        !damaged_devices_.contains(shard.device)) {
      continue;
    }
    CO_ASSIGN_OR_RETURN(const bool damaged, co_await Transact(stores_.FilesOf(inode), IsDamaged,
                                                              inode, group.id, shard));
    if (damaged) states.back() = ShardState::kDamaged;
  }
  co_return GroupHealth::Of(group, std::move(states));
}

}  // namespace redfs::meta
