// flock and fcntl locks. They carry data between mounts: giving one up commits the file, and
// taking one revalidates its pages.
#include <fcntl.h>

#include "base/log.h"
#include "fuse/calls.h"

namespace redfs::fuse {
namespace {

struct LockWait {
  MetaClient* names;
  LockWaitId id;
};

// Any signal ends a wait at once, since the kernel restarts lock calls.
Outcome WaitForLock(Call& call, FileLock lock) {
  MountState& mount = call.mount;
  if (call.answered() || fuse_req_interrupted(call.request()) != 0) {
    const absl::Status status = co_await mount.names.SetLock(call.inode, lock, LockWaitId{});
    if (ErrnoOf(status) == EAGAIN) co_return ErrnoError(EINTR);
    co_return status;
  }
  LockWait wait{&mount.names, mount.locks.NewWaitId()};
  const fuse_interrupt_func_t interrupt = [](fuse_req_t, void* data) {
    const auto& interrupted = *static_cast<LockWait*>(data);
    interrupted.names->InterruptLockWait(interrupted.id);
  };
  fuse_req_interrupt_func(call.request(), interrupt, &wait);
  absl::Status status = co_await mount.names.SetLock(call.inode, lock, wait.id);
  if (!call.answered()) fuse_req_interrupt_func(call.request(), nullptr, nullptr);
  co_return status;
}

// The lock goes even if the commit fails.
Outcome Unlock(MountState& mount, InodeId inode, FileLock lock) {
  if (!mount.names.HoldsLock(inode, lock.kind, lock.owner)) co_return absl::OkStatus();
  absl::Status status = co_await mount.files.Commit(inode);
  status.Update(co_await mount.names.SetLock(inode, lock, LockWaitId{}));
  co_return status;
}

}  // namespace

std::vector<FileLock> LockOwners::BeginRelease(InodeId inode, OpenId open) {
  releasing_.insert(inode);
  std::vector<FileLock> unlocks;
  for (auto at = last_opens_.lower_bound({inode, {}, 0}); at != last_opens_.end(); ++at) {
    const auto& [file, kind, owner] = at->first;
    if (file != inode) break;
    if (at->second == open) unlocks.push_back({.kind = kind, .owner = owner});
  }
  return unlocks;
}

void LockOwners::EndRelease(InodeId inode) {
  releasing_.erase(releasing_.find(inode));
  released_.NotifyAll();
}

Task<> LockOwners::AwaitReleases(InodeId inode) {
  while (releasing_.contains(inode)) co_await released_.Wait();
}

absl::Status CheckLocksHeld(const MountState& mount, Open& open) {
  if (open.took_lock && mount.names.LostLock(open.inode)) open.lost_lock = true;
  if (!open.lost_lock) return absl::OkStatus();
  return ErrnoError(EIO, "a lock on the file was lost while the mount was cut off");
}

Outcome TestLock(Call& call, FileLock lock) {
  co_await call.mount.locks.AwaitReleases(call.inode);
  CO_ASSIGN_OR_RETURN(const std::optional<FileLock> rival,
                      co_await call.mount.names.TestLock(call.inode, lock));
  struct flock found{};
  found.l_type = F_UNLCK;
  if (rival) {
    found.l_type = rival->type == LockType::kShared ? F_RDLCK : F_WRLCK;
    found.l_start = rival->first;
    found.l_len = rival->last == FileLock{}.last ? 0 : rival->last - rival->first + 1;
    found.l_pid = rival->pid;
  }
  call.Reply(fuse_reply_lock, &found);
  co_return absl::OkStatus();
}

Outcome SetLock(Call& call, OpenRef open, FileLock lock) {
  MountState& mount = call.mount;
  const InodeId inode = call.inode;
  if (lock.type == LockType::kUnlock) {
    call.patience = Patience::kChange;
    // Unlocking makes the metadata client forget a loss, so the open must note it first.
    CheckLocksHeld(mount, *open).IgnoreError();
    co_return co_await Unlock(mount, inode, lock);
  }
  co_await mount.locks.AwaitReleases(inode);
  if (lock.kind == LockKind::kRecord) open->known.had_record_lock = true;
  // This may give up an exclusive lock: flock(2) does so even on the way to another.
  if ((lock.type == LockType::kShared || lock.kind == LockKind::kFlock) &&
      mount.names.HoldsLock(inode, lock.kind, lock.owner)) {
    CO_RETURN_IF_ERROR(co_await mount.files.Commit(inode));
  }
  if (call.patience == Patience::kLockWait) {
    CO_RETURN_IF_ERROR(co_await WaitForLock(call, lock));
  } else {
    CO_RETURN_IF_ERROR(co_await mount.names.SetLock(inode, lock, LockWaitId{}));
  }
  call.patience = Patience::kChange;

  absl::StatusOr<InodeView> view = co_await mount.names.GetAttributes(inode);
  if (view.ok()) {
    const DataVersion version = mount.files.WithLocalWrites(view->attributes).data_version;
    co_await mount.coherence.Revalidate(inode, version);
  }
  if (!view.ok() || call.answered()) {
    lock.type = LockType::kUnlock;
    absl::Status status = view.status();
    status.Update(co_await Unlock(mount, inode, lock));
    co_return status;
  }
  open->took_lock = true;
  mount.locks.Note(inode, lock, open->id);
  co_return absl::OkStatus();
}

Outcome UnlockAll(MountState& mount, InodeId inode, FileLock lock) {
  mount.locks.Forget(inode, lock);
  return Unlock(mount, inode, lock);
}

Task<> ReleaseLocks(MountState& mount, const Open& open) {
  for (const FileLock& lock : mount.locks.BeginRelease(open.inode, open.id)) {
    const absl::Status status = co_await UnlockAll(mount, open.inode, lock);
    if (!status.ok()) LogWarning("unlocking inode {}: {}", Raw(open.inode), status);
  }
  mount.locks.EndRelease(open.inode);
}

}  // namespace redfs::fuse
