// What the calls of one mount share. All of it belongs to the FileSystem's loop.
#pragma once

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "fuse/activity.h"
#include "fuse/cache_policy.h"
#include "fuse/call.h"
#include "fuse/channel.h"
#include "fuse/coherence.h"
#include "fuse/hf3fs_directory.h"
#include "fuse/inode_table.h"
#include "fuse/lock_owners.h"
#include "fuse/open.h"
#include "fuse/resizes.h"

namespace redfs::fuse {

struct LastKnownSpace {
  SpaceUsage usage;
  bool refreshing = false;
  Condition refreshed;
};

struct MountState {
  MountState(FileSystem& file_system, InodeId root)
      : files(file_system),
        names(file_system.names()),
        channel(*this, file_system.pool()),
        inodes(file_system, root),
        coherence(*this) {}

  std::shared_ptr<Open> AddOpen(InodeId inode) {
    const OpenId id{++last_open_id};
    return opens[id] = std::make_shared<Open>(id, inode, inodes);
  }

  FileSystem& files;
  MetaClient& names;
  Channel channel;
  InodeTable inodes;
  Coherence coherence;
  Resizes resizes;
  SmallReaders small_readers;
  LockOwners locks;
  absl::flat_hash_map<OpenId, std::shared_ptr<Open>> opens;  // Until their RELEASE.
  uint64_t last_open_id = 0;
  bool sync = false;  // The mount option.
  LastKnownSpace space;
  ControlHandler* control = nullptr;
  Hf3fsLinks hf3fs_links;
  Activity activity;
  CallTracker calls;
};

}  // namespace redfs::fuse
