#include "server/meta/extent_mover.h"

#include <algorithm>
#include <set>

#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "proto/space.h"
#include "server/meta/file_table.h"
#include "store_client/placement.h"

namespace redfs::meta {
namespace {

Counter moved_bytes("meta_moved_bytes_total");
Counter failed_moves("meta_failed_moves_total");

// Space is short when less than one part in this many is free.
constexpr uint64_t kShortShare = 10;

// Long enough for the old shards to be deleted, for writers to hear of it, and for the next move.
constexpr Duration kReclaimingLinger = std::chrono::seconds(5);

bool IsShort(const UsableSpace& space) {
  return space.free_bytes < space.total_bytes / kShortShare;
}

// The part of the cluster that a file with this policy can write to.
ClusterMap PartFor(const Policy& policy, ClusterMap map) {
  map.geometry = policy.GeometryOr(map.geometry);
  std::erase_if(map.devices, [&](const DeviceInfo& device) {
    return !device.up || !policy.Admits(device.device_class);
  });
  return map;
}

absl::StatusOr<Copy> CopyFromWire(const wire::CopyReply& reply) {
  Copy copy;
  ASSIGN_OR_RETURN(copy.extents, FromWire(reply.extents()));
  for (const wire::Group& group : reply.groups()) {
    ASSIGN_OR_RETURN(copy.groups.emplace_back(), FromWire(group));
  }
  for (const wire::ShardOnDevice& shard : reply.garbage()) copy.garbage.push_back(FromWire(shard));
  return copy;
}

}  // namespace

ClusterMap ExtentMover::Map() const {
  ClusterMap map = FromWire(context_.nodes.Map());
  map.geometry = geometry_;
  return map;
}

ExtentMover::Room ExtentMover::RoomFor(const Policy& policy) {
  const ClusterMap map = PartFor(policy, Map());
  const auto placement =
      ChoosePlacement(map, policy, [](DeviceId) { return DeviceState::kUsable; }, random_);
  const UsableSpace space = UsableSpaceOf(map);
  const uint64_t bytes = UsableSpaceOf(map, /*may_use_reserve=*/true).free_bytes;
  return {placement.ok() ? placement->geometry.k : 0, bytes,
          bytes - std::min(bytes, space.free_bytes), IsShort(space)};
}

bool ExtentMover::IsShortOfSpace() {
  const ClusterMap map = Map();
  std::set<std::string> classes = {""};
  for (const DeviceInfo& device : map.devices) classes.insert(device.device_class);
  return std::ranges::any_of(classes, [&](const std::string& name) {
    return IsShort(UsableSpaceOf(PartFor({.device_class = name}, map)));
  });
}

size_t ExtentMover::CountDomainsUp() const {
  std::set<std::string> domains;
  for (const DeviceInfo& device : PartFor({}, Map()).devices) domains.insert(device.failure_domain);
  return domains.size();
}

Task<absl::StatusOr<uint64_t>> ExtentMover::Move(InodeId inode, const Policy& policy,
                                                 const MovePlan& plan, bool urgent) {
  ++running_;
  const UpkeepPriority priority = urgent ? UpkeepPriority::kRepair : UpkeepPriority::kRoutine;
  const absl::StatusOr<uint64_t> bytes = co_await CopyAndRepoint(inode, policy, plan, priority);
  --running_;
  // One failure is no reason to fail writers: the next try may find the space that it lacked.
  if (bytes.ok() || last_result_.ok()) reclaiming_until_ = Clock::now() + kReclaimingLinger;
  last_result_ = Annotate(bytes.status(), fmt::format("inode {}", Raw(inode)));
  if (!bytes.ok()) {
    failed_moves.Add();
    co_return bytes;
  }
  ++moves_;
  moved_bytes_ += *bytes;
  moved_bytes.Add(*bytes);
  co_return bytes;
}

Task<absl::StatusOr<uint64_t>> ExtentMover::CopyAndRepoint(InodeId inode, const Policy& policy,
                                                           const MovePlan& plan,
                                                           UpkeepPriority priority) {
  UpkeepGate::Turn turn = co_await context_.gate.Enter(priority);
  if (!turn) co_return absl::CancelledError("the server is stopping");
  const std::vector<DeviceInfo> devices = PartFor({}, Map()).devices;
  if (devices.empty()) co_return absl::UnavailableError("no data node is up");
  const DeviceId worker = devices[random_() % devices.size()].id;

  const UpkeepWriters::Writer writer = context_.writers.Begin();
  wire::CopyRequest request;
  request.set_inode(Raw(inode));
  request.set_writer(Raw(writer.id()));
  *request.mutable_policy() = ToWire(policy);
  *request.mutable_extents() = ToWire(plan.extents);
  for (const auto& entry : plan.groups) *request.add_groups() = entry.second;
  const auto reply =
      co_await context_.nodes.Call<wire::CopyReply>(worker, wire::UPKEEP_COPY, request);
  turn.reset();

  absl::StatusOr<Copy> copy = reply.ok() ? CopyFromWire(*reply) : reply.status();
  absl::StatusOr<uint64_t> bytes = 0;
  DeviceSet freed;
  if (copy.ok()) {
    KvStore& files = context_.stores.FilesOf(inode);
    bytes = co_await Transact(files, MoveExtents, inode, plan.extents, *copy, freed);
    context_.dead_shards.NoteQueued(freed);
  } else {
    bytes = copy.status();
  }
  if (!bytes.ok()) {
    on_orphans_();
    co_return bytes;
  }
  if (!reply->failure().empty()) co_return absl::UnavailableError(reply->failure());
  if (*bytes > 0) context_.grants.TellMoved(inode);
  co_return bytes;
}

void ExtentMover::Describe(wire::ReclaimStatus& status) const {
  status.set_moves(moves_);
  status.set_moved_bytes(moved_bytes_);
  status.set_failure(std::string(last_result_.message()));
}

}  // namespace redfs::meta
