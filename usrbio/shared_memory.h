// Opens and maps what a calling process offers to share. The calls that take a caller may block,
// since it chooses what they touch: keep them off the loop.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "base/fd.h"
#include "base/memory_region.h"
#include "base/status.h"
#include "layout/front_end.h"

namespace redfs::usrbio {

// These return an O_PATH descriptor, which gives no access yet.
absl::StatusOr<Fd> LocateDescriptor(const Caller& caller, int64_t fd);
// `path` must be directly in the caller's own /dev/shm, and no symbolic link.
absl::StatusOr<Fd> LocateShmFile(const Caller& caller, std::string_view path);

// Opens a pipe that the caller owns. Writing to the result never raises SIGPIPE.
absl::StatusOr<Fd> OpenPipe(const Caller& caller, const Fd& located);

// The process that the calling thread belongs to.
absl::StatusOr<pid_t> ProcessOf(const Caller& caller);

class SharedMemory {
 public:
  // Maps the whole of a tmpfs file that the caller owns and may read and write, and holds a read
  // lock on it while it is mapped. Touches no page, unless the transport pins memory. EDQUOT if it
  // is larger than `max_bytes`.
  static absl::StatusOr<std::unique_ptr<SharedMemory>> Map(const Caller& caller, const Fd& located,
                                                           uint64_t max_bytes);

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  uint64_t size() const { return bytes_.size(); }
  uint64_t inode() const { return inode_; }

  // Whether the file can never shrink. If it can, touching its memory could raise SIGBUS.
  bool sealed() const { return sealed_; }
  // REQUIRES: sealed().
  std::span<char> bytes() const;

  // These are safe either way: they return EFAULT for pages that have gone.
  absl::Status CopyOut(uint64_t offset, std::span<char> destination) const;
  absl::Status CopyIn(uint64_t offset, std::span<char> source) const;

 private:
  SharedMemory(std::span<char> bytes, uint64_t inode, bool sealed)
      : bytes_(bytes), inode_(inode), sealed_(sealed) {}

  absl::Status Copy(uint64_t offset, std::span<char> own, bool inwards) const;

  std::span<char> bytes_;
  uint64_t inode_;
  bool sealed_;
  std::unique_ptr<MemoryRegion> region_;  // If it is sealed.
};

}  // namespace redfs::usrbio
