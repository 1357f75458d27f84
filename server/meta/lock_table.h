// Advisory locks across mounts. They live in memory: after a restart the mounts reclaim them.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/file_lock.h"
#include "server/meta/sessions.h"

namespace redfs::meta {

class LockTable {
 public:
  explicit LockTable(Sessions& sessions) : sessions_(sessions) {}

  // A holder that stands in the way with an expired lease is fenced.
  Task<absl::StatusOr<wire::Empty>> Set(Caller caller, const wire::LockRequest& request);
  Task<absl::StatusOr<wire::TestLockReply>> Test(Caller caller, const wire::LockRequest& request);
  Task<absl::StatusOr<wire::Empty>> CancelWait(Caller caller, const wire::LockRequest& request);

  // Gives a mount that has attached again exactly the locks that it claims. Those that conflict go
  // into the reply.
  absl::Status Reclaim(MountId mount, const wire::AttachRequest& request, wire::AttachReply& reply);
  void ReleaseAll(MountId mount);

  // Has every waiter check whether its connection is still there.
  void WakeAll();

 private:
  struct Waiter {
    MountId mount{};
    InodeId inode{};
    FileLock lock;
    LockWaitId id{};
    bool blocked = false;
    bool cancelled = false;
    Condition wake;
  };

  std::vector<LockSet::Held> Conflicts(MountId mount, InodeId inode, const FileLock& lock) const;
  Task<absl::StatusOr<std::vector<LockSet::Held>>> LiveConflicts(const Caller& caller,
                                                                 InodeId inode,
                                                                 const FileLock& lock, bool settle);
  Task<absl::Status> WaitAndApply(const Caller& caller, Waiter& waiter);
  bool WouldDeadlock(const Waiter& waiter) const;
  void Apply(MountId mount, InodeId inode, const FileLock& lock);

  Sessions& sessions_;
  absl::flat_hash_map<InodeId, LockSet> files_;
  std::list<Waiter> waiters_;  // In order of arrival.
};

}  // namespace redfs::meta
