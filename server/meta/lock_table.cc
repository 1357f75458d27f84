#include "server/meta/lock_table.h"

#include <algorithm>
#include <set>

#include "proto/meta_wire.h"

namespace redfs::meta {

Task<absl::StatusOr<wire::Empty>> LockTable::Set(Caller caller, const wire::LockRequest& request) {
  const InodeId inode{request.lock().inode()};
  CO_ASSIGN_OR_RETURN(const FileLock lock, FromWire(request.lock()));
  if (lock.type == LockType::kUnlock) {
    Apply(caller.mount(), inode, lock);
  } else if (request.wait() == 0) {
    CO_ASSIGN_OR_RETURN(const auto conflicts,
                        co_await LiveConflicts(caller, inode, lock, /*settle=*/true));
    if (!conflicts.empty()) co_return ErrnoError(EAGAIN);
    Apply(caller.mount(), inode, lock);
  } else {
    const auto waiter = waiters_.emplace(waiters_.end());
    *waiter = {caller.mount(), inode, lock, LockWaitId{request.wait()}};
    const absl::Status status = co_await WaitAndApply(caller, *waiter);
    waiters_.erase(waiter);
    CO_RETURN_IF_ERROR(status);
  }
  co_return wire::Empty();
}

Task<absl::StatusOr<wire::TestLockReply>> LockTable::Test(Caller caller,
                                                          const wire::LockRequest& request) {
  const InodeId inode{request.lock().inode()};
  CO_ASSIGN_OR_RETURN(const FileLock lock, FromWire(request.lock()));
  CO_ASSIGN_OR_RETURN(const auto conflicts,
                      co_await LiveConflicts(caller, inode, lock, /*settle=*/true));
  wire::TestLockReply reply;
  if (!conflicts.empty()) {
    *reply.mutable_conflict() = ToWire(inode, conflicts.front().lock);
    if (conflicts.front().mount != caller.mount()) reply.mutable_conflict()->clear_pid();
  }
  co_return reply;
}

// With `settle`, each other mount in the way first sends the unlocks that it owes: the kernel
// reports a file's last close only after that close has returned.
Task<absl::StatusOr<std::vector<LockSet::Held>>> LockTable::LiveConflicts(const Caller& caller,
                                                                          InodeId inode,
                                                                          const FileLock& lock,
                                                                          bool settle) {
  co_await sessions_.AwaitGraceEnd();
  CO_RETURN_IF_ERROR(co_await sessions_.FenceAbsent());
  std::set<MountId> settled;
  while (true) {
    CO_RETURN_IF_ERROR(caller.CheckCurrent());
    std::vector<LockSet::Held> conflicts = Conflicts(caller.mount(), inode, lock);
    const auto doubtful = std::ranges::find_if(conflicts, [&](const LockSet::Held& held) {
      return held.mount != caller.mount() && (sessions_.MayFence(*sessions_.Get(held.mount)) ||
                                              (settle && !settled.contains(held.mount)));
    });
    if (doubtful == conflicts.end()) co_return conflicts;
    const std::shared_ptr<Session> holder = sessions_.Get(doubtful->mount);
    if (sessions_.MayFence(*holder)) {
      CO_RETURN_IF_ERROR(co_await sessions_.Fence(holder, "another mount wants its lock"));
    } else {
      wire::RecallRequest request;
      request.set_finish_releases(Raw(inode));
      co_await sessions_.Recall(holder, std::move(request));
      settled.insert(holder->id);
    }
  }
}

Task<absl::Status> LockTable::WaitAndApply(const Caller& caller, Waiter& waiter) {
  while (true) {
    CO_ASSIGN_OR_RETURN(
        const auto conflicts,
        co_await LiveConflicts(caller, waiter.inode, waiter.lock, /*settle=*/false));
    if (conflicts.empty()) break;
    if (waiter.cancelled) co_return ErrnoError(EINTR);
    if (WouldDeadlock(waiter)) co_return ErrnoError(EDEADLK);
    waiter.blocked = true;
    Duration first_expiry = sessions_.lease();
    for (const LockSet::Held& held : conflicts) {
      if (held.mount == waiter.mount) continue;
      first_expiry = std::min(first_expiry, sessions_.Get(held.mount)->time_left());
    }
    co_await waiter.wake.WaitFor(first_expiry);
  }
  Apply(waiter.mount, waiter.inode, waiter.lock);
  co_return absl::OkStatus();
}

// As in Linux, only record locks are checked.
bool LockTable::WouldDeadlock(const Waiter& waiter) const {
  if (waiter.lock.kind != LockKind::kRecord) return false;
  std::set<const Waiter*> seen = {&waiter};
  std::vector<const Waiter*> to_visit = {&waiter};
  while (!to_visit.empty()) {
    const Waiter& blocked = *to_visit.back();
    to_visit.pop_back();
    for (const LockSet::Held& held : Conflicts(blocked.mount, blocked.inode, blocked.lock)) {
      if (held.mount == waiter.mount && held.lock.owner == waiter.lock.owner) return true;
      for (const Waiter& next : waiters_) {
        if (next.blocked && next.mount == held.mount && next.lock.kind == LockKind::kRecord &&
            next.lock.owner == held.lock.owner && seen.insert(&next).second) {
          to_visit.push_back(&next);
        }
      }
    }
  }
  return false;
}

Task<absl::StatusOr<wire::Empty>> LockTable::CancelWait(Caller caller,
                                                        const wire::LockRequest& request) {
  for (Waiter& waiter : waiters_) {
    if (waiter.mount != caller.mount() || Raw(waiter.id) != request.wait()) continue;
    waiter.cancelled = true;
    waiter.wake.NotifyAll();
  }
  co_return wire::Empty();
}

absl::Status LockTable::Reclaim(MountId mount, const wire::AttachRequest& request,
                                wire::AttachReply& reply) {
  ReleaseAll(mount);
  for (const wire::Lock& claim : request.locks()) {
    const InodeId inode{claim.inode()};
    ASSIGN_OR_RETURN(const FileLock lock, FromWire(claim));
    if (Conflicts(mount, inode, lock).empty()) {
      Apply(mount, inode, lock);
    } else {
      *reply.add_lost_locks() = claim;
    }
  }
  return absl::OkStatus();
}

void LockTable::ReleaseAll(MountId mount) {
  for (auto& [inode, locks] : files_) locks.DropMount(mount);
  absl::erase_if(files_, [](const auto& file) { return file.second.held().empty(); });
  WakeAll();
}

void LockTable::WakeAll() {
  for (Waiter& waiter : waiters_) waiter.wake.NotifyAll();
}

std::vector<LockSet::Held> LockTable::Conflicts(MountId mount, InodeId inode,
                                                const FileLock& lock) const {
  const auto file = files_.find(inode);
  if (file == files_.end()) return {};
  return file->second.Conflicts(mount, lock);
}

void LockTable::Apply(MountId mount, InodeId inode, const FileLock& lock) {
  LockSet& locks = files_[inode];
  locks.Apply(mount, lock);
  if (locks.held().empty()) files_.erase(inode);
  if (lock.type == LockType::kExclusive) return;
  for (Waiter& waiter : waiters_) {
    if (waiter.inode == inode) waiter.wake.NotifyAll();
  }
}

}  // namespace redfs::meta
