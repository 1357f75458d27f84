// What another process can ask a mount about itself and its files. The calls block.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/fd.h"
#include "base/metrics.h"
#include "base/status.h"
#include "proto/cluster_map.h"
#include "proto/file.h"

namespace redfs {

struct FileLayout {
  InodeId inode{};
  FileState state;
  std::vector<Extent> extents;  // In order. What is absent is a hole.
  std::vector<Group> groups;    // Each that the extents name, once, in order of first use.
  ClusterMap cluster;           // Only the devices' ids, their nodes, and whether they are up.
};

// Commits the mount's writes to the file, and returns its whole layout at one version. Needs read
// permission. The error says so if `path` is not a regular file on a RedFS mount.
absl::StatusOr<FileLayout> InspectFile(const std::string& path);

struct MountReport {
  pid_t pid = 0;                             // The daemon's.
  std::map<std::string, uint64_t> counters;  // Its Counter::Snapshot().
  std::map<std::string, int64_t> gauges;
  std::map<std::string, Histogram::Values> latencies;
};

// `path` is any readable file or directory of the mount.
absl::StatusOr<MountReport> InspectMount(const std::string& path);

struct MountActivity {
  struct Usage {
    uint64_t read_bytes = 0;
    uint64_t written_bytes = 0;
    uint64_t requests = 0;
  };
  struct File {
    InodeId inode{};
    Usage usage;
  };
  struct Process {
    pid_t pid = 0;  // 0 for the kernel, and for a process that the daemon cannot see.
    uid_t user = 0;
    std::string name;
    Usage usage;
  };

  MountReport report;
  // Busiest first. Only the caller's own, unless it is root or the user who mounted.
  std::vector<File> files;
  std::vector<Process> processes;
};

// Has a mount record its activity for as long as this lives.
class MountWatch {
 public:
  static absl::StatusOr<MountWatch> Open(const std::string& path);

  // The files and processes are those since the last call.
  absl::StatusOr<MountActivity> Take() const;

  // Of a file that Take() has just returned, from the watched folder. Nothing if it is elsewhere,
  // if the mount has forgotten its name, or if the caller may not list a folder on the way.
  std::optional<std::string> PathOf(InodeId inode) const;

 private:
  MountWatch(std::string path, Fd folder) : path_(std::move(path)), folder_(std::move(folder)) {}

  std::string path_;
  Fd folder_;
};

}  // namespace redfs
