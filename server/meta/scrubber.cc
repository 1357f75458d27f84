#include "server/meta/scrubber.h"

#include <algorithm>

#include "base/log.h"
#include "base/metrics.h"
#include "proto/meta_wire.h"

namespace redfs::meta {
namespace {

using namespace std::chrono_literals;

Counter refuted_reports("meta_refuted_damage_reports_total");

constexpr Duration kScrubTick = 100ms;
constexpr Duration kSchedulePeriod = 1s;
constexpr Duration kStorePeriod = 5s;
constexpr Duration kScrubRetryDelay = 500ms;
constexpr Duration kPatienceOnDemand = 5s;  // Somebody waits for the round to end.

constexpr uint64_t kBytesPerJob = 32 * kMiB;

// Reports pass no gate, since a reader has just done the same work. Those beyond these limits are
// dropped or cut short: readers report again.
constexpr size_t kMaxConfirming = 16;
constexpr uint64_t kMaxReportedBytes = 4 * kMiB;

// The group's shards on the entry's device that hold some of its bytes.
std::vector<wire::ShardRange> RangesOf(const IndexEntry& entry) {
  std::vector<wire::ShardRange> ranges;
  if (!entry.group) return ranges;
  for (const ShardLocation& shard : entry.group->Shards()) {
    if (shard.device != entry.at.device || entry.group->BytesIn(shard) == 0) continue;
    *ranges.emplace_back().mutable_shard() = ToWire(shard);
    ranges.back().set_length(entry.group->BytesIn(shard));
  }
  return ranges;
}

// The first entries, of about one job's size.
std::span<const IndexEntry> FirstJob(std::span<const IndexEntry> entries) {
  size_t count = 0;
  for (uint64_t bytes = 0; count < entries.size() && bytes < kBytesPerJob; ++count) {
    for (const wire::ShardRange& range : RangesOf(entries[count])) bytes += range.length();
  }
  return entries.first(count);
}

}  // namespace

Task<absl::Status> Scrubber::Load() {
  const std::string key = keys::Scrub();
  CO_ASSIGN_OR_RETURN(const auto record, co_await Transact(context_.stores.names(),
                                                           GetRecord<wire::ScrubRecord>, key));
  if (record) {
    record_ = *record;
    co_return absl::OkStatus();
  }
  *record_.mutable_started_at() = ToWire(Timestamp::Now());
  co_return co_await Store();
}

Task<> Scrubber::Stop() {
  wake_.NotifyAll();
  co_await tasks_.Stop();
}

Task<absl::Status> Scrubber::Store() {
  const Mutex::Guard guard = co_await storing_.Lock();
  co_return co_await PutOnce(context_.stores.names(), keys::Scrub(), record_.SerializeAsString());
}

void Scrubber::Report(wire::UpkeepStatus& status) const {
  *status.mutable_scrub() = record_;
  status.mutable_scrub()->clear_cursors();
  status.set_confirmed_reports(confirmed_);
  status.set_refuted_reports(refuted_);
}

Task<absl::StatusOr<uint64_t>> Scrubber::StartRound(bool on_demand) {
  const uint64_t round = record_.wanted_round() + 1;
  on_demand_ = on_demand;
  record_.set_wanted_round(round);
  *record_.mutable_started_at() = ToWire(Timestamp::Now());
  record_.clear_current();
  record_.clear_cursors();
  for (const DeviceInfo& device : mover_.Devices(/*fresh=*/true)->map().devices) {
    (*record_.mutable_cursors())[Raw(device.id)] = keys::GroupsOnDevice(device.id).from;
  }
  wake_.NotifyAll();
  CO_RETURN_IF_ERROR(co_await Store());
  co_return round;
}

bool Scrubber::IsRoundDue() const {
  const Timestamp now = Timestamp::Now();
  const Timestamp then = FromWire(record_.started_at());
  const Duration since = std::chrono::seconds(now.seconds - then.seconds) +
                         std::chrono::nanoseconds(int64_t{now.nanoseconds} - then.nanoseconds);
  // A clock that was far ahead must not put scrubbing off for good.
  return period_ > Duration::zero() && std::chrono::abs(since) >= period_;
}

Task<> Scrubber::Run() {
  while (!tasks_.stopping()) {
    if (record_.wanted_round() > record_.finished_round()) {
      co_await RunRound();
      co_await tasks_.Sleep(kScrubTick);
    } else if (IsRoundDue()) {
      const absl::StatusOr<uint64_t> round = co_await StartRound(/*on_demand=*/false);
      if (!round.ok()) LogError("cannot store the progress of scrub: {}", round.status());
    } else {
      co_await wake_.WaitFor(kSchedulePeriod);
    }
  }
}

// Progress that is not stored is only done again, so a failure to store it stops nothing.
Task<> Scrubber::RunRound() {
  const uint64_t round = record_.wanted_round();
  std::vector<DeviceId> devices;
  for (const auto& cursor : record_.cursors()) devices.push_back(DeviceId{cursor.first});
  TaskScope walks;
  for (const DeviceId device : devices) walks.Spawn(ScrubDevice(device, round));
  Instant stored_at = Clock::now();
  while (walks.size() > 0 && co_await tasks_.Sleep(kScrubTick)) {
    if (Clock::now() - stored_at < kStorePeriod) continue;
    (co_await Store()).IgnoreError();
    stored_at = Clock::now();
  }
  co_await walks.Join();
  if (!IsOver(round)) {
    record_.set_finished_round(round);
    *record_.mutable_finished_at() = ToWire(Timestamp::Now());
    *record_.mutable_last() = record_.current();
    record_.clear_current();
    const wire::ScrubTotals& totals = record_.last();
    LogInfo("scrub has checked {} shards: {} were damaged, and {} devices were out of reach",
            totals.checked_shards(), totals.damaged_shards(), totals.skipped_devices());
  }
  (co_await Store()).IgnoreError();
}

Task<> Scrubber::ScrubDevice(DeviceId device, uint64_t round) {
  Instant worked_at = Clock::now();
  while (!IsOver(round) && record_.cursors().contains(Raw(device))) {
    const absl::Status status = co_await ScrubSome(device, round);
    if (IsOver(round)) break;
    if (status.ok()) {
      worked_at = Clock::now();
    } else if (!context_.nodes.HasDevice(device)) {
      record_.mutable_cursors()->erase(Raw(device));
    } else if (Clock::now() - worked_at < (on_demand_ ? kPatienceOnDemand : patience_)) {
      co_await tasks_.Sleep(kScrubRetryDelay);
    } else {
      LogWarning("scrub skips the rest of device {}: {}", ToString(device), status);
      record_.mutable_cursors()->erase(Raw(device));
      record_.mutable_current()->set_skipped_devices(record_.current().skipped_devices() + 1);
    }
  }
}

// Checks a page of the device's groups, and moves its cursor on or removes it.
Task<absl::Status> Scrubber::ScrubSome(DeviceId device, uint64_t round) {
  KeyRange range = keys::GroupsOnDevice(device);
  range.SkipPast(record_.cursors().at(Raw(device)));
  CO_ASSIGN_OR_RETURN(const auto page, co_await TakeIndexPage(context_.stores, range));
  if (page.empty() && !IsOver(round)) record_.mutable_cursors()->erase(Raw(device));
  std::span<const IndexEntry> left = page;
  while (!left.empty() && !IsOver(round)) {
    const std::span<const IndexEntry> job = FirstJob(left);
    CO_RETURN_IF_ERROR(co_await CheckGroups(job, round));
    if (!IsOver(round)) (*record_.mutable_cursors())[Raw(device)] = job.back().key;
    left = left.subspan(job.size());
  }
  co_return absl::OkStatus();
}

Task<absl::Status> Scrubber::CheckGroups(std::span<const IndexEntry> entries, uint64_t round) {
  wire::CheckRequest request;
  std::vector<const IndexEntry*> owners;
  uint64_t bytes = 0;
  for (const IndexEntry& entry : entries) {
    for (const wire::ShardRange& range : RangesOf(entry)) {
      *request.add_ranges() = range;
      owners.push_back(&entry);
      bytes += range.length();
    }
  }
  if (owners.empty()) co_return absl::OkStatus();

  UpkeepGate::Turn turn = co_await context_.gate.Enter(UpkeepPriority::kRoutine);
  if (!turn) co_return absl::CancelledError("the server is stopping");
  const DeviceId device = entries.front().at.device;
  CO_ASSIGN_OR_RETURN(const auto reply, co_await context_.nodes.Call<wire::CheckReply>(
                                            device, wire::UPKEEP_CHECK, request));
  turn.reset();
  uint64_t damaged = 0;
  for (const uint32_t index : reply.damaged()) {
    if (index >= owners.size()) co_return absl::InternalError("a node's answer is malformed");
    const keys::IndexedGroup& at = owners[index]->at;
    const ShardLocation shard = FromWire(request.ranges(index).shard());
    CO_ASSIGN_OR_RETURN(const bool named, co_await mover_.NoteDamage(at.inode, at.group, shard));
    damaged += named ? 1 : 0;
  }
  if (IsOver(round)) co_return absl::OkStatus();
  wire::ScrubTotals& totals = *record_.mutable_current();
  totals.set_checked_shards(totals.checked_shards() + owners.size());
  totals.set_checked_bytes(totals.checked_bytes() + bytes);
  totals.set_damaged_shards(totals.damaged_shards() + damaged);
  co_return absl::OkStatus();
}

Task<absl::Status> Scrubber::Confirm(const wire::DamageReport& report) {
  const ShardLocation shard = FromWire(report.range().shard());
  if (confirming_.size() >= kMaxConfirming || !confirming_.insert(shard).second) {
    co_return absl::OkStatus();
  }
  const InodeId inode{report.inode()};
  const auto group = IdFromWire<GroupId>(report.group());
  const absl::Status status = co_await ConfirmRange(inode, group, report.range());
  confirming_.erase(shard);
  co_return status;
}

Task<absl::Status> Scrubber::ConfirmRange(InodeId inode, GroupId id, wire::ShardRange range) {
  const ShardLocation shard = FromWire(range.shard());
  CO_ASSIGN_OR_RETURN(const auto group,
                      co_await Transact(context_.stores.FilesOf(inode), FindGroup, inode, id));
  const uint64_t stored = group ? group->BytesIn(shard) : 0;
  if (range.offset() >= stored) co_return absl::OkStatus();  // The reader's layout is old.
  CO_ASSIGN_OR_RETURN(const bool known, co_await Transact(context_.stores.FilesOf(inode), IsDamaged,
                                                          inode, id, shard));
  if (known) co_return absl::OkStatus();

  range.set_length(std::min({range.length(), stored - range.offset(), kMaxReportedBytes}));
  wire::CheckRequest request;
  *request.add_ranges() = range;
  CO_ASSIGN_OR_RETURN(const auto reply, co_await context_.nodes.Call<wire::CheckReply>(
                                            shard.device, wire::UPKEEP_CHECK, request));
  if (reply.damaged().empty()) {
    ++refuted_;
    refuted_reports.Add();
    co_return absl::OkStatus();
  }
  CO_ASSIGN_OR_RETURN(const bool named, co_await mover_.NoteDamage(inode, id, shard));
  confirmed_ += named ? 1 : 0;
  co_return absl::OkStatus();
}

}  // namespace redfs::meta
