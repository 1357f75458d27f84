// The 3fs-virt directory in the mount's root. Programs built for 3FS register a ring buffer by
// making a symbolic link in 3fs-virt/iovs, named for its id, to a file in /dev/shm.
#pragma once

#include <fuse_lowlevel.h>
#include <sys/types.h>

#include <cstdint>
#include <map>
#include <utility>

#include "layout/front_end.h"

namespace redfs::fuse {

// The links that the kernel holds. Their node ids are above every inode number.
class Hf3fsLinks {
 public:
  using Key = std::pair<uid_t, BufferLink::Id>;

  // Takes a reference, which Forget() gives back.
  fuse_ino_t Tell(const Key& key);
  void Forget(fuse_ino_t node, uint64_t lookups);
  // Null if `node` is no link.
  const Key* Find(fuse_ino_t node) const;

 private:
  struct Known {
    Key key;
    uint64_t lookups = 0;
  };

  std::map<Key, fuse_ino_t> nodes_;
  std::map<fuse_ino_t, Known> known_;
  uint64_t made_ = 0;
};

// Operations(), with the directory added.
fuse_lowlevel_ops OperationsWithHf3fsDirectory();

}  // namespace redfs::fuse
