#include "server/meta/orphan_sweep.h"

#include <algorithm>
#include <map>
#include <random>

#include "base/log.h"
#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "server/meta/file_change.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"
#include "server/meta/move_plan.h"

namespace redfs::meta {
namespace {

Counter orphans("meta_orphan_shards_total");

constexpr Duration kPollPeriod = std::chrono::milliseconds(250);

// However often sweeps are called for, they look at no more than 5,000 shards a second on average.
constexpr Duration kRestPerShard = std::chrono::microseconds(200);

// Returns those that were not in the queue already.
Task<absl::StatusOr<std::vector<ListedShard>>> QueueOrphans(Transaction& transaction,
                                                            DeviceId device,
                                                            const std::vector<ListedShard>& shards,
                                                            DeviceSet& freed) {
  std::vector<ListedShard> queued;
  std::vector<ShardLocation> locations;
  for (const ListedShard& shard : shards) {
    const ShardLocation location{device, shard.id};
    const std::string key = keys::DeadShard(location);
    CO_ASSIGN_OR_RETURN(const std::optional<std::string> known, co_await transaction.Get(key));
    if (known) continue;
    queued.push_back(shard);
    locations.push_back(location);
  }
  QueueDeadShards(transaction, locations, freed);
  co_return queued;
}

Task<absl::Status> MarkOverhang(Transaction& transaction, InodeId inode, GroupId id) {
  CO_ASSIGN_OR_RETURN(wire::FileRecord file, co_await ReadFile(transaction, inode));
  DeviceSet freed;
  FileChange change(transaction, inode, std::move(file), freed);
  CO_ASSIGN_OR_RETURN(FileChange::GroupChange* const group, co_await change.OpenGroup(id));
  if (!group->stored) co_return absl::OkStatus();
  group->record.set_overhang(true);
  const auto finished = co_await change.Finish();
  co_return finished.status();
}

Task<absl::StatusOr<std::vector<wire::GroupRecord>>> ReadIndexedGroups(
    Transaction& transaction, const std::vector<KeyValue>& index) {
  std::vector<wire::GroupRecord> records;
  for (const KeyValue& pair : index) {
    const keys::IndexedGroup entry = keys::OfGroupOnDevice(pair.key);
    const std::string key = keys::Group(entry.inode, entry.group);
    CO_ASSIGN_OR_RETURN(auto record, co_await GetRecord<wire::GroupRecord>(transaction, key));
    if (record) records.push_back(*std::move(record));
  }
  co_return records;
}

Task<absl::Status> ForEachGroupOn(KvStore& files, DeviceId device, InodeId inode,
                                  std::function<void(const wire::GroupRecord&)> visit) {
  KeyPager pager(files, {keys::GroupOnDevice(device, inode, {}),
                         keys::GroupOnDevice(device, inode, {UINT64_MAX, UINT64_MAX})});
  while (!pager.done()) {
    CO_ASSIGN_OR_RETURN(const std::vector<KeyValue> page, co_await pager.Next());
    CO_ASSIGN_OR_RETURN(const auto records, co_await Transact(files, ReadIndexedGroups, page));
    for (const wire::GroupRecord& record : records) visit(record);
  }
  co_return absl::OkStatus();
}

}  // namespace

OrphanSweep::OrphanSweep(const UpkeepContext& context, const TransportOptions& transport,
                         Duration period, Duration delay)
    : context_(context),
      transport_(Transport::Tcp(transport, nullptr)),
      period_(period),
      delay_(delay),
      due_at_(Clock::now() + (period > Duration::zero() ? std::min(period, delay) : delay)) {}

Task<> OrphanSweep::Stop() {
  tasks_.Spawn(transport_->Stop());
  co_await tasks_.Stop();
}

Task<> OrphanSweep::Run() {
  Duration pause = kPollPeriod;
  while (true) {
    const bool running = co_await tasks_.Sleep(std::exchange(pause, kPollPeriod));
    if (!running) co_return;
    std::vector<DeviceInfo> devices = NoteDevicesUp();
    if (Clock::now() < due_at_ || !context_.gate.open()) continue;
    due_at_ = Instant::max();
    const uint64_t swept_before = status_.swept_shards();
    co_await Sweep(std::move(devices));
    if (period_ > Duration::zero()) due_at_ = std::min(due_at_, Clock::now() + period_);
    pause += kRestPerShard * (status_.swept_shards() - swept_before);
  }
}

std::vector<DeviceInfo> OrphanSweep::NoteDevicesUp() {
  std::vector<DeviceInfo> devices = FromWire(context_.nodes.Map()).devices;
  std::erase_if(devices, [](const DeviceInfo& device) { return !device.up; });
  const std::set<DeviceId> before = std::exchange(up_, {});
  for (const DeviceInfo& device : devices) up_.insert(device.id);
  if (!std::ranges::includes(before, up_)) Request();
  return devices;
}

Task<> OrphanSweep::Sweep(std::vector<DeviceInfo> devices) {
  // In random order, so that every device gets its turn even if no sweep lives to end.
  std::ranges::shuffle(devices, std::mt19937_64(RandomId()));
  const uint64_t orphans_before = status_.orphan_shards();
  status_.set_sweep_devices(devices.size());
  for (const DeviceInfo& device : devices) {
    const absl::Status status = co_await SweepDevice(device);
    if (tasks_.stopping()) co_return;
    status_.set_sweep_devices(status_.sweep_devices() - 1);
    if (absl::IsUnavailable(status)) {
      Request();
    } else if (!status.ok()) {
      LogWarning("cannot sweep device {} of {}: {}", ToString(device.id), device.node, status);
    }
  }
  status_.set_sweeps(status_.sweeps() + 1);
  if (const uint64_t found = status_.orphan_shards() - orphans_before; found > 0) {
    LogInfo("deleting {} shards that no file names", found);
  }
}

Task<absl::Status> OrphanSweep::SweepDevice(const DeviceInfo& device) {
  CO_ASSIGN_OR_RETURN(const Address address, Address::Parse(device.address));
  CO_ASSIGN_OR_RETURN(const auto node, co_await transport_->Connect(address, nullptr));
  const absl::Status status = co_await SweepPages(device.id, *node);
  node->Close();
  co_return status;
}

Task<absl::Status> OrphanSweep::SweepPages(DeviceId device, Connection& node) {
  ShardLister lister(device);
  while (true) {
    UpkeepGate::Turn turn = co_await context_.gate.Enter(UpkeepPriority::kRoutine);
    if (!turn) co_return absl::CancelledError("the server is stopping");
    CO_ASSIGN_OR_RETURN(const std::vector<ListedShard> page, co_await lister.Next(node));
    if (page.empty()) co_return absl::OkStatus();
    std::map<InodeId, std::vector<ListedShard>> by_file;
    for (const ListedShard& shard : page) {
      if (shard.id.origin != kBackupOrigin) by_file[shard.inode].push_back(shard);
    }
    for (auto& file : by_file) {
      if (tasks_.stopping()) co_return absl::CancelledError("the server is stopping");
      const absl::Status status = co_await SweepFile(device, file.first, std::move(file.second));
      if (absl::IsDataLoss(status) || absl::IsInvalidArgument(status)) {
        // One bad record must not keep the rest of the device from being swept.
        thread_local LogLimiter limiter;
        if (limiter.Allow()) LogError("the sweep skips inode {}: {}", Raw(file.first), status);
      } else if (ErrnoOf(status) != ESTALE) {
        CO_RETURN_IF_ERROR(status);
      }
      co_await Yield();
    }
    status_.set_swept_shards(status_.swept_shards() + page.size());
  }
}

bool OrphanSweep::MayCommit(const ListedShard& shard) const {
  return context_.writers.IsLive(shard.writer) ||
         context_.delegations.MayCommit(shard.writer, shard.inode);
}

Task<absl::Status> OrphanSweep::SweepFile(DeviceId device, InodeId inode,
                                          std::vector<ListedShard> shards) {
  // First the writers. One that cannot commit a shard now never will: each grant of a delegation,
  // and each job, writes shards of its own.
  std::erase_if(shards, [this](const ListedShard& shard) { return MayCommit(shard); });
  if (shards.empty()) co_return absl::OkStatus();
  CO_ASSIGN_OR_RETURN(Findings findings, co_await LookUp(device, inode, shards));
  // A writer that has taken the file again has closed its old groups itself.
  if (!findings.in_open_groups.empty() && !MayCommit(findings.in_open_groups.front())) {
    const absl::Status closed = co_await context_.delegations.CloseGroups(inode, false);
    if (!absl::IsCancelled(closed)) CO_RETURN_IF_ERROR(closed);
    CO_ASSIGN_OR_RETURN(findings, co_await LookUp(device, inode, shards));
  }
  if (!context_.gate.open()) co_return absl::UnavailableError("deletions are held");

  KvStore& files = context_.stores.FilesOf(inode);
  if (!findings.unnamed.empty()) {
    DeviceSet freed;
    CO_ASSIGN_OR_RETURN(const std::vector<ListedShard> queued,
                        co_await Transact(files, QueueOrphans, device, findings.unnamed, freed));
    context_.dead_shards.NoteQueued(freed);
    for (const ListedShard& shard : queued) {
      orphans.Add();
      status_.set_orphan_shards(status_.orphan_shards() + 1);
      status_.set_orphan_bytes(status_.orphan_bytes() + shard.length);
    }
  }
  for (const GroupId group : findings.overhanging) {
    CO_RETURN_IF_ERROR(co_await Transact(files, MarkOverhang, inode, group));
  }
  co_return absl::OkStatus();
}

// A group keeps its key for life, so one that names a shard throughout is seen, though the groups
// are read in pages.
Task<absl::StatusOr<OrphanSweep::Findings>> OrphanSweep::LookUp(
    DeviceId device, InodeId inode, const std::vector<ListedShard>& shards) {
  std::map<ShardLocation, ListedShard> unnamed;
  for (const ListedShard& shard : shards) unnamed[{device, shard.id}] = shard;
  Findings findings;
  absl::Status parsed;
  const std::function<void(const wire::GroupRecord&)> visit = [&](const auto& record) {
    const absl::StatusOr<Group> group = FromWire(record.group());
    parsed.Update(group.status());
    if (!group.ok()) return;
    for (const ShardLocation& location : group->Shards()) {
      const auto listed = unnamed.extract(location);
      if (listed.empty()) continue;
      if (!group->closed) {
        findings.in_open_groups.push_back(listed.mapped());
      } else if (listed.mapped().length > group->BytesIn(location) && !record.overhang()) {
        findings.overhanging.insert(group->id);
      }
    }
  };
  // The index spares reading all of a large file's groups for each device, but condemns nothing.
  KvStore& files = context_.stores.FilesOf(inode);
  CO_RETURN_IF_ERROR(co_await ForEachGroupOn(files, device, inode, visit));
  if (!unnamed.empty()) CO_RETURN_IF_ERROR(co_await ForEachGroup(files, inode, visit));
  CO_RETURN_IF_ERROR(parsed);
  for (const auto& entry : unnamed) findings.unnamed.push_back(entry.second);
  co_return findings;
}

void OrphanSweep::Describe(wire::ReclaimStatus& status) const { status.MergeFrom(status_); }

}  // namespace redfs::meta
