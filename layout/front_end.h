// How the two front ends of one mount reach each other, since neither may include the other.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>

#include "layout/file_handle.h"

namespace redfs {

// One open of a file or a directory of the mount. Never reused.
enum class OpenId : uint64_t {};

// An ioctl that FUSE does not serve itself.
struct ControlRequest {
  uint32_t command = 0;
  pid_t pid = 0;  // The calling thread, in the daemon's pid namespace; 0 if it is not in view.
  uid_t uid = 0;
  gid_t gid = 0;
  OpenId open{};
  std::shared_ptr<FileHandle> file;  // Null for a directory.
  std::string input;
};

// What USRBIO offers FUSE.
class ControlHandler {
 public:
  // Returns the bytes to copy out to the caller; ENOTTY for a command that it does not know.
  virtual Task<absl::StatusOr<std::string>> Control(ControlRequest request) = 0;

  // The last descriptor of an open that was passed to Control() has been closed.
  virtual void OnReleased(OpenId open) = 0;

 protected:
  ~ControlHandler() = default;
};

// What FUSE offers USRBIO, to keep the kernel's page cache in step with IO that goes around it.
// Both finish without suspending when the kernel can hold nothing of the file.
class PageCache {
 public:
  // Before a read or a write: has the kernel write back what a shared mapping may have dirtied.
  virtual Task<> WriteBack(InodeId inode, uint64_t offset, uint64_t length) = 0;

  // After a write: has the kernel drop its pages in the range, and its size and times.
  virtual Task<> Invalidate(InodeId inode, uint64_t offset, uint64_t length) = 0;

 protected:
  ~PageCache() = default;
};

}  // namespace redfs
