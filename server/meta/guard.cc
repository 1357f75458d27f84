#include "server/meta/guard.h"

#include <algorithm>

#include "base/log.h"
#include "base/random.h"
#include "proto/meta_wire.h"
#include "server/meta/keys.h"
#include "server/meta/name_tree.h"

namespace redfs::meta {
namespace {

constexpr Duration kReportWait = std::chrono::milliseconds(3500);  // Three heartbeats.
constexpr Duration kMarkPeriod = std::chrono::milliseconds(250);   // At the shortest.

// More than can be made between two heartbeats.
constexpr uint64_t kInodeMargin = 1 << 24;

Task<absl::Status> StoreHold(Transaction& transaction, const wire::HoldRecord& hold,
                             uint64_t last_inode) {
  PutRecord(transaction, keys::Hold(), hold);
  co_return co_await SkipInodes(transaction, last_inode);
}

}  // namespace

Task<absl::Status> SkipInodes(Transaction& transaction, uint64_t used) {
  CO_ASSIGN_OR_RETURN(wire::TotalsRecord totals, co_await ReadTotals(transaction));
  totals.set_last_inode(std::max(totals.last_inode(), used + kInodeMargin));
  PutRecord(transaction, keys::Totals(), totals);
  co_return absl::OkStatus();
}

Task<absl::Status> Guard::Load() {
  const std::string key = keys::Hold();
  CO_ASSIGN_OR_RETURN(hold_, co_await Transact(names_, GetRecord<wire::HoldRecord>, key));
  if (hold_ && hold_->reason() == wire::HoldRecord::RESTORING) {
    co_return absl::FailedPreconditionError(Describe(*hold_));
  }
  if (hold_) LogWarning("{}", Describe(*hold_));
  const wire::ClusterMap map = nodes_.Map();
  for (const wire::NodeStatus& known : map.nodes()) unheard_.insert(known.node().name());
  witness_.set_run(RandomId());
  CO_RETURN_IF_ERROR(co_await RaiseMark());
  stop_waiting_at_ = Clock::now() + kReportWait;
  co_return absl::OkStatus();
}

Task<absl::Status> Guard::Serve(const wire::Heartbeat& heartbeat, wire::HeartbeatReply& reply) {
  CO_RETURN_IF_ERROR(co_await Check(heartbeat));
  unheard_.erase(heartbeat.node());
  NoteUsage(heartbeat);
  if (changes_ != marked_changes_ && !marking_.locked() &&
      Clock::now() - marked_at_ >= kMarkPeriod) {
    CO_RETURN_IF_ERROR(co_await RaiseMark());
  }
  reply.set_witness(witness_.SerializeAsString());
  co_return absl::OkStatus();
}

Task<absl::StatusOr<wire::Empty>> Guard::Confirm(const wire::Empty& /*request*/) {
  const Mutex::Guard lock = co_await changing_hold_.Lock();
  if (!hold_) co_return wire::Empty();
  std::vector<std::string> hold_key = {keys::Hold()};
  CO_RETURN_IF_ERROR(co_await DeleteOnce(names_, std::move(hold_key)));
  hold_.reset();
  NoteChange();
  LogInfo("an operator has confirmed the metadata; shards that it does not name will be deleted");
  co_return wire::Empty();
}

Task<absl::StatusOr<bool>> Guard::Remembers(uint64_t run) {
  CO_ASSIGN_OR_RETURN(const uint64_t mark, co_await LastMarkOf(run));
  co_return mark > 0;
}

// That of the store which is furthest behind; 0 for a run that any of them does not know.
Task<absl::StatusOr<uint64_t>> Guard::LastMarkOf(uint64_t run) {
  if (run == 0) co_return 0;
  if (run == witness_.run()) co_return witness_.mark();
  const std::string key = keys::Run(run);
  uint64_t mark = UINT64_MAX;
  for (KvStore* const store : stores_.all()) {
    CO_ASSIGN_OR_RETURN(const auto record,
                        co_await Transact(*store, GetRecord<wire::RunRecord>, key));
    mark = std::min<uint64_t>(mark, record ? record->mark() : 0);
  }
  co_return mark;
}

Task<absl::Status> Guard::Check(const wire::Heartbeat& heartbeat) {
  if (!heartbeat.has_witness()) co_return absl::OkStatus();
  wire::Witness seen;
  if (!seen.ParseFromString(heartbeat.witness()) || seen.mark() == 0) {
    // A node that remembers nothing is either new, or cannot say whose its shards are.
    const bool blank = std::all_of(heartbeat.devices().begin(), heartbeat.devices().end(),
                                   [](const auto& device) { return device.shards() == 0; });
    if (blank) co_return absl::OkStatus();
    co_return co_await Hold(wire::HoldRecord::FOREIGN, heartbeat.node(), 0);
  }
  CO_ASSIGN_OR_RETURN(const uint64_t mark, co_await LastMarkOf(seen.run()));
  if (seen.mark() <= mark) co_return absl::OkStatus();
  const auto reason =
      seen.store() == witness_.store() ? wire::HoldRecord::OLD : wire::HoldRecord::FOREIGN;
  co_return co_await Hold(reason, heartbeat.node(), seen.last_inode());
}

// The hold is durable before the node gets a new witness, which erases the evidence.
Task<absl::Status> Guard::Hold(wire::HoldRecord::Reason reason, std::string node,
                               uint64_t last_inode) {
  const Mutex::Guard lock = co_await changing_hold_.Lock();
  if (!hold_) {
    hold_.emplace().set_reason(reason);
    hold_->set_node(std::move(node));
    *hold_->mutable_since() = ToWire(Timestamp::Now());
    LogWarning("{}", Describe(*hold_));
  }
  NoteChange();
  co_return co_await Transact(names_, StoreHold, *hold_, last_inode);
}

Task<absl::Status> Guard::RaiseMark() {
  const Mutex::Guard lock = co_await marking_.Lock();
  const uint64_t changes = changes_;
  wire::RunRecord record;
  record.set_mark(witness_.mark() + 1);
  // In every store, since any one of them may be put back to an older state by itself.
  std::vector<Task<absl::Status>> puts;
  for (KvStore* const store : stores_.all()) {
    puts.push_back(PutOnce(*store, keys::Run(witness_.run()), record.SerializeAsString()));
  }
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(puts)));
  CO_ASSIGN_OR_RETURN(const wire::TotalsRecord totals, co_await Transact(names_, ReadTotals));
  witness_.set_mark(record.mark());
  witness_.set_last_inode(totals.last_inode());
  marked_changes_ = changes;
  marked_at_ = Clock::now();
  co_return absl::OkStatus();
}

// Upkeep changes layouts without any call from a mount, but it shows in the devices' usage.
void Guard::NoteUsage(const wire::Heartbeat& heartbeat) {
  for (const wire::DeviceReport& device : heartbeat.devices()) {
    uint64_t& known = used_bytes_.try_emplace(device.id(), device.used_bytes()).first->second;
    if (std::exchange(known, device.used_bytes()) != device.used_bytes()) NoteChange();
  }
}

std::string Describe(const wire::HoldRecord& hold) {
  std::string cause;
  switch (hold.reason()) {
    case wire::HoldRecord::RESTORING:
      return "a restore into this metadata did not finish; run `redfs restore` again";
    case wire::HoldRecord::RESTORED:
      cause = "was restored from a backup";
      break;
    case wire::HoldRecord::OLD:
      cause = fmt::format("is older than what data node {} has seen", hold.node());
      break;
    default:
      cause = fmt::format("is empty, or not the one that data node {} worked with", hold.node());
  }
  return fmt::format(
      "The metadata {}, so no shard is deleted, repaired or moved. If it is the right metadata, "
      "check it with `redfs fsck` and run `redfs confirm`; if not, see `redfs restore`.",
      cause);
}

}  // namespace redfs::meta
