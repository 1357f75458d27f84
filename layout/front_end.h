// How the two front ends of one mount reach each other, since neither may include the other.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layout/file_handle.h"

namespace redfs {

// One open of a file or a directory of the mount. Never reused.
enum class OpenId : uint64_t {};

enum class Direction : uint8_t { kRead, kWrite };

// An ioctl that FUSE does not serve itself.
struct ControlRequest {
  uint32_t command = 0;
  pid_t pid = 0;  // The calling thread, in the daemon's pid namespace; 0 if it is not in view.
  uid_t uid = 0;
  gid_t gid = 0;
  OpenId open{};
  std::shared_ptr<FileHandle> file;  // Null for a directory.
  std::string input;
  // Must succeed before each write to `file`: it drops setuid bits, and refuses if a lock was lost.
  std::function<Task<absl::Status>()> before_write;
  // Must succeed for a read or a sync of `file`: it fails once a lock was lost.
  std::function<absl::Status()> check_locks;
  // Tells `redfs top` of a transfer on `file`, in the caller's name.
  std::function<void(Direction, uint64_t bytes)> note_transfer;
  bool sync = false;  // Every write must be committed: O_SYNC, O_DSYNC or a sync mount.
};

// The thread behind a request; see ControlRequest.
struct Caller {
  pid_t pid = 0;
  uid_t uid = 0;
};

// A ring buffer as the 3fs-virt/iovs directory shows it, to its user alone.
struct BufferLink {
  using Id = std::array<uint8_t, 16>;

  Id id{};
  uint64_t block_size = 0;
  std::string target;
};

// What USRBIO offers FUSE.
class ControlHandler {
 public:
  // Returns the bytes to copy out to the caller; ENOTTY for a command that it does not know.
  virtual Task<absl::StatusOr<std::string>> Control(ControlRequest request) = 0;

  // The last descriptor of an open that was passed to Control() has been closed.
  virtual void OnReleased(OpenId open) = 0;

  // Registers a file in the caller's /dev/shm, until it is unlinked or the caller's process ends.
  virtual Task<absl::Status> LinkBuffer(Caller caller, BufferLink link) = 0;
  virtual absl::Status UnlinkBuffer(uid_t user, const BufferLink::Id& id) = 0;
  virtual std::optional<BufferLink> FindBufferLink(uid_t user, const BufferLink::Id& id) = 0;
  virtual std::vector<BufferLink> ListBufferLinks(uid_t user) = 0;

 protected:
  ~ControlHandler() = default;
};

// The bytes that a write around the page cache has changed, or is about to.
struct WrittenRange {
  void Add(uint64_t offset, uint64_t length) {
    begin = std::min(begin, offset);
    end = std::max(end, offset + length);
  }

  InodeId inode{};
  uint64_t begin = UINT64_MAX;
  uint64_t end = 0;
};

// What FUSE offers USRBIO, to keep the kernel's page cache in step with IO that goes around it.
// The calls finish without suspending when the kernel can hold nothing of the file.
class PageCache {
 public:
  // Before a read or a write: has the kernel write back what a shared mapping may have dirtied.
  virtual Task<> WriteBack(InodeId inode, uint64_t offset, uint64_t length) = 0;

  // Keeps mapped pages from being written back over `range`, which may grow, until FinishWrite().
  virtual void BeginWrite(const WrittenRange& range) = 0;

  // Must follow, even if the write failed: has the kernel drop its pages in the range and its
  // times, and take the new size.
  virtual Task<> FinishWrite(const WrittenRange& range) = 0;

 protected:
  ~PageCache() = default;
};

}  // namespace redfs
