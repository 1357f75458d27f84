#include "server/meta/repair_plan.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <span>

#include "absl/strings/match.h"
#include "store_client/placement.h"

namespace redfs::meta {
namespace {

bool IsOutOfReach(ShardState state) {
  return state == ShardState::kAway || state == ShardState::kLost;
}

std::set<std::string_view> DomainsOf(const std::vector<DeviceId>& ids,
                                     const DeviceStates& devices) {
  std::set<std::string_view> domains;
  for (const DeviceId id : ids) {
    if (const DeviceInfo* device = devices.Find(id)) domains.insert(device->failure_domain);
  }
  return domains;
}

std::vector<DeviceId> OtherColumns(const Group& group, uint32_t column) {
  std::vector<DeviceId> others = group.devices;
  others.erase(others.begin() + column);
  return others;
}

class Planner {
 public:
  Planner(const DeviceStates& devices, const std::optional<std::string>& device_class,
          std::mt19937_64& random)
      : devices_(devices), device_class_(device_class), random_(random) {}

  // A device for a shard of `bytes`, in a failure domain that none of `others` is in.
  absl::StatusOr<DeviceId> Pick(const std::vector<DeviceId>& others, uint64_t bytes) {
    const std::set<std::string_view> taken = DomainsOf(others, devices_);
    const auto state_of = [&](DeviceId id) {
      const DeviceInfo& device = *devices_.Find(id);
      if (!device.up || taken.contains(device.failure_domain) ||
          (device_class_ && !absl::EqualsIgnoreCase(*device_class_, device.device_class))) {
        return DeviceState::kUnreachable;
      }
      const bool fits = device.used_bytes + bytes <= device.capacity_bytes;
      return fits ? DeviceState::kUsable : DeviceState::kFull;
    };
    const auto placement = ChoosePlacement(devices_.map(), {.k = 1, .m = 0}, state_of, random_);
    if (placement.ok()) return placement->devices.front();
    if (ErrnoOf(placement.status()) == ENOSPC) {
      return ErrnoError(ENOSPC, "the devices that could take a shard are full");
    }
    return absl::FailedPreconditionError(fmt::format(
        "every failure domain with a usable device{} holds a shard of the group already; bring a "
        "node back, or add one",
        device_class_ && !device_class_->empty() ? " of class " + *device_class_ : ""));
  }

  // The replicas share one id, so all are written anew.
  absl::Status ReplaceRedo(Group& group) {
    const ShardId old = group.redo->shard;
    const bool is_first = old.origin == group.id.origin;
    Redo redo{RebuiltId(is_first ? old : ShardId{0, old.serial})};
    while (redo.replicas.size() < group.redo->replicas.size()) {
      ASSIGN_OR_RETURN(const DeviceId device, Pick(redo.replicas, group.tail_bytes()));
      redo.replicas.push_back(device);
    }
    group.redo = std::move(redo);
    return absl::OkStatus();
  }

 private:
  const DeviceStates& devices_;
  const std::optional<std::string>& device_class_;
  std::mt19937_64& random_;
};

}  // namespace

DeviceStates::DeviceStates(ClusterMap map, const std::vector<DeviceId>& overdue)
    : map_(std::move(map)) {
  for (size_t index = 0; index < map_.devices.size(); ++index) {
    const DeviceInfo& device = map_.devices[index];
    ShardState state = device.draining ? ShardState::kDraining : ShardState::kSound;
    if (!device.failure.empty()) state = ShardState::kFailing;
    if (!device.up) state = device.failure.empty() ? ShardState::kAway : ShardState::kLost;
    entries_[device.id] = {index, state, device.draining};
  }
  for (const DeviceId device : overdue) entries_.at(device).state = ShardState::kLost;
}

const DeviceInfo* DeviceStates::Find(DeviceId device) const {
  const auto found = entries_.find(device);
  return found != entries_.end() ? &map_.devices[found->second.index] : nullptr;
}

ShardState DeviceStates::Of(DeviceId device) const {
  const auto found = entries_.find(device);
  return found != entries_.end() ? found->second.state : ShardState::kLost;
}

bool DeviceStates::SameStates(const DeviceStates& other) const {
  return entries_ == other.entries_;
}

GroupHealth GroupHealth::Of(const Group& group, std::vector<ShardState> states) {
  const uint32_t width = group.geometry.width();
  std::vector<ShardState> stored;  // An empty column cannot be missed.
  for (uint32_t column = 0; column < width; ++column) {
    if (group.ColumnBytes(column) > 0) stored.push_back(states[column]);
  }
  const std::span<const ShardState> replicas = std::span(states).subspan(width);
  const auto worst = [&](bool (*test)(ShardState)) -> uint32_t {
    return std::max(std::ranges::count_if(stored, test), std::ranges::count_if(replicas, test));
  };
  GroupHealth health{.lacking = worst(IsLacking),
                     .unreadable = worst(IsOutOfReach) > group.geometry.m};
  if (health.lacking > 0) health.spare = static_cast<int>(group.geometry.m - health.lacking);
  health.states = std::move(states);
  return health;
}

bool GroupHealth::IsDue(ShardState state) const {
  return state == ShardState::kAway ? spare <= 0 : state != ShardState::kSound;
}

bool GroupHealth::is_due() const {
  return !unreadable && std::ranges::any_of(states, [this](ShardState one) { return IsDue(one); });
}

std::optional<std::string> ClassOfGroup(const Group& group, const DeviceStates& devices) {
  std::optional<std::string> shared;
  for (const DeviceId id : group.devices) {
    const DeviceInfo* device = devices.Find(id);
    if (device == nullptr) continue;
    if (shared && !absl::EqualsIgnoreCase(*shared, device->device_class)) return std::nullopt;
    shared = device->device_class;
  }
  return shared;
}

bool KeepsDomainsApart(const Group& group, uint32_t column, const DeviceInfo& target,
                       const DeviceStates& devices) {
  return !DomainsOf(OtherColumns(group, column), devices).contains(target.failure_domain);
}

void Reassign(Group& group, uint32_t column, DeviceId target) {
  group.devices[column] = target;
  group.rebuilt[column] = RebuiltId({group.id.origin, group.id.serial + column});
}

absl::StatusOr<Group> PlanRepair(const Group& group, const GroupHealth& health,
                                 const DeviceStates& devices,
                                 const std::optional<std::string>& device_class,
                                 std::mt19937_64& random) {
  // If places are short, they go to the columns that add the most protection.
  std::vector<uint32_t> columns(group.geometry.width());
  std::iota(columns.begin(), columns.end(), 0);
  std::ranges::stable_sort(columns, std::greater(), [&](uint32_t column) {
    return std::pair(group.ColumnBytes(column) > 0, health.states[column]);
  });

  Planner planner(devices, device_class, random);
  Group after = group;
  absl::Status refusal;
  for (const uint32_t column : columns) {
    if (!health.IsDue(health.states[column])) continue;
    const auto target = planner.Pick(OtherColumns(after, column), group.ColumnBytes(column));
    if (target.ok()) Reassign(after, column, *target);
    refusal.Update(target.status());
  }
  if (std::ranges::any_of(std::span(health.states).subspan(columns.size()),
                          [&](ShardState state) { return health.IsDue(state); })) {
    refusal.Update(planner.ReplaceRedo(after));
  }
  if (after == group && !refusal.ok()) return refusal;
  return after;
}

}  // namespace redfs::meta
