// Which files and processes move bytes through a mount. Nothing is recorded unless `redfs top` is
// watching. Belongs to the FileSystem's loop.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "layout/front_end.h"

namespace redfs::fuse {

class Activity {
 public:
  void Note(const Caller& caller, InodeId inode, Direction direction, uint64_t bytes) {
    if (!watchers_.empty()) Record(caller, inode, direction, bytes);
  }

  // Returns the busiest since the last call through `open`, as Topic::kActivity has them, and goes
  // on watching until Release(). Root and the daemon's user see everybody, and others themselves.
  // EBUSY if the user has too many watchers.
  absl::StatusOr<std::string> Take(OpenId open, uid_t user);
  void Release(OpenId open);

  // Whether the file was among what Take() last returned to one of the user's watchers.
  bool WasShown(InodeId inode, uid_t user) const;

 private:
  struct Usage {
    uint64_t read_bytes = 0;
    uint64_t written_bytes = 0;
    uint64_t requests = 0;
  };

  struct Process {
    pid_t pid = 0;
    uid_t user = 0;
    std::string name;
  };

  struct Watcher {
    OpenId open{};
    absl::flat_hash_map<InodeId, Usage> files;
    absl::flat_hash_map<pid_t, Usage> threads;
    absl::flat_hash_map<pid_t, Process> process_of_thread;
    std::vector<InodeId> shown;
  };

  static Process ProcessOf(const Caller& caller);
  void Record(const Caller& caller, InodeId inode, Direction direction, uint64_t bytes);

  std::multimap<uid_t, Watcher> watchers_;  // Those who see everybody are under 0.
};

}  // namespace redfs::fuse
