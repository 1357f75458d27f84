// The inodes that the kernel holds, and what it has been told about each.
#pragma once

#include <fuse_lowlevel.h>

#include <cstdint>
#include <optional>
#include <unordered_map>

#include "fuse/cache_policy.h"
#include "layout/file_system.h"

namespace redfs::fuse {

struct KernelInode {
  // Whether a shared mapping may hold changes that the kernel has not written back.
  bool MayBeDirty() const { return has_pages && mappable_writers > 0; }

  // Whether the daemon must drop pages, which open descriptors may read, before it tells `current`.
  // A new size is left to the kernel, which drops them itself, and would ignore the size in a reply
  // that a notification overtook. A new mtime is not: other readers slip past that drop.
  bool MissesChange(const Attributes& current) const;

  // Whether readers may depend on the kernel learning that another mount has grown the file.
  bool MissesGrowth(const Attributes& current) const {
    return cached_readers > 0 && current.data_version != size_version &&
           current.size >= told.size && current.size > raised_size;
  }

  uint64_t lookups = 0;  // The kernel's references.
  uint32_t opens = 0;
  uint32_t readers = 0;
  uint32_t cached_readers = 0;    // Those of them that do not bypass the page cache.
  uint32_t mappable_writers = 0;  // Opens that allow a shared writable mapping.

  Attributes told;
  Instant told_at;
  Instant attributes_cached_until;

  bool has_pages = false;
  DataVersion pages_version{};  // No page is older, once the pending drop is done.
  uint64_t pending_drop = 0;    // Names a drop that opens were asked for and may not have made yet.

  uint64_t raised_size = 0;    // The kernel's size is known to be at least this.
  DataVersion size_version{};  // The kernel has the size of this version.
  uint32_t raises = 0;         // Under way, as are the truncations.
  uint32_t truncations = 0;

  struct Resize {                 // See Resizes.
    std::optional<pid_t> caller;  // Of the last call, until its answer is known to be taken.
    uint64_t begun = 0;
    uint64_t ended = 0;
    Instant ended_at;
  } resize;

  bool had_record_lock = false;
  ReadHistory history;
};

// How the kernel treats the attributes in a reply.
enum class Telling : uint8_t { kComparesThem, kOnlyStoresThem };

class InodeTable {
 public:
  InodeTable(FileSystem& files, InodeId root);

  // Node ids are inode numbers, except that the mount's root is 1.
  InodeId InodeOf(fuse_ino_t node) const { return node == FUSE_ROOT_ID ? root_ : InodeId{node}; }
  fuse_ino_t NodeOf(InodeId inode) const { return inode == root_ ? FUSE_ROOT_ID : Raw(inode); }

  // Null if the kernel does not hold the inode. The entry stays put while it has references.
  KernelInode* Find(InodeId inode);

  // The reply that describes `view`, which was fetched without a suspension since. It takes one
  // reference, which Forget() must give back unless the kernel takes the reply as an entry.
  fuse_entry_param Tell(const InodeView& view, Telling telling = Telling::kComparesThem);

  void Forget(InodeId inode, uint64_t lookups);

  // Counts whatever may have changed a name or an attribute, from any mount.
  void NoteChange() { ++changes_; }
  uint64_t changes() const { return changes_; }

 private:
  FileSystem& files_;
  const InodeId root_;
  std::unordered_map<InodeId, KernelInode> inodes_;
  uint64_t changes_ = 0;
};

}  // namespace redfs::fuse
