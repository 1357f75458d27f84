#include "server/meta/delegations.h"

#include <sys/stat.h>

#include "proto/meta_wire.h"
#include "server/meta/file_table.h"
#include "server/meta/name_tree.h"

namespace redfs::meta {
namespace {

wire::RecallRequest RecallOf(InodeId inode, Epoch epoch, bool urgent) {
  wire::RecallRequest request;
  *request.mutable_delegation() = ToWire(inode, epoch);
  request.set_urgent(urgent);
  return request;
}

// The reads may suspend, and a file that is erased meanwhile has no epoch left to refuse with.
Task<absl::StatusOr<wire::Content>> CommitIfHeld(Transaction& transaction, MountId mount,
                                                 const wire::CommitRequest& request,
                                                 DeviceSet& freed,
                                                 const std::function<bool()>& holds) {
  auto content = co_await CommitFile(transaction, mount, request, freed);
  if (!holds()) co_return DelegationLostError();
  co_return content;
}

// A holder that returns a file has closed its groups, but one that was fenced has not.
Task<absl::Status> CloseAbandonedGroups(Transaction& transaction, InodeId inode, DeviceSet& freed) {
  CO_ASSIGN_OR_RETURN(const wire::FileRecord file, co_await ReadFile(transaction, inode));
  if (file.open_groups().empty()) co_return absl::OkStatus();
  co_return (co_await RaiseEpoch(transaction, inode, freed)).status();
}

}  // namespace

Task<absl::StatusOr<wire::Inode>> Delegations::Acquire(Caller caller,
                                                       const wire::InodeRequest& request) {
  const InodeId inode{request.inode()};
  co_await sessions_.AwaitGraceEnd();
  CO_RETURN_IF_ERROR(caller.CheckCurrent());
  if (!grants_.Pin(caller.mount(), inode)) co_return ErrnoError(ESTALE);
  CO_ASSIGN_OR_RETURN(const wire::Inode file, co_await Transact(names_, ReadInode, inode));
  if (!S_ISREG(file.record().mode())) co_return ErrnoError(EINVAL, "not a regular file");

  co_return co_await InTurn(inode, Grant(caller, inode));
}

template <typename Result>
Task<Result> Delegations::InTurn(InodeId inode, Task<Result> task) {
  if (!queues_.contains(inode)) queues_.emplace(inode, std::make_shared<Mutex>());
  const std::shared_ptr<Mutex> queue = queues_.at(inode);
  Mutex::Guard turn = co_await queue->Lock();
  Result result = co_await task;
  turn.reset();
  if (!queue->locked()) queues_.erase(inode);
  co_return result;
}

Task<absl::Status> Delegations::CloseGroups(InodeId inode, bool may_fence) {
  co_await sessions_.AwaitGraceEnd();
  co_return co_await InTurn(inode, TakeAndClose(inode, may_fence));
}

Task<absl::Status> Delegations::TakeAndClose(InodeId inode, bool may_fence) {
  CO_RETURN_IF_ERROR(co_await TakeFromHolder(nullptr, inode, may_fence));
  Grants::Change change(grants_, MountId{});
  change.Touch(inode, wire::RIGHT_CONTENT);
  change.SendRecalls();
  DeviceSet freed;
  const absl::Status closed =
      co_await Transact(stores_.FilesOf(inode), CloseAbandonedGroups, inode, freed);
  dead_shards_.NoteQueued(freed);
  co_return closed;
}

Task<absl::Status> Delegations::TakeFromHolder(const Caller* caller, InodeId inode,
                                               bool may_fence) {
  const MountId taker = caller != nullptr ? caller->mount() : MountId{};
  std::shared_ptr<Connection> recalled_on;
  while (true) {
    if (caller != nullptr) CO_RETURN_IF_ERROR(caller->CheckCurrent());
    if (sessions_.stopping()) co_return absl::CancelledError("the server is stopping");
    const auto held = held_.find(inode);
    if (held == held_.end() || held->second.mount == taker) co_return absl::OkStatus();
    const std::shared_ptr<Session> holder = sessions_.Get(held->second.mount);
    if (sessions_.MayFence(*holder)) {
      if (!may_fence) co_return absl::CancelledError("the file's writer does not answer");
      const char* const reason = caller != nullptr ? "another mount wants to write its file"
                                                   : "a file that it was writing needs repair";
      CO_RETURN_IF_ERROR(co_await sessions_.Fence(holder, reason));
      continue;
    }
    if (std::exchange(recalled_on, holder->connection) != holder->connection) {
      sessions_.Tell(holder, RecallOf(inode, held->second.epoch, /*urgent=*/true));
    }
    co_await holder->changed.WaitFor(holder->time_left());
  }
}

Task<absl::StatusOr<wire::Inode>> Delegations::Grant(const Caller& caller, InodeId inode) {
  CO_RETURN_IF_ERROR(co_await TakeFromHolder(&caller, inode, /*may_fence=*/true));
  held_[inode] = {.mount = caller.mount()};
  const Grants::Moment since = grants_.Now();
  Grants::Change change(grants_, caller.mount());
  change.Touch(inode, wire::RIGHT_CONTENT);
  change.SendRecalls();
  DeviceSet freed;
  auto content = co_await Transact(stores_.FilesOf(inode), RaiseEpoch, inode, freed);
  dead_shards_.NoteQueued(freed);
  if (content.ok()) {
    const absl::Status trimmed = co_await FinishTruncate(caller, inode, *content);
    if (!trimmed.ok()) content = trimmed;
  }
  co_await change.AwaitRecalls();

  const Epoch being_raised{};
  if (!content.ok() || !caller.CheckCurrent().ok()) Return(caller.mount(), inode, being_raised);
  CO_RETURN_IF_ERROR(content.status());
  CO_RETURN_IF_ERROR(caller.CheckCurrent());
  held_[inode] = {.mount = caller.mount(), .epoch = Epoch{content->file().epoch()}};
  co_return Report(caller, inode, *std::move(content), since, change);
}

void Delegations::GrantFirst(MountId mount, InodeId inode) {
  held_[inode] = {.mount = mount, .epoch = kFirstEpoch};
  grants_.Pin(mount, inode);
}

Task<absl::StatusOr<wire::Inode>> Delegations::Commit(Caller caller,
                                                      const wire::CommitRequest& request) {
  const InodeId inode{request.inode()};
  const MountId mount = caller.mount();
  if (!Holds(mount, inode, Epoch{request.epoch()})) co_return DelegationLostError();
  // Others hold no right to the content, unless the writer came back after the grace period.
  const Grants::Moment since = grants_.Now();
  Grants::Change change(grants_, mount);
  change.Touch(inode, wire::RIGHT_CONTENT);
  change.SendRecalls();
  DeviceSet freed;
  const auto entry = committing_.emplace(mount, inode);
  const std::function<bool()> holds = [&] { return Holds(mount, inode, Epoch{request.epoch()}); };
  auto committed =
      co_await Transact(stores_.FilesOf(inode), CommitIfHeld, mount, request, freed, holds);
  committing_.erase(entry);
  CO_ASSIGN_OR_RETURN(wire::Content content, std::move(committed));
  dead_shards_.NoteQueued(freed);
  CO_RETURN_IF_ERROR(co_await FinishTruncate(caller, inode, content));
  co_await change.AwaitRecalls();
  co_return Report(caller, inode, std::move(content), since, change);
}

// If this is cut short, the repeated commit or the next grant takes it up.
Task<absl::Status> Delegations::FinishTruncate(const Caller& caller, InodeId inode,
                                               wire::Content& content) {
  while (content.file().trim_from() != 0) {
    CO_RETURN_IF_ERROR(caller.CheckCurrent());
    DeviceSet freed;
    CO_ASSIGN_OR_RETURN(content, co_await Transact(stores_.FilesOf(inode), TrimSome, inode, freed));
    dead_shards_.NoteQueued(freed);
  }
  co_return absl::OkStatus();
}

wire::Inode Delegations::Report(const Caller& caller, InodeId inode, wire::Content content,
                                Grants::Moment since, const Grants::Change& change) {
  wire::Inode report;
  report.set_id(Raw(inode));
  *report.mutable_content() = std::move(content);
  if (AdmitReader(caller.mount(), inode)) {
    report.set_rights(grants_.Grant(caller, inode, wire::RIGHT_CONTENT, since, &change));
  }
  return report;
}

bool Delegations::AdmitReader(MountId mount, InodeId inode) {
  const auto found = held_.find(inode);
  if (found == held_.end() || found->second.mount == mount) return true;
  Held& held = found->second;
  if (held.epoch != Epoch{} && !std::exchange(held.asked_back, true)) {
    sessions_.Tell(sessions_.Get(held.mount), RecallOf(inode, held.epoch, /*urgent=*/false));
  }
  return false;
}

Task<absl::StatusOr<std::vector<InodeId>>> Delegations::Reclaim(
    Caller caller, const wire::AttachRequest& request) {
  const MountId mount = caller.mount();
  ReturnAll(mount);
  // All are taken before any is checked, so that no rival slips in meanwhile.
  for (const wire::Delegation& claim : request.delegations()) {
    held_.try_emplace(InodeId{claim.inode()}, Held{mount, Epoch{claim.epoch()}});
  }
  std::vector<InodeId> lost;
  for (const wire::Delegation& claim : request.delegations()) {
    const InodeId inode{claim.inode()};
    const Epoch epoch{claim.epoch()};
    const auto record = co_await Transact(names_, ReadInode, inode);
    const auto file = co_await Transact(stores_.FilesOf(inode), ReadFile, inode);
    if (ErrnoOf(record.status()) != ESTALE && ErrnoOf(file.status()) != ESTALE) {
      CO_RETURN_IF_ERROR(record.status());
      CO_RETURN_IF_ERROR(file.status());
      // On an old copy of the metadata, the next commit would leave a hole where the lost ones
      // were.
      const bool rolled_back = file->version() < claim.version();
      if (file->epoch() == claim.epoch() && !rolled_back && Holds(mount, inode, epoch)) continue;
    }
    Return(mount, inode, epoch);
    lost.push_back(inode);
  }
  co_return lost;
}

bool Delegations::MayCommit(MountId mount, InodeId inode) const {
  const auto held = held_.find(inode);
  return (held != held_.end() && held->second.mount == mount) || sessions_.IsAbsent(mount) ||
         committing_.contains({mount, inode});
}

bool Delegations::Holds(MountId mount, InodeId inode, Epoch epoch) const {
  const auto held = held_.find(inode);
  return held != held_.end() && held->second.mount == mount && held->second.epoch == epoch;
}

void Delegations::Return(MountId mount, InodeId inode, Epoch epoch) {
  if (!Holds(mount, inode, epoch)) return;
  held_.erase(inode);
  if (queues_.contains(inode)) sessions_.Get(mount)->changed.NotifyAll();
}

void Delegations::ReturnAll(MountId mount) {
  absl::erase_if(held_, [mount](const auto& entry) { return entry.second.mount == mount; });
  sessions_.Get(mount)->changed.NotifyAll();
}

}  // namespace redfs::meta
