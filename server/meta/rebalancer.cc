#include "server/meta/rebalancer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/log.h"

namespace redfs::meta {
namespace {

constexpr Duration kRebalanceTick = std::chrono::milliseconds(500);
constexpr Duration kRebalanceRetryDelay = std::chrono::seconds(5);

// A share of less than this is not worth a walk through the index.
constexpr int64_t kLeastShareBytes = 1 * kMiB;

// A device's share is the part of its capacity that is in use in its whole class.
std::map<DeviceId, int64_t> MeasureExcess(const DeviceStates& devices) {
  std::map<std::string, std::vector<const DeviceInfo*>> classes;
  for (const DeviceInfo& device : devices.map().devices) {
    if (devices.Of(device.id) != ShardState::kSound || device.capacity_bytes == 0) continue;
    classes[absl::AsciiStrToLower(device.device_class)].push_back(&device);
  }
  std::map<DeviceId, int64_t> excess;
  for (const auto& [name, members] : classes) {
    double used = 0;
    double capacity = 0;
    for (const DeviceInfo* device : members) {
      used += device->used_bytes;
      capacity += device->capacity_bytes;
    }
    for (const DeviceInfo* device : members) {
      excess[device->id] = device->used_bytes - (used / capacity * device->capacity_bytes);
    }
  }
  return excess;
}

bool IsOwed(const std::map<DeviceId, int64_t>& excess, DeviceId device) {
  const auto found = excess.find(device);
  return found != excess.end() && -found->second >= kLeastShareBytes;
}

bool IsAny(const DeviceStates& devices, ShardState state) {
  return std::ranges::any_of(devices.map().devices, [&](const DeviceInfo& device) {
    return devices.Of(device.id) == state;
  });
}

}  // namespace

Task<absl::Status> Rebalancer::Load() {
  const std::string key = keys::Balance();
  CO_ASSIGN_OR_RETURN(const auto record, co_await Transact(context_.stores.names(),
                                                           GetRecord<wire::BalanceRecord>, key));
  if (!record) co_return absl::OkStatus();
  for (const uint64_t device : record->settled_devices()) settled_.insert(DeviceId{device});
  co_return absl::OkStatus();
}

Task<absl::Status> Rebalancer::Store(std::set<DeviceId> settled) {
  if (settled == settled_) co_return absl::OkStatus();
  wire::BalanceRecord record;
  for (const DeviceId device : settled) record.add_settled_devices(Raw(device));
  CO_RETURN_IF_ERROR(
      co_await PutOnce(context_.stores.names(), keys::Balance(), record.SerializeAsString()));
  settled_ = std::move(settled);
  co_return absl::OkStatus();
}

std::vector<DeviceId> Rebalancer::Newcomers(const DeviceStates& devices) const {
  std::vector<DeviceId> newcomers;
  for (const DeviceInfo& device : devices.map().devices) {
    if (devices.Of(device.id) == ShardState::kSound && !settled_.contains(device.id)) {
      newcomers.push_back(device.id);
    }
  }
  return newcomers;
}

void Rebalancer::Report(wire::UpkeepStatus& status) {
  if (tasks_.size() == 0) return;
  const std::shared_ptr<const DeviceStates> devices = mover_.Devices();
  Excess excess = excess_.empty() ? MeasureExcess(*devices) : excess_;
  uint64_t left = 0;
  for (const DeviceId device : Newcomers(*devices)) {
    status.set_rebalancing(status.rebalancing() || !excess_.empty() || IsOwed(excess, device));
    left += std::max<int64_t>(0, -excess[device]);
  }
  if (status.rebalancing()) status.set_rebalance_bytes_left(left);
}

Task<absl::Status> Rebalancer::NoteFounders(const wire::Heartbeat& heartbeat) {
  if (tasks_.size() == 0) co_return absl::OkStatus();
  for (const wire::DeviceReport& report : heartbeat.devices()) {
    const DeviceId device{report.id()};
    if (context_.nodes.HasDevice(device)) continue;
    founders_.erase(device);
    KeyRange range = keys::AllGroupsOnDevices();
    CO_ASSIGN_OR_RETURN(const auto page, co_await TakeIndexPage(context_.stores, range));
    if (page.empty()) founders_.insert(device);
  }
  co_return absl::OkStatus();
}

// What `settled_` should be by now. A drain that is undone leaves a newcomer.
std::set<DeviceId> Rebalancer::TakeSettled(const DeviceStates& devices) {
  std::set<DeviceId> settled;
  for (const DeviceInfo& device : devices.map().devices) {
    const bool founder = founders_.erase(device.id) > 0;
    if ((founder || settled_.contains(device.id)) && !device.draining) settled.insert(device.id);
  }
  return settled;
}

// A newcomer is judged once, so the usage must be whole: every node has reported since the newcomer
// was seen and since repair last wrote, and none is being waited for.
Task<> Rebalancer::Run() {
  std::shared_ptr<const DeviceStates> seen;
  std::vector<DeviceId> newcomers;
  std::optional<Instant> calm_since;
  while (co_await tasks_.Sleep(kRebalanceTick)) {
    const std::shared_ptr<const DeviceStates> devices = mover_.Devices();
    if (std::exchange(seen, devices) == devices && newcomers.empty()) continue;

    absl::Status status = co_await Store(TakeSettled(*devices));
    const std::vector<DeviceId> earlier = std::exchange(newcomers, Newcomers(*devices));
    if (newcomers.empty() || newcomers != earlier || !repairer_.idle() ||
        IsAny(*devices, ShardState::kAway)) {
      calm_since.reset();
    } else if (!calm_since) {
      calm_since = Clock::now();
    } else if (status.ok() && context_.nodes.IsUsageNewerThan(*calm_since)) {
      status = co_await Settle(newcomers);
      excess_.clear();
      calm_since.reset();
    }
    if (status.ok() || tasks_.stopping()) continue;
    LogWarning("rebalancing pauses: {}", status);
    co_await tasks_.Sleep(kRebalanceRetryDelay);
  }
}

Task<absl::Status> Rebalancer::Settle(std::vector<DeviceId> newcomers) {
  const std::shared_ptr<const DeviceStates> devices = mover_.Devices(/*fresh=*/true);
  if (!repairer_.idle()) co_return absl::AbortedError("a device has come or gone");
  const Excess excess = MeasureExcess(*devices);
  std::vector<DeviceId> owed = newcomers;
  std::erase_if(owed, [&](DeviceId device) { return !IsOwed(excess, device); });
  if (!owed.empty()) CO_RETURN_IF_ERROR(co_await Fill(devices, owed));
  // Nodes that have been given up on may yet come back with all the data.
  const std::vector<DeviceId>& done = IsAny(*devices, ShardState::kLost) ? owed : newcomers;
  std::set<DeviceId> settled = settled_;
  settled.insert(done.begin(), done.end());
  co_return co_await Store(std::move(settled));
}

Task<absl::Status> Rebalancer::Fill(std::shared_ptr<const DeviceStates> devices,
                                    std::vector<DeviceId> newcomers) {
  const Excess excess = MeasureExcess(*devices);
  LogInfo("moving shards to {} new devices", newcomers.size());
  excess_ = excess;
  failure_ = {};
  for (const auto& [source, bytes] : excess) {
    if (bytes <= 0) continue;
    TaskScope jobs;
    const absl::Status status = co_await Relieve(source, *devices, newcomers, jobs);
    co_await jobs.Join();
    CO_RETURN_IF_ERROR(status);
    CO_RETURN_IF_ERROR(failure_);
  }
  LogInfo("the new devices have their share");
  co_return absl::OkStatus();
}

Task<absl::Status> Rebalancer::Relieve(DeviceId source, const DeviceStates& devices,
                                       const std::vector<DeviceId>& newcomers, TaskScope& jobs) {
  const auto is_needy = [this](DeviceId device) { return excess_[device] < 0; };
  KeyRange range = keys::GroupsOnDevice(source);
  while (excess_[source] > 0 && std::ranges::any_of(newcomers, is_needy)) {
    CO_ASSIGN_OR_RETURN(const auto page, co_await TakeIndexPage(context_.stores, range));
    if (page.empty()) break;
    for (const IndexEntry& entry : page) {
      CO_RETURN_IF_ERROR(failure_);
      if (tasks_.stopping()) co_return absl::CancelledError("the server is stopping");
      if (!mover_.Devices()->SameStates(devices)) {
        co_return absl::AbortedError("a device has come or gone");
      }
      std::optional<ShardMove> move = Plan(entry, devices, newcomers);
      if (!move) continue;
      UpkeepGate::Turn turn = co_await context_.gate.Enter(UpkeepPriority::kRoutine);
      if (!turn) co_return absl::CancelledError("the server is stopping");
      jobs.Spawn(Move(*std::move(move), std::move(turn)));
    }
  }
  co_return absl::OkStatus();
}

// Moves the entry's column to the neediest newcomer that can take it, if that evens things out.
std::optional<ShardMove> Rebalancer::Plan(const IndexEntry& entry, const DeviceStates& devices,
                                          const std::vector<DeviceId>& newcomers) {
  if (!entry.group || !entry.group->closed) return std::nullopt;
  const Group& group = *entry.group;
  const DeviceInfo& source = *devices.Find(entry.at.device);
  const uint32_t column = std::ranges::find(group.devices, source.id) - group.devices.begin();
  if (column == group.devices.size()) return std::nullopt;
  const auto bytes = static_cast<int64_t>(RoundUp(group.ColumnBytes(column), kPageBytes));
  if (bytes == 0 || excess_[source.id] <= 0) return std::nullopt;

  std::optional<DeviceId> best;
  for (const DeviceId id : newcomers) {
    const DeviceInfo& target = *devices.Find(id);
    if (excess_[id] < 0 && excess_[source.id] - excess_[id] > bytes &&
        (!best || excess_[id] < excess_[*best]) &&
        absl::EqualsIgnoreCase(target.device_class, source.device_class) &&
        KeepsDomainsApart(group, column, target, devices)) {
      best = id;
    }
  }
  if (!best) return std::nullopt;
  excess_[source.id] -= bytes;
  excess_[*best] += bytes;
  ShardMove move{entry.at.inode, group, group};
  for (const ShardLocation& shard : group.Shards()) move.states.push_back(devices.Of(shard.device));
  Reassign(move.after, column, *best);
  return move;
}

// A group that cannot be read is repair's concern, and must not hold up the others.
Task<> Rebalancer::Move(ShardMove move, UpkeepGate::Turn turn) {
  const absl::Status status = (co_await mover_.Run(std::move(move))).status();
  turn.reset();
  if (absl::IsUnavailable(status)) failure_.Update(status);
}

}  // namespace redfs::meta
