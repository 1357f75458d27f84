#include "fuse/cache_policy.h"

#include <fcntl.h>

#include <utility>

#include "base/units.h"

namespace redfs::fuse {
namespace {

constexpr int kOpenedByExec = 040;  // The kernel's __FMODE_EXEC.

constexpr uint64_t kLargeFileBytes = 16 * kMiB;
constexpr uint64_t kSmallReadBytes = 64 * kKiB;
constexpr uint64_t kReadsToJudge = 16;
constexpr uint64_t kMaxRereadFileBytes = 1 * kGiB;
constexpr uint64_t kReadsToShowHabit = 256;
constexpr uint32_t kOpensToBelieve = 64;
constexpr size_t kMaxSmallReaders = 4096;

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

bool SmallReadRun::Extend(uint64_t offset, uint64_t bytes) {
  const bool continues = std::exchange(end_, offset + bytes) == offset && bytes < kSmallReadBytes;
  reads_ = continues ? reads_ + 1 : 0;
  return reads_ == kReadsToShowHabit;
}

void SmallReaders::Note(pid_t thread) {
  if (thread == 0) return;
  if (opens_left_.size() >= kMaxSmallReaders) opens_left_.clear();  // Most have ended.
  opens_left_[thread] = kOpensToBelieve;
}

bool SmallReaders::Expects(pid_t thread) {
  const auto found = opens_left_.find(thread);
  if (found == opens_left_.end()) return false;
  if (--found->second == 0) opens_left_.erase(found);
  return true;
}

bool BypassesPageCache(const OpenFacts& open, const ReadHistory& history, SmallReaders& readers) {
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
  if (open.file_bytes < kLargeFileBytes) return about_to_be_filled;
  return access != O_RDONLY || !readers.Expects(open.thread);
}

}  // namespace redfs::fuse
