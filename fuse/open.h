// One open of a file or a directory. Its id is FUSE's file handle.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/sync.h"
#include "fuse/cache_policy.h"
#include "fuse/inode_table.h"
#include "layout/front_end.h"

namespace redfs::fuse {

// The page of a directory that is being handed to the kernel, a few entries at a time.
struct Listing {
  DirectoryPage page;
  uint64_t follows = 0;  // The cookie that the page was asked for with.
  Instant fetched_at;
  uint64_t changes = 0;  // InodeTable::changes() just before.
};

// The page after that one, which is fetched meanwhile.
struct NextListing {
  uint64_t follows = 0;
  std::optional<absl::StatusOr<Listing>> outcome;
  Condition arrived;
};

// Single pages written back one after another, in ascending order.
struct PageRun {
  uint64_t pages = 0;
  uint64_t last_offset = 0;
  Instant last_answered;
};

struct Open {
  // REQUIRES: the kernel holds the inode.
  Open(OpenId open_id, InodeId inode_id, InodeTable& inode_table)
      : id(open_id), inode(inode_id), table(inode_table), known(*inode_table.Find(inode_id)) {
    ++known.opens;
  }
  Open(const Open&) = delete;
  Open& operator=(const Open&) = delete;
  ~Open() {
    --known.opens;
    if (reader) --known.readers;
    if (reader && !direct) --known.cached_readers;
    if (mappable_writer) --known.mappable_writers;
    table.Forget(inode, 0);
  }

  const OpenId id;
  const InodeId inode;
  InodeTable& table;
  KernelInode& known;

  std::shared_ptr<FileHandle> file;  // Null for a directory.
  // For writes that append though the open does not, or the reverse: O_APPEND can be changed, and
  // never applies to mapped pages.
  std::shared_ptr<FileHandle> file_with_append_flipped;
  bool direct = false;  // Bypasses the page cache.
  bool reader = false;
  bool mappable_writer = false;
  uint64_t drop = 0;  // See Coherence::PlanDropAtOpen().
  bool sync = false;  // Opened with O_SYNC or O_DSYNC.
  bool took_lock = false;
  bool lost_lock = false;
  PageRun written_back;
  SmallReadRun small_reads;

  std::optional<Listing> listing;
  std::shared_ptr<NextListing> next_listing;

  bool controlled = false;  // The ControlHandler has seen it.
  std::string inspection;   // The answer that is being copied out.
};

using OpenRef = std::shared_ptr<Open>;

}  // namespace redfs::fuse
