// Judging groups and choosing places for their shards, on random clusters.
#include <set>

#include "server/meta/repair_plan.h"
#include "tests/support/support.h"

namespace redfs::meta {
namespace {

using enum ShardState;
using testing::Must;

DeviceInfo Device(uint64_t id, uint64_t domain) {
  return {.id = DeviceId{id},
          .node = fmt::format("node{}", id),
          .failure_domain = fmt::format("rack{}", domain),
          .capacity_bytes = kGiB,
          .up = true};
}

// On devices 1 to 6.
Group GroupOf(uint64_t length) {
  Group group{.id = {7, 32}, .length = length, .closed = true};
  group.striped_length = RoundDown(length, group.geometry.stripe_bytes());
  for (uint64_t id = 1; id <= 6; ++id) group.devices.push_back(DeviceId{id});
  return group;
}

GroupHealth HealthOf(const Group& group, const DeviceStates& devices) {
  std::vector<ShardState> states;
  for (const ShardLocation& shard : group.Shards()) states.push_back(devices.Of(shard.device));
  return GroupHealth::Of(group, states);
}

TEST_CASE("a node that is away is waited for, unless the group has no spare") {
  const Group group = GroupOf(kMiB);
  const auto judge = [&](const std::vector<ShardState>& states) {
    return GroupHealth::Of(group, states);
  };
  CHECK_FALSE(judge({kAway, kSound, kSound, kSound, kSound, kSound}).is_due());
  CHECK(judge({kAway, kSound, kSound, kSound, kSound, kAway}).is_due());
  CHECK(judge({kAway, kDamaged, kSound, kSound, kSound, kSound}).IsDue(kAway));
  CHECK_FALSE(judge({kAway, kDraining, kSound, kSound, kSound, kSound}).IsDue(kAway));
  CHECK(judge({kFailing, kSound, kSound, kSound, kSound, kSound}).spare == 1);
  CHECK(judge({kDraining, kSound, kSound, kSound, kSound, kSound}).lacking == 0);
  CHECK(judge({kAway, kLost, kAway, kSound, kSound, kSound}).unreadable);
  CHECK(judge({kDamaged, kDamaged, kLost, kSound, kSound, kSound}).is_due());
}

TEST_CASE("an empty column is not missed, and a redo replica is") {
  CHECK(GroupHealth::Of(GroupOf(100), {kSound, kLost, kLost, kLost, kSound, kSound}).lacking == 0);
  Group group = GroupOf(100);
  group.redo = {{7, 64}, {DeviceId{1}, DeviceId{2}, DeviceId{3}}};
  const std::vector<ShardState> states = {kAway,  kAway, kSound, kSound, kSound,
                                          kSound, kAway, kAway,  kSound};
  CHECK(GroupHealth::Of(group, states).spare == 0);
}

ClusterMap RandomMap(std::mt19937_64& random) {
  ClusterMap map;
  const uint64_t domains = 6 + (random() % 3);
  for (uint64_t id = 1, count = 6 + (random() % 10); id <= count; ++id) {
    DeviceInfo device = Device(id, id <= 6 ? id : 1 + (random() % domains));
    device.device_class = id <= 6 || random() % 3 != 0 ? "qlc" : "tlc";
    const uint64_t fate = random() % 16;
    if (fate == 0) device.up = false;
    if (fate == 1) device.draining = true;
    if (fate == 2) device.failure = "a flush has failed";
    if (fate == 3) device.used_bytes = device.capacity_bytes;
    if (fate != 4) map.devices.push_back(device);
  }
  return map;
}

bool IsUsable(const DeviceInfo& device, const DeviceStates& devices) {
  return devices.Of(device.id) == kSound && device.device_class == "qlc" && device.used_bytes == 0;
}

void CheckDomainsDiffer(const std::vector<DeviceId>& ids, const DeviceStates& devices) {
  std::set<std::string> domains;
  for (const DeviceId id : ids) {
    const DeviceInfo* device = devices.Find(id);
    if (device != nullptr) CHECK(domains.insert(device->failure_domain).second);
  }
}

TEST_CASE("a plan replaces the due shards that it can, in distinct domains of the same class") {
  int replaced = 0;
  int refused = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const DeviceStates devices(RandomMap(random), {});
    Group group = GroupOf(kMiB + 1 + (random() % (200 * kKiB)));
    if (seed % 2 == 0) group.redo = {{7, 64}, {DeviceId{2}, DeviceId{3}, DeviceId{4}}};
    const GroupHealth health = HealthOf(group, devices);
    if (!health.is_due()) continue;
    const auto plan = PlanRepair(group, health, devices, ClassOfGroup(group, devices), random);
    const Group after = plan.value_or(group);
    ++(plan.ok() ? replaced : refused);
    Must(after.Validate());
    CheckDomainsDiffer(after.devices, devices);

    for (uint32_t column = 0; column < 6; ++column) {
      const bool due = health.IsDue(health.states[column]);
      if (after.Column(column) != group.Column(column)) {
        CHECK(due);
        CHECK(after.Column(column).shard != group.Column(column).shard);
        CHECK(IsUsable(*devices.Find(after.devices[column]), devices));
      } else if (due && !plan.ok()) {
        for (const DeviceInfo& device : devices.map().devices) {
          CHECK_FALSE(
              (IsUsable(device, devices) && KeepsDomainsApart(after, column, device, devices)));
        }
      }
    }
    if (after.redo == group.redo) continue;
    CHECK(after.redo->shard != group.redo->shard);
    CheckDomainsDiffer(after.redo->replicas, devices);
    for (const DeviceId id : after.redo->replicas) CHECK(IsUsable(*devices.Find(id), devices));
  }
  CHECK(replaced > 500);
  CHECK(refused > 50);
}

TEST_CASE("however often a redo moves, restored metadata can find it by its serial") {
  ClusterMap map;
  for (uint64_t id = 1; id <= 6; ++id) map.devices.push_back(Device(id, id));
  const DeviceStates devices(map, {});
  Group group = GroupOf(100);
  const ShardId home{7, 64};
  group.redo = {home, {DeviceId{1}, DeviceId{2}, DeviceId{3}}};
  std::vector<ShardState> states(9, kSound);
  states.back() = kDamaged;
  std::mt19937_64 random(1);
  for (int move = 0; move < 3; ++move) {
    const ShardId before = group.redo->shard;
    group = Must(PlanRepair(group, GroupHealth::Of(group, states), devices, std::nullopt, random));
    CHECK(group.redo->shard != before);
    CHECK(group.redo->shard.serial == RebuiltId(home).serial);
  }
}

}  // namespace
}  // namespace redfs::meta
