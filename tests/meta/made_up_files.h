// The records of a file system that nobody wrote, for benchmarks. Its shards do not exist.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <string>

#include "proto/ids.h"

namespace redfs::testing {

// Directories of a thousand files under the root. Some files are 100 KiB in a 4+2 group, and the
// others are empty.
struct MadeUpFiles {
  static constexpr uint64_t kFilesPerDirectory = 1000;

  uint64_t directories = 0;
  uint64_t layout_period = 1;  // Each file whose number is a multiple of this has a group.
  // With the index from devices to groups, a server sets about repairing them all.
  bool indexed = false;

  uint64_t files() const { return directories * kFilesPerDirectory; }
  static InodeId Directory(uint64_t number) { return InodeId{Raw(kRootInode) + 1 + number}; }
  InodeId File(uint64_t number) const { return Directory(directories + number); }
  static std::string NameOf(uint64_t file) { return fmt::format("{:09}.jpg", file); }

  // In the order of their keys.
  using Sink = std::function<void(const std::string& key, const std::string& value)>;
  void Generate(const Sink& sink) const;
};

}  // namespace redfs::testing
