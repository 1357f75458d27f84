// A FileSystem, mounted through FUSE.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"
#include "base/task.h"
#include "layout/file_system.h"
#include "layout/front_end.h"

namespace redfs {

struct MountOptions {
  std::string source = "redfs";  // The first column of /proc/mounts.
  std::string subdirectory;      // The directory to show as the root; empty for the real root.
  bool allow_other = false;      // Open to all users, under the usual permissions.
  bool read_only = false;
  bool suid = false;
  bool devices = false;
  bool exec = true;
  bool sync = false;
  // Large files go through the page cache too, as they do before Linux 6.6.
  bool prefer_cache = false;
  bool hf3fs = false;  // The root has the 3fs-virt directory that programs built for 3FS look for.

  // Applies one of mount(8)'s generic options, such as ro, nosuid, noatime or allow_other. Returns
  // false if `option` is not one of them.
  bool SetFlag(std::string_view option);
};

// Says what to do if /dev/fuse is unusable, or if `path` is missing, is no directory or holds a
// mount whose daemon has gone. Mount::Start() checks the same; this is for failing early.
absl::Status CheckMountPoint(const std::string& path);

// Belongs to the FileSystem's loop, which serves the kernel's requests: that thread must never
// touch the mounted path.
//
//   mount = co_await Mount::Start(file_system, path, options);
//   co_await mount->WaitUntilUnmounted();
//   status = co_await mount->Stop();
class Mount {
 public:
  // Mounts as type fuse.redfuse, through fusermount3 if unprivileged, and returns once the kernel's
  // INIT has been answered. Starts threads. `file_system` must outlive the result; after an error
  // it is still the caller's to stop.
  static Task<absl::StatusOr<std::unique_ptr<Mount>>> Start(FileSystem& file_system,
                                                            std::string path, MountOptions options);

  virtual ~Mount() = default;

  // `handler` gets the ioctls that FUSE does not know. It may be null, and must live until it is
  // replaced or Stop() has ended.
  virtual void SetControlHandler(ControlHandler* handler) = 0;

  virtual PageCache& page_cache() = 0;

  // Makes WaitUntilUnmounted() return, for instance on a signal.
  virtual void RequestStop() = 0;

  // Returns once somebody has unmounted the path, or RequestStop() has been called.
  virtual Task<> WaitUntilUnmounted() = 0;

  // Unmounts if need be, even while the mount is in use, and stops the FileSystem too. Returns an
  // error if written data was lost. Must be awaited before destruction.
  virtual Task<absl::Status> Stop() = 0;
};

}  // namespace redfs
