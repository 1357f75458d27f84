// What the metadata service keeps about a regular file's contents, and how a writer changes it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/units.h"
#include "proto/extent_map.h"
#include "proto/group.h"
#include "proto/ids.h"

namespace redfs {

// Layouts are stored and fetched in blocks of this many file bytes.
inline constexpr uint64_t kBlockBytes = 4 * kMiB;
inline constexpr uint64_t kMaxInlineBytes = 4 * kKiB;
inline constexpr uint64_t kMaxFileBytes = INT64_MAX;

// A writer commits before a delta has more extents than this, or more bytes of data.
inline constexpr size_t kMaxDeltaExtents = 32 * 1024;
inline constexpr uint64_t kMaxDeltaDataBytes = 16 * kGiB;

// A file that has never been committed is empty, at version 0.
struct FileState {
  DataVersion version{};
  uint64_t size = 0;
  uint64_t extent_bytes = 0;  // The sum of the lengths of its extents.
  std::string inline_data;    // The file's first bytes. Empty unless extent_bytes is zero.
  uint64_t moves = 0;         // Rises when bytes change their place and not their value.
  std::vector<uint64_t> crowded_blocks;  // In so many pieces that they must be rewritten first.

  // Rises with any change to the layout.
  std::pair<DataVersion, uint64_t> stamp() const { return {version, moves}; }
};

// The complete layout of file bytes [offset, end) at one version.
struct LayoutRange {
  FileState state;
  uint64_t offset = 0;
  uint64_t end = 0;             // kMaxFileBytes if no extent lies beyond this range.
  std::vector<Extent> extents;  // In order, with no holes: what is absent reads as zeros.
  std::vector<Group> groups;    // Each that the extents name.
};

// All that a writer did since its last commit. It is applied atomically, and raises the version.
struct FileDelta {
  uint64_t size = 0;
  std::string inline_data;         // Replaces the old.
  std::optional<Timestamp> mtime;  // Sets ctime too. Absent if bytes were only moved.

  // In order and disjoint; each replaces what it overlaps. They may cross blocks. A truncate is a
  // hole that ends at kMaxFileBytes.
  std::vector<Extent> extents;

  // Groups that are new or have changed. A redo that a group no longer names is deleted, and so is
  // a closed group that no extent names.
  std::vector<Group> groups;

  // Shards that the writer made and that no group names any more, to be deleted.
  std::vector<ShardLocation> garbage;
};

}  // namespace redfs
