#include "fuse/inode_table.h"

#include <algorithm>

namespace redfs::fuse {
namespace {

// Programs size their buffers by st_blksize, and a whole stripe is written without a copy.
constexpr uint64_t kPreferredIoBytes = Geometry{}.k * uint64_t{Geometry{}.unit};

timespec ToTimespec(Timestamp time) { return {time.seconds, time.nanoseconds}; }

struct stat ToStat(const Attributes& attributes) {
  struct stat result{};
  result.st_ino = Raw(attributes.inode);
  result.st_mode = attributes.mode;
  result.st_nlink = attributes.links;
  result.st_uid = attributes.uid;
  result.st_gid = attributes.gid;
  result.st_rdev = attributes.rdev;
  result.st_size = attributes.size;
  result.st_blksize = S_ISREG(attributes.mode) ? kPreferredIoBytes : kPageBytes;
  result.st_blocks = RoundUp(attributes.data_bytes, kPageBytes) / S_BLKSIZE;
  result.st_atim = ToTimespec(attributes.atime);
  result.st_mtim = ToTimespec(attributes.mtime);
  result.st_ctim = ToTimespec(attributes.ctime);
  return result;
}

double ToSeconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

bool HasPagesInUseOlderThan(const KernelInode& known, const Attributes& current) {
  return known.has_pages && known.opens > 0 && current.data_version != known.told.data_version;
}

}  // namespace

bool KernelInode::MissesChange(const Attributes& current) const {
  return HasPagesInUseOlderThan(*this, current) && current.size == told.size;
}

InodeTable::InodeTable(FileSystem& files, InodeId root) : files_(files), root_(root) {
  inodes_[root].lookups = 1;
}

KernelInode* InodeTable::Find(InodeId inode) {
  const auto found = inodes_.find(inode);
  return found == inodes_.end() ? nullptr : &found->second;
}

fuse_entry_param InodeTable::Tell(const InodeView& view, Telling telling) {
  Attributes current = files_.WithLocalWrites(view.attributes);
  KernelInode& known = inodes_[current.inode];
  ++known.lookups;

  Duration valid_for = view.attributes_valid_for;
  if (telling == Telling::kComparesThem ? known.MissesChange(current)
                                        : HasPagesInUseOlderThan(known, current)) {
    // The next read then asks for the attributes, which is when the pages are dropped.
    valid_for = {};
    current.data_version = known.told.data_version;
  }
  known.raised_size = std::min(known.raised_size, current.size);
  if (known.cached_readers == 0) known.size_version = current.data_version;
  known.told = current;
  known.told_at = Clock::now();
  if (valid_for > Duration{}) {
    known.attributes_cached_until =
        std::max(known.attributes_cached_until, known.told_at + valid_for + kWakeUpAllowance);
  }
  return {.ino = NodeOf(current.inode),
          .attr = ToStat(current),
          .attr_timeout = ToSeconds(valid_for),
          .entry_timeout = ToSeconds(view.name_valid_for)};
}

void InodeTable::Forget(InodeId inode, uint64_t lookups) {
  KernelInode* known = Find(inode);
  if (known == nullptr) return;
  known->lookups -= std::min(lookups, known->lookups);
  if (known->lookups == 0 && known->opens == 0 && inode != root_) inodes_.erase(inode);
}

}  // namespace redfs::fuse
