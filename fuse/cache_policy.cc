#include "fuse/cache_policy.h"

#include <fcntl.h>

#include "base/units.h"

namespace redfs::fuse {
namespace {

constexpr int kOpenedByExec = 040;  // The kernel's __FMODE_EXEC.

constexpr uint64_t kLargeFileBytes = 16 * kMiB;
constexpr uint64_t kSmallReadBytes = 64 * kKiB;
constexpr uint64_t kReadsToJudge = 16;
constexpr uint64_t kMaxRereadFileBytes = 1 * kGiB;

}  // namespace

void ReadHistory::NoteDirectRead(uint64_t bytes) {
  ++direct_reads_;
  direct_bytes_ += bytes;
}

void ReadHistory::NoteCacheFill(uint64_t bytes, bool for_mapping) {
  filled_bytes_ += bytes;
  mapped_ |= for_mapping;
}

bool ReadHistory::FavoursCache(uint64_t file_bytes) const {
  if (mapped_) return true;
  if (direct_reads_ >= kReadsToJudge && direct_bytes_ / direct_reads_ < kSmallReadBytes)
    return true;
  // Caching costs one slow pass, so it waits for a third. It ends if the pages do not stay.
  const bool reread = direct_bytes_ / 2 >= file_bytes;
  const bool pages_stay = filled_bytes_ / 2 < file_bytes;
  return reread && pages_stay && file_bytes <= kMaxRereadFileBytes;
}

bool BypassesPageCache(const OpenFacts& open, const ReadHistory& history) {
  const int access = open.flags & O_ACCMODE;
  // The offset is picked after the kernel would have filed the bytes under its own guess.
  if (access != O_RDONLY && (open.flags & O_APPEND) != 0) return true;
  // The kernel honours O_DIRECT by itself. Only then does it refresh the size before an
  // asynchronous read, and, before Linux 6.6, write mapped pages back first.
  if ((open.flags & O_DIRECT) != 0) return access == O_WRONLY && open.kernel_maps_direct_files;
  // It cannot be mapped, and pages would only slow its writes down.
  if (access == O_WRONLY) return true;
  // Any other open may be mapped.
  if (!open.kernel_maps_direct_files) return false;

  if ((open.flags & kOpenedByExec) != 0) return false;
  // Each cached read would first ask for the attributes, and often lose the pages.
  if (open.changing_elsewhere) return true;
  if (history.FavoursCache(open.file_bytes)) return false;
  const bool about_to_be_filled = access == O_RDWR && open.file_bytes == 0;
  return about_to_be_filled || open.file_bytes >= kLargeFileBytes;
}

}  // namespace redfs::fuse
