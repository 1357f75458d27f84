#include "server/meta/backups.h"

#include <algorithm>

#include "base/log.h"
#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

Counter backups_taken("meta_backups_total");
Counter backups_failed("meta_backup_failures_total");

constexpr Duration kCheckPeriod = std::chrono::seconds(1);
constexpr Duration kBackupRetryDelay = std::chrono::minutes(1);
constexpr Duration kGuardPoll = std::chrono::milliseconds(50);  // While the nodes first report.
constexpr int kRestFactor =
    10;  // However large the metadata, the schedule takes a tenth of the time.

uint64_t Milliseconds(Timestamp time) { return time.seconds * 1000 + time.nanoseconds / 1'000'000; }

// Enough to survive two losses, and all that the data survives, if there are domains for that.
uint32_t CopiesFor(const ClusterMap& map) {
  std::set<std::string> domains;
  for (const DeviceInfo& device : map.devices) domains.insert(device.failure_domain);
  return std::max<uint32_t>(map.geometry.m + 1, std::min<size_t>(3, domains.size()));
}

}  // namespace

Task<absl::Status> Backups::Load() {
  const std::string key = keys::Backup();
  CO_ASSIGN_OR_RETURN(const auto stored,
                      co_await Transact(stores_.names(), GetRecord<wire::BackupRecord>, key));
  if (stored) {
    latest_ = *stored;
  } else {
    *latest_.mutable_taken_at() = ToWire(Timestamp::Now());
    CO_RETURN_IF_ERROR(co_await PutOnce(stores_.names(), key, latest_.SerializeAsString()));
  }
  const std::chrono::seconds age(Timestamp::Now().seconds - latest_.taken_at().seconds());
  due_at_ = Clock::now() + options_.backup_interval - std::max(age, std::chrono::seconds(0));
  co_return absl::OkStatus();
}

void Backups::Start() {
  if (options_.backup_interval > Duration::zero()) tasks_.Spawn(FollowSchedule());
}

Task<absl::StatusOr<wire::RecoveryStatus>> Backups::Status(const wire::Empty& /*request*/) {
  wire::RecoveryStatus status;
  if (guard_.hold()) *status.mutable_hold() = *guard_.hold();
  if (latest_.id() != 0) *status.mutable_backup() = latest_;
  status.set_backup_interval_ms(options_.backup_interval / std::chrono::milliseconds(1));
  status.set_backup_failure(failure_);
  co_return status;
}

Task<> Backups::FollowSchedule() {
  const wire::Empty request;
  while (co_await tasks_.Sleep(std::min(kCheckPeriod, options_.backup_interval))) {
    if (guard_.MayDelete() && !taking_.locked() && IsDue()) {
      (co_await BackUp(request)).IgnoreError();  // Logged, and shown by Status().
    }
  }
}

// Nothing repairs a backup's shards: one that has lost a copy is replaced.
bool Backups::IsDue() const {
  if (Clock::now() < rest_until_) return false;
  const ClusterMap map = FromWire(map_());
  bool all_up = true;
  for (const uint64_t holder : latest_.devices()) {
    const auto device = std::ranges::find(map.devices, DeviceId{holder}, &DeviceInfo::id);
    if (device == map.devices.end() || device->draining || !device->failure.empty()) return true;
    all_up = all_up && device->up;
  }
  return Clock::now() >= due_at_ && (!all_up || changes_in_latest_ != guard_.changes());
}

Task<absl::StatusOr<ClusterMap>> Backups::Map() const { co_return FromWire(map_()); }

Task<absl::StatusOr<wire::BackupRecord>> Backups::BackUp(const wire::Empty& /*request*/) {
  const Mutex::Guard lock = co_await taking_.Lock();
  while (!guard_.MayDelete() && !guard_.hold() && !interrupted_) co_await Sleep(kGuardPoll);
  if (interrupted_) co_return absl::UnavailableError("the metadata server is stopping");
  if (guard_.hold()) co_return absl::FailedPreconditionError(Describe(*guard_.hold()));

  const Instant start = Clock::now();
  StoreClient store(options_.transport, [this] { return Map(); });
  store.MarkAsBackground();
  const absl::Status status = co_await Take(store);
  co_await store.Stop();

  rest_until_ = Clock::now() + (Clock::now() - start) * kRestFactor;
  if (status.ok()) {
    due_at_ = start + options_.backup_interval;
    failure_.clear();
    co_return latest_;
  }
  rest_until_ = Clock::now() + std::min(kBackupRetryDelay, options_.backup_interval);
  failure_ = std::string(status.message());
  if (!interrupted_) {
    backups_failed.Add();
    LogError("cannot back up the metadata: {}", status);
  }
  co_return Annotate(status, "cannot back up the metadata to the data nodes");
}

Task<absl::Status> Backups::Take(StoreClient& store) {
  StoredBackups found = co_await FindBackups(store);
  const uint64_t highest = std::max(latest_.id(), found.empty() ? 0 : found.rbegin()->first);
  const uint64_t id = std::max(Milliseconds(Timestamp::Now()), highest + 1);
  const uint64_t changes = guard_.changes();
  const absl::StatusOr<wire::BackupRecord> record = co_await Write(store, id);
  if (!record.ok()) {
    found = co_await FindBackups(store);
    CO_RETURN_IF_ERROR(co_await Drop(found[id]));
    co_return record.status();
  }
  const std::string key = keys::Backup();
  CO_RETURN_IF_ERROR(co_await PutOnce(stores_.names(), key, record->SerializeAsString()));
  latest_ = *record;
  changes_in_latest_ = changes;
  backups_taken.Add();

  uint32_t kept = 1;
  for (auto older = found.rbegin(); older != found.rend(); ++older) {
    if (older->second.sealed() && ++kept <= options_.backups_kept) continue;
    CO_RETURN_IF_ERROR(co_await Drop(older->second));
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<wire::BackupRecord>> Backups::Write(StoreClient& store, uint64_t id) {
  ShardSink sink(store, id, CopiesFor(FromWire(map_())), interrupted_);
  const Timestamp taken_at = Timestamp::Now();
  const Stores snapshot = stores_.Snapshot();
  CO_RETURN_IF_ERROR(co_await WriteBackup(snapshot, sink));
  CO_RETURN_IF_ERROR(co_await sink.Flush());
  // Not earlier: empty metadata knows no node, so its hold begins only as writing finds some.
  if (guard_.hold()) co_return absl::FailedPreconditionError(Describe(*guard_.hold()));
  co_return co_await sink.Seal(taken_at);
}

// Through the queue, which the guard watches over.
Task<absl::Status> Backups::Drop(const StoredBackup& backup) {
  for (const auto& part : backup.parts) {
    std::vector<KeyValue> puts;
    std::set<DeviceId> devices;
    for (const StoredBackup::Copy& copy : part.second) {
      puts.push_back({keys::DeadShard(copy.location), ""});
      devices.insert(copy.location.device);
    }
    KvStore& queue = stores_.HolderOf(puts.front().key);
    std::vector<std::string> no_deletes;
    CO_RETURN_IF_ERROR(co_await WriteOnce(queue, std::move(puts), std::move(no_deletes)));
    dead_shards_.NoteQueued(devices);
  }
  co_return absl::OkStatus();
}

}  // namespace redfs::meta
