// Which locks end with which open.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "base/sync.h"
#include "layout/front_end.h"
#include "proto/file_lock.h"

namespace redfs::fuse {

// The kernel sends no unlock when an open ends, and does not say which record locks are an open's
// own (OFD locks). So an owner's locks on a file end with the open that it last locked through.
class LockOwners {
 public:
  void Note(InodeId inode, const FileLock& lock, OpenId open) {
    last_opens_[{inode, lock.kind, lock.owner}] = open;
  }
  void Forget(InodeId inode, const FileLock& lock) {
    last_opens_.erase({inode, lock.kind, lock.owner});
  }

  // Returns the unlocks that the end of `open` calls for. EndRelease() must follow them.
  std::vector<FileLock> BeginRelease(InodeId inode, OpenId open);
  void EndRelease(InodeId inode);

  // close() returns before its RELEASE is served, so a lock call must wait for those under way.
  Task<> AwaitReleases(InodeId inode);

  LockWaitId NewWaitId() { return LockWaitId{++waits_}; }

 private:
  std::map<std::tuple<InodeId, LockKind, uint64_t>, OpenId> last_opens_;
  std::multiset<InodeId> releasing_;
  Condition released_;
  uint64_t waits_ = 0;
};

}  // namespace redfs::fuse
