// Works through the durable queue of unlinked inodes: once no mount has one open, erases its
// records and queues its shards for deletion.
#pragma once

#include <deque>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "server/meta/delegations.h"

namespace redfs::meta {

class Reaper {
 public:
  Reaper(Stores& stores, Sessions& sessions, Grants& grants, Delegations& delegations,
         DeadShards& dead_shards)
      : stores_(stores),
        names_(stores.names()),
        sessions_(sessions),
        grants_(grants),
        delegations_(delegations),
        dead_shards_(dead_shards) {}

  // Takes up what the last run left.
  Task<absl::Status> Load();
  // REQUIRES: the sessions have stopped.
  Task<> Stop() { return work_.Stop(); }

  // Says that a finished transaction has queued the inode.
  void NoteUnlinked(InodeId inode);
  // Says that a mount may have closed the inode, or any inode.
  void NoteReturned(InodeId inode);
  void NoteAllReturned();

  size_t pending() const { return due_.size() + open_.size() + in_hand_; }

 private:
  struct Due {
    Instant at;
    InodeId inode;
  };

  Task<> Work();
  Task<> Reap(std::vector<InodeId> inodes);
  Task<absl::Status> Erase(const std::vector<InodeId>& inodes);
  Task<absl::Status> PurgeFile(InodeId inode);

  Stores& stores_;
  KvStore& names_;
  Sessions& sessions_;
  Grants& grants_;
  Delegations& delegations_;
  DeadShards& dead_shards_;
  std::deque<Due> due_;
  absl::flat_hash_set<InodeId> open_;
  size_t in_hand_ = 0;
  TaskScope work_;
};

}  // namespace redfs::meta
