// One open of a regular file.
#pragma once

#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "base/status.h"
#include "base/task.h"
#include "proto/ids.h"

namespace redfs {

// The most that one read or write may move.
inline constexpr size_t kMaxIoBytes = 4 * kMiB;

struct OpenMode {
  bool read = false;
  bool write = false;
  bool append = false;  // Every write goes to the end of the file, whatever offset it names.
  bool sync = false;    // Every write is committed before it returns.
};

// Used, and dropped, on the FileSystem's loop. Calls may run side by side, and their caller keeps
// the handle alive. Dropping it commits what is left, in the background.
//
// Once a write to the file has been lost, every Write(), Sync() and Flush() of the handles that
// were open then fails. A call that the mode forbids is EBADF.
class FileHandle {
 public:
  virtual ~FileHandle() = default;

  virtual InodeId inode() const = 0;
  virtual const OpenMode& mode() const = 0;

  // Reads through readahead, and returns views of its memory. Short only at the end of the file.
  virtual Task<absl::StatusOr<BufferList>> Read(uint64_t offset, size_t size) = 0;

  // Reads from the network straight into `destination`, with no readahead, and returns the count.
  // Nobody else is harmed if `destination` changes meanwhile.
  virtual Task<absl::StatusOr<size_t>> ReadInto(uint64_t offset, std::span<char> destination) = 0;

  // Returns the offset written at, once reads on this mount see the bytes. They are committed
  // within two seconds. `data` is held, and must not change, for as long as it is shared.
  virtual Task<absl::StatusOr<uint64_t>> Write(uint64_t offset, Buffer data) = 0;

  // Both make every earlier write to the file durable, and visible to other mounts. Sync() is for
  // fsync, and expects more appends; Flush() is for close.
  virtual Task<absl::Status> Sync() = 0;
  virtual Task<absl::Status> Flush() = 0;

  // fallocate(2), with its flags. Space is not reserved, since every write takes new space.
  virtual Task<absl::Status> Allocate(int flags, uint64_t offset, uint64_t length) = 0;

  // lseek(2) with SEEK_DATA or SEEK_HOLE.
  virtual Task<absl::StatusOr<uint64_t>> Seek(uint64_t offset, int whence) = 0;
};

}  // namespace redfs
