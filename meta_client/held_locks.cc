#include "meta_client/held_locks.h"

#include <algorithm>

#include "proto/meta_wire.h"

namespace redfs::meta_client {
namespace {

constexpr MountId kThisMount{};
constexpr size_t kMaxLocks = 64 * 1024;  // They are all reclaimed in one message.

absl::Status LockLost() { return ErrnoError(EIO, "the lock was lost when this mount was fenced"); }

FileLock UnlockOfAll(const FileLock& lock) { return {.kind = lock.kind, .owner = lock.owner}; }

}  // namespace

Task<absl::Status> HeldLocks::Set(InodeId inode, FileLock lock, LockWaitId wait) {
  CO_RETURN_IF_ERROR(FromWire(ToWire(inode, lock)).status());
  const Owner owner(inode, lock.kind, lock.owner);
  if (lock.type == LockType::kUnlock && lock.first == 0 && lock.last == FileLock().last) {
    lost_.erase(owner);
  }
  if (lost_.contains(owner)) co_return LockLost();
  if (lock.type == LockType::kUnlock) co_return co_await Unlock(inode, lock);
  if (count_ >= kMaxLocks) co_return ErrnoError(ENOLCK, "this mount holds too many locks");

  bool interrupted = false;
  CallOptions options;
  if (wait != LockWaitId{}) {
    options.interrupted = &interrupted;
    interrupted_[wait] = &interrupted;
  }
  absl::Status status;
  // As in flock(2), the old lock goes first, or two holders that both convert would deadlock.
  if (ConvertsFlock(inode, lock)) status = co_await Unlock(inode, UnlockOfAll(lock));
  if (status.ok()) status = co_await Send(inode, lock, wait, options);
  interrupted_.erase(wait);
  CO_RETURN_IF_ERROR(status);
  Record(inode, lock);
  co_return lost_.contains(owner) ? LockLost() : absl::OkStatus();
}

Task<absl::Status> HeldLocks::Unlock(InodeId inode, FileLock lock) {
  if (!HoldsIntact(inode, lock.kind, lock.owner)) co_return absl::OkStatus();
  Record(inode, lock);  // First, so that a lock that a rival may have by now is never reclaimed.
  const CallOptions options;
  co_return co_await Send(inode, lock, LockWaitId{}, options);
}

Task<absl::Status> HeldLocks::Send(InodeId inode, const FileLock& lock, LockWaitId wait,
                                   const CallOptions& options) {
  wire::LockRequest request;
  *request.mutable_lock() = ToWire(inode, lock);
  request.set_wait(Raw(wait));
  co_return (co_await lease_.Call<wire::Empty>(wire::META_SET_LOCK, request, options)).status();
}

void HeldLocks::Interrupt(LockWaitId wait) {
  const auto found = interrupted_.find(wait);
  if (found == interrupted_.end()) return;
  *found->second = true;
  wire::LockRequest request;
  request.set_wait(Raw(wait));
  lease_.Post(wire::META_CANCEL_WAIT, request);
  lease_.WakeCalls();
}

Task<absl::StatusOr<std::optional<FileLock>>> HeldLocks::Test(InodeId inode, FileLock lock) {
  wire::LockRequest request;
  *request.mutable_lock() = ToWire(inode, lock);
  CO_ASSIGN_OR_RETURN(const auto reply,
                      co_await lease_.Call<wire::TestLockReply>(wire::META_TEST_LOCK, request));
  std::optional<FileLock> conflict;
  if (reply.has_conflict()) {
    CO_ASSIGN_OR_RETURN(conflict, FromWire(reply.conflict()));
  }
  co_return conflict;
}

bool HeldLocks::Holds(InodeId inode, LockKind kind, uint64_t owner) const {
  return HoldsIntact(inode, kind, owner) || lost_.contains({inode, kind, owner});
}

bool HeldLocks::Lost(InodeId inode) const {
  const auto first = lost_.lower_bound({inode, LockKind{}, 0});
  return first != lost_.end() && std::get<InodeId>(*first) == inode;
}

bool HeldLocks::HoldsIntact(InodeId inode, LockKind kind, uint64_t owner) const {
  const auto file = files_.find(inode);
  return file != files_.end() && file->second.Holds(kThisMount, kind, owner);
}

bool HeldLocks::ConvertsFlock(InodeId inode, const FileLock& lock) const {
  const auto file = files_.find(inode);
  return lock.kind == LockKind::kFlock && file != files_.end() &&
         std::ranges::any_of(file->second.held(), [&](const LockSet::Held& held) {
           return held.lock.kind == lock.kind && held.lock.owner == lock.owner &&
                  held.lock.type != lock.type;
         });
}

void HeldLocks::Record(InodeId inode, const FileLock& lock) {
  LockSet& locks = files_[inode];
  count_ -= locks.held().size();
  locks.Apply(kThisMount, lock);
  count_ += locks.held().size();
  if (locks.held().empty()) files_.erase(inode);
}

void HeldLocks::Reclaim(wire::AttachRequest& request) const {
  for (const auto& [inode, locks] : files_) {
    for (const LockSet::Held& held : locks.held()) *request.add_locks() = ToWire(inode, held.lock);
  }
}

void HeldLocks::OnAttachReply(const wire::AttachReply& reply) {
  wire::AttachRequest all;
  if (reply.fenced()) Reclaim(all);
  for (const wire::Lock& message : reply.fenced() ? all.locks() : reply.lost_locks()) {
    const InodeId inode{message.inode()};
    absl::StatusOr<FileLock> lock = FromWire(message);
    if (!lock.ok() || !HoldsIntact(inode, lock->kind, lock->owner)) continue;
    lost_.emplace(inode, lock->kind, lock->owner);
    lock->type = LockType::kUnlock;
    Record(inode, *lock);
  }
}

}  // namespace redfs::meta_client
