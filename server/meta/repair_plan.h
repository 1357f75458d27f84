// What is wrong with a group, and where its shards should go. Pure functions of a snapshot.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "proto/cluster_map.h"

namespace redfs::meta {

enum class ShardState : uint8_t {
  kSound,
  kDraining,  // Sound, on a device that is being emptied.
  kAway,      // Its node is down, and is still expected back.
  kFailing,   // Its device has reported a failure, but may still be read.
  kDamaged,   // Missing, short or corrupt on a device that is up.
  kLost,      // Its device is gone, or has been down for the repair delay.
};

inline bool IsLacking(ShardState state) {
  return state != ShardState::kSound && state != ShardState::kDraining;
}

// The devices at one moment.
class DeviceStates {
 public:
  // `overdue` are the devices that have been down for the repair delay.
  DeviceStates(ClusterMap map, const std::vector<DeviceId>& overdue);

  const ClusterMap& map() const { return map_; }
  // Null if the device is gone.
  const DeviceInfo* Find(DeviceId device) const;
  // The state of an undamaged shard on the device.
  ShardState Of(DeviceId device) const;

  // Whether all devices are in the same states, whatever their usage.
  bool SameStates(const DeviceStates& other) const;

 private:
  struct Entry {
    size_t index = 0;
    ShardState state = ShardState::kSound;
    bool draining = false;

    friend bool operator==(const Entry&, const Entry&) = default;
  };

  ClusterMap map_;
  std::map<DeviceId, Entry> entries_;
};

struct GroupHealth {
  static constexpr int kNotUrgent = INT32_MAX;

  // REQUIRES: `states` has one element for each of group.Shards().
  static GroupHealth Of(const Group& group, std::vector<ShardState> states);

  // Whether the time has come to replace a shard in this state.
  bool IsDue(ShardState state) const;
  bool is_due() const;

  std::vector<ShardState> states;
  // The most shards that any of its bytes lack, of the k + m of a stripe or the m + 1 of the redo.
  uint32_t lacking = 0;
  int spare = kNotUrgent;   // How many more it can lose, if it lacks any.
  bool unreadable = false;  // Too many of its shards are out of reach.
};

// The class that all of the group's known devices have, if they agree.
std::optional<std::string> ClassOfGroup(const Group& group, const DeviceStates& devices);

// Whether the column could move to `target` without sharing a failure domain with another column.
bool KeepsDomainsApart(const Group& group, uint32_t column, const DeviceInfo& target,
                       const DeviceStates& devices);

// Gives the column a new shard on `target`.
void Reassign(Group& group, uint32_t column, DeviceId target);

// The group with as many of its due shards replaced as there are places for, on sound devices of
// `device_class`. It is an error if there is a place for none.
absl::StatusOr<Group> PlanRepair(const Group& group, const GroupHealth& health,
                                 const DeviceStates& devices,
                                 const std::optional<std::string>& device_class,
                                 std::mt19937_64& random);

}  // namespace redfs::meta
