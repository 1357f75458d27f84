// Which mount may write each file, and the hand-over from one to the next.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/meta/dead_shards.h"
#include "server/meta/grants.h"

namespace redfs::meta {

class Delegations {
 public:
  Delegations(Stores& stores, Sessions& sessions, Grants& grants, DeadShards& dead_shards)
      : stores_(stores),
        names_(stores.names()),
        sessions_(sessions),
        grants_(grants),
        dead_shards_(dead_shards) {}

  // Waits its turn, has the holder return the file or fences it once its lease has expired, and
  // raises the epoch. Returns the file's content.
  Task<absl::StatusOr<wire::Inode>> Acquire(Caller caller, const wire::InodeRequest& request);

  // Closes the file's open groups, for upkeep: its holder returns it, or is fenced once its lease
  // has expired. Cancelled if that would take a fence and `may_fence` is false.
  Task<absl::Status> CloseGroups(InodeId inode, bool may_fence);

  // For a file that is being created.
  void GrantFirst(MountId mount, InodeId inode);

  // Applies a holder's commit, and returns the file's content.
  Task<absl::StatusOr<wire::Inode>> Commit(Caller caller, const wire::CommitRequest& request);

  // Whether the mount might yet commit something that it has written to the file by now.
  bool MayCommit(MountId mount, InodeId inode) const;

  // Whether a mount may cache the file's content. If not, the holder is asked to give the file
  // back once it has no use for it.
  bool AdmitReader(MountId mount, InodeId inode);

  // Gives a mount that has attached again exactly what it claims, as far as the epochs allow, and
  // returns the rest.
  Task<absl::StatusOr<std::vector<InodeId>>> Reclaim(Caller caller,
                                                     const wire::AttachRequest& request);

  void Return(MountId mount, InodeId inode, Epoch epoch);
  void ReturnAll(MountId mount);
  void Forget(InodeId inode) { held_.erase(inode); }

 private:
  struct Held {
    MountId mount{};
    Epoch epoch{};  // Zero while it is being raised.
    bool asked_back = false;
  };

  bool Holds(MountId mount, InodeId inode, Epoch epoch) const;
  template <typename Result>
  Task<Result> InTurn(InodeId inode, Task<Result> task);
  // With a null `caller` it acts for upkeep.
  Task<absl::Status> TakeFromHolder(const Caller* caller, InodeId inode, bool may_fence);
  Task<absl::Status> TakeAndClose(InodeId inode, bool may_fence);
  Task<absl::StatusOr<wire::Inode>> Grant(const Caller& caller, InodeId inode);
  Task<absl::Status> FinishTruncate(const Caller& caller, InodeId inode, wire::Content& content);
  wire::Inode Report(const Caller& caller, InodeId inode, wire::Content content,
                     Grants::Moment since, const Grants::Change& change);

  Stores& stores_;
  KvStore& names_;
  Sessions& sessions_;
  Grants& grants_;
  DeadShards& dead_shards_;
  absl::flat_hash_map<InodeId, Held> held_;
  std::multiset<std::pair<MountId, InodeId>> committing_;  // A commit can outlive its delegation.
  absl::flat_hash_map<InodeId, std::shared_ptr<Mutex>> queues_;  // Shared with those who wait.
};

}  // namespace redfs::meta
