// Keeps `stat` behind the calls that may change a file's size.
//
// From before such a call is sent until its caller has run again, newer kernels answer `stat` with
// the size that they last stored, whatever the daemon says. Another mount may have changed it
// since.
#pragma once

#include <sys/types.h>

#include "base/sync.h"
#include "fuse/inode_table.h"

namespace redfs::fuse {

class Resizes {
 public:
  // One call. The kernel lets a file have only one at a time.
  class Scope {
   public:
    // `known` must outlive it, and the call must be answered in the turn in which it ends.
    Scope(Resizes& resizes, KernelInode& known, pid_t caller);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Resizes& resizes_;
    KernelInode& known_;
  };

  static bool MayHideSize(const KernelInode& known) { return known.resize.caller.has_value(); }

  // Waits until the kernel has taken the answer to the file's current or last such call.
  Task<> AwaitTaken(InodeTable& inodes, InodeId inode, pid_t asker);

 private:
  Condition ended_;
};

}  // namespace redfs::fuse
