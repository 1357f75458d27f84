// Works through the queues of chores: compacts mostly dead groups, defragments blocks, finishes
// abandoned redo tails and widens narrow groups.
//
// A file that has been left alone gets a *walk* over its untidy blocks, in order, which does all of
// that and keeps its place in the file's record. A walk may free nothing until it ends, and is
// wasted on a file that is being overwritten. So while space is short or the file is in use, its
// emptiest groups are *evacuated* instead.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "base/log.h"
#include "proto/reclaim.pb.h"
#include "server/meta/extent_mover.h"

namespace redfs::meta {

class Compactor {
 public:
  // Looks at each queued file once in `delay`, and walks those that have not changed in between.
  Compactor(const UpkeepContext& context, ExtentMover& mover, Duration delay)
      : context_(context), mover_(mover), delay_(delay) {}

  void Start() { passes_.Spawn(Run()); }
  Task<> Stop();

  Task<absl::Status> Describe(wire::ReclaimStatus& status);

 private:
  Task<> Run();
  Task<absl::StatusOr<size_t>> Pass();
  uint8_t CountQueues() const;
  Task<> Attend(InodeId inode, uint8_t queue, std::string value);
  Task<absl::Status> AttendToUntidy(InodeId inode, std::string value);
  Task<absl::Status> AttendToNarrow(InodeId inode, uint8_t width);
  Task<absl::Status> Work(InodeId inode, const wire::FileRecord& file, bool at_rest);
  Task<absl::StatusOr<bool>> Walk(InodeId inode, const Policy& policy);
  Task<absl::Status> Evacuate(InodeId inode, const Policy& policy, bool at_rest);
  Task<absl::StatusOr<bool>> EvacuateSome(InodeId inode, const Policy& policy, bool at_rest,
                                          bool urgent);
  Task<absl::StatusOr<Policy>> PolicyOf(InodeId inode);
  absl::Status CheckRunning() const;

  const UpkeepContext& context_;
  ExtentMover& mover_;
  const Duration delay_;
  absl::flat_hash_set<InodeId> active_;
  Condition file_done_;
  Mutex urgent_round_;
  LogLimiter failure_log_;
  TaskScope passes_;
  TaskScope files_;
};

}  // namespace redfs::meta
