// The connection to the kernel: libfuse's session, served by the current loop.
#pragma once

#include <fuse_lowlevel.h>

#include <cstdint>
#include <optional>
#include <string>

#include "base/fd_watch.h"
#include "fuse/inbox.h"
#include "fuse/mount.h"

namespace redfs::fuse {

struct MountState;

class Channel {
 public:
  Channel(MountState& mount, BufferPool& pool) : mount_(mount), inbox_(pool) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  static MountState& MountOf(fuse_req_t request);

  // Mounts, and returns once INIT has been answered. Must be closed even after an error.
  Task<absl::Status> Open(std::string path, MountOptions options, fuse_lowlevel_ops operations);

  // REQUIRES: no notification is under way, since one may wait for a request to be served.
  Task<> StopReading();

  // Unmounts, unless somebody else has.
  // REQUIRES: reading has stopped, and every request that was read has been answered.
  Task<> Close();

  // Returns once the requests that the kernel has queued by now have been dispatched.
  Task<> CatchUp();

  // Makes the next reply, which is to an OPEN or a CREATE, allow direct writes side by side.
  void AllowParallelWrites() { parallel_writes_next_ = true; }

  // Whether files that bypass the page cache can be mapped with MAP_SHARED, and the kernel keeps
  // their mappings in step with their reads and writes. From Linux 6.6 on.
  bool maps_direct_files() const { return maps_direct_files_; }

  bool connected() const { return connected_; }
  // Notified when connected() turns false.
  Condition& changed() { return changed_; }

  Inbox& inbox() { return inbox_; }
  fuse_session* session() const { return session_; }

 private:
  static void Negotiate(void* self, fuse_conn_info* connection);
  static ssize_t Send(int device, iovec* parts, int count, void* self);
  void CompleteInitReply(void* reply);
  Task<> Serve();

  MountState& mount_;
  Inbox inbox_;
  fuse_session* session_ = nullptr;
  std::optional<FdWatch> watch_;
  TaskScope reader_;

  bool connected_ = false;
  bool initialized_ = false;
  Condition changed_;

  bool prefer_cache_ = false;
  bool maps_direct_files_ = false;
  bool parallel_writes_next_ = false;

  uint64_t requests_read_ = 0;
  uint64_t times_emptied_ = 0;
  size_t work_this_turn_ = 0;
  Condition paused_;  // Notified whenever the reader gives way.
};

}  // namespace redfs::fuse
