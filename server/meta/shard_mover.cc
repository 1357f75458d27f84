#include "server/meta/shard_mover.h"

#include <algorithm>

#include "base/log.h"
#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "proto/upkeep.pb.h"
#include "server/meta/file_change.h"
#include "server/meta/group_index.h"

namespace redfs::meta {
namespace {

Counter repaired_shards("meta_repaired_shards_total");
Counter moved_shards("meta_moved_shards_total");
Counter damaged_shards("meta_damaged_shards_total");

// A snapshot of many devices lasts longer, so that making them takes a bounded part of the time.
constexpr Duration kSnapshotLifetime = std::chrono::milliseconds(100);
constexpr Duration kLifetimePerDevice = std::chrono::microseconds(500);

// Returns false if the group is no longer `move.before`.
Task<absl::StatusOr<bool>> SwapShards(Transaction& transaction, const ShardMove& move,
                                      DeviceSet& freed) {
  CO_ASSIGN_OR_RETURN(wire::FileRecord file, co_await ReadFile(transaction, move.inode));
  FileChange change(transaction, move.inode, std::move(file), freed);
  CO_ASSIGN_OR_RETURN(auto* const group, co_await change.OpenGroup(move.before.id));
  if (group->stored != move.before) co_return false;
  group->group = move.after;
  change.NoteMove();
  CO_RETURN_IF_ERROR((co_await change.Finish()).status());
  co_return true;
}

Task<absl::Status> QueueNewShards(Transaction& transaction, const ShardMove& move,
                                  DeviceSet& freed) {
  std::vector<ShardLocation> shards = move.after.Shards();
  const std::vector<ShardLocation> old = move.before.Shards();
  std::erase_if(shards, [&](const auto& shard) { return std::ranges::count(old, shard) > 0; });
  QueueDeadShards(transaction, shards, freed);
  co_return absl::OkStatus();
}

}  // namespace

std::shared_ptr<const DeviceStates> ShardMover::Devices(bool fresh) {
  if (fresh || Clock::now() >= devices_until_) {
    ClusterMap map = FromWire(context_.nodes.Map());
    std::vector<DeviceId> overdue;
    for (const DeviceInfo& device : map.devices) {
      if (!device.up && context_.nodes.DownFor(device.node) >= repair_delay_) {
        overdue.push_back(device.id);
      }
    }
    devices_ = std::make_shared<const DeviceStates>(std::move(map), overdue);
    devices_until_ =
        Clock::now() + kSnapshotLifetime + kLifetimePerDevice * std::ssize(devices_->map().devices);
  }
  return devices_;
}

Task<absl::StatusOr<bool>> ShardMover::Run(ShardMove move) {
  REDFS_CHECK(move.before.closed);
  const GroupId id = move.before.id;
  CO_ASSIGN_OR_RETURN(auto stored, co_await Transact(context_.stores.FilesOf(move.inode), FindGroup,
                                                     move.inode, id));
  if (stored != move.before) co_return false;

  const UpkeepWriters::Writer writer = context_.writers.Begin();
  const absl::Status rebuilt = co_await Rebuild(move, writer.id());
  if (rebuilt.ok()) {
    // After an error here the group may or may not name the new shards, so they must stay.
    CO_ASSIGN_OR_RETURN(const bool committed, co_await Commit(move));
    if (committed) {
      Count(move);
      co_return true;
    }
  }
  CO_RETURN_IF_ERROR(co_await Discard(move));
  CO_ASSIGN_OR_RETURN(
      stored, co_await Transact(context_.stores.FilesOf(move.inode), FindGroup, move.inode, id));
  if (stored != move.before) co_return false;  // That explains any failure to read its shards.
  CO_RETURN_IF_ERROR(rebuilt);
  co_return false;
}

Task<absl::Status> ShardMover::Rebuild(const ShardMove& move, MountId writer) {
  wire::RebuildRequest request;
  request.set_inode(Raw(move.inode));
  request.set_writer(Raw(writer));
  *request.mutable_before() = ToWire(move.before);
  *request.mutable_after() = ToWire(move.after);
  const std::vector<ShardLocation> old = move.before.Shards();
  for (size_t i = 0; i < old.size(); ++i) {
    const ShardState state = move.states[i];
    if (state == ShardState::kAway || state == ShardState::kLost || state == ShardState::kDamaged) {
      *request.add_unsound() = ToWire(old[i]);
    }
  }

  // Any node of the group will do. Taking turns spares a new node from receiving k times its share.
  std::vector<DeviceId> workers;
  const std::shared_ptr<const DeviceStates> devices = Devices();
  for (const ShardLocation& shard : move.after.Shards()) {
    if (devices->Of(shard.device) == ShardState::kSound) workers.push_back(shard.device);
  }
  if (workers.empty()) co_return absl::UnavailableError("none of the group's nodes is up");
  const DeviceId worker = workers[random_() % workers.size()];
  CO_ASSIGN_OR_RETURN(const auto reply, co_await context_.nodes.Call<wire::RebuildReply>(
                                            worker, wire::UPKEEP_REBUILD, request));
  totals_.read_bytes += reply.read_bytes();
  totals_.written_bytes += reply.written_bytes();
  for (const wire::ShardOnDevice& damaged : reply.damaged()) {
    const ShardLocation shard = FromWire(damaged);
    CO_RETURN_IF_ERROR((co_await NoteDamage(move.inode, move.before.id, shard)).status());
  }
  co_return absl::OkStatus();
}

// Nobody waits for the mounts. One that has yet to hear of the change finds the old shards as they
// were, or finds them gone and fetches the layout again.
Task<absl::StatusOr<bool>> ShardMover::Commit(const ShardMove& move) {
  DeviceSet freed;
  const absl::StatusOr<bool> replaced =
      co_await Transact(context_.stores.FilesOf(move.inode), SwapShards, move, freed);
  context_.dead_shards.NoteQueued(freed);
  if (ErrnoOf(replaced.status()) == ESTALE) co_return false;
  if (replaced.value_or(false)) context_.grants.TellMoved(move.inode);
  co_return replaced;
}

Task<absl::Status> ShardMover::Discard(const ShardMove& move) {
  DeviceSet freed;
  const absl::Status queued =
      co_await Transact(context_.stores.FilesOf(move.inode), QueueNewShards, move, freed);
  context_.dead_shards.NoteQueued(freed);
  co_return queued;
}

void ShardMover::Count(const ShardMove& move) {
  const std::vector<ShardLocation> old = move.before.Shards();
  for (size_t i = 0; i < old.size(); ++i) {
    if (move.before.BytesIn(old[i]) == 0 || move.after.BytesIn(old[i]) > 0) continue;
    const bool was_sound = !IsLacking(move.states[i]);
    ++(was_sound ? totals_.moved_shards : totals_.repaired_shards);
    (was_sound ? moved_shards : repaired_shards).Add();
  }
}

Task<absl::StatusOr<bool>> ShardMover::NoteDamage(InodeId inode, GroupId group,
                                                  ShardLocation shard) {
  if (!context_.nodes.HasDevice(shard.device)) co_return false;  // It is lost, with all the rest.
  CO_ASSIGN_OR_RETURN(const bool named, co_await Transact(context_.stores.FilesOf(inode),
                                                          MarkDamaged, inode, group, shard));
  if (!named) co_return false;
  ++damage_notes_;
  damaged_shards.Add();
  thread_local LogLimiter limiter;
  if (limiter.Allow()) {
    LogWarning("shard {} of inode {} is damaged on device {}, and will be rebuilt",
               ToString(shard.shard), Raw(inode), ToString(shard.device));
  }
  co_return true;
}

}  // namespace redfs::meta
