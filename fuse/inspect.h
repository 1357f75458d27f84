// What another process can ask a mount about itself and its files. The calls block.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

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
};

// `path` is any readable file or directory of the mount.
absl::StatusOr<MountReport> InspectMount(const std::string& path);

}  // namespace redfs
