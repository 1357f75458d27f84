// A mount's advisory locks: its own record of them, to reclaim them from, and the calls that
// change them.
#pragma once

#include <optional>
#include <set>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "meta_client/lease.h"
#include "proto/file_lock.h"

namespace redfs::meta_client {

// The public calls are those of MetaClient.
class HeldLocks {
 public:
  explicit HeldLocks(Lease& lease) : lease_(lease) {}

  Task<absl::Status> Set(InodeId inode, FileLock lock, LockWaitId wait);
  void Interrupt(LockWaitId wait);
  Task<absl::StatusOr<std::optional<FileLock>>> Test(InodeId inode, FileLock lock);
  bool Holds(InodeId inode, LockKind kind, uint64_t owner) const;
  bool Lost(InodeId inode) const;

  void Reclaim(wire::AttachRequest& request) const;
  void OnAttachReply(const wire::AttachReply& reply);

 private:
  using Owner = std::tuple<InodeId, LockKind, uint64_t>;

  bool HoldsIntact(InodeId inode, LockKind kind, uint64_t owner) const;
  bool ConvertsFlock(InodeId inode, const FileLock& lock) const;
  Task<absl::Status> Unlock(InodeId inode, FileLock lock);
  Task<absl::Status> Send(InodeId inode, const FileLock& lock, LockWaitId wait,
                          const CallOptions& options);
  void Record(InodeId inode, const FileLock& lock);

  Lease& lease_;
  absl::flat_hash_map<InodeId, LockSet> files_;
  size_t count_ = 0;
  std::set<Owner> lost_;
  absl::flat_hash_map<LockWaitId, bool*> interrupted_;
};

}  // namespace redfs::meta_client
