// What fsck finds wrong. docs/operations.md explains each kind.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "proto/ids.h"
#include "recovery/sorted_list.h"

namespace redfs::recovery {

enum class ProblemKind : uint8_t {
  // Of the cluster as a whole.
  kDeletionsHeld,
  kNodeDown,
  kDeviceFailed,
  kBadTotals,

  // The file is damaged: its records contradict each other, or its bytes cannot all be read.
  kDamagedRecord,
  kBadEntry,
  kLinkCount,
  kEntryCount,
  kBadParent,
  kUnreachable,
  kBadXattrs,
  kStrayLayout,
  kBadExtent,
  kMissingGroup,
  kLiveBytes,
  kOpenGroups,
  kDeviceIndex,
  kDoomedShard,
  kBadParity,
  kUnreadable,

  // The file has lost some of its protection.
  kMissingShard,
  kShortShard,
  kCorruptShard,
  kUnreachableShard,
  kSharedDomain,
};

// As in "missing_shard".
std::string_view NameOf(ProblemKind kind);

constexpr bool OnlyDegrades(ProblemKind kind) { return kind >= ProblemKind::kMissingShard; }

inline constexpr InodeId kNoInode{0};

struct Problem {
  ProblemKind kind{};
  std::string detail;
  InodeId inode = kNoInode;
  std::string path;  // From the root. Empty if no name leads to the inode.
};

// Collects any number of problems in bounded memory.
class Findings {
 public:
  void Add(InodeId inode, ProblemKind kind, std::string_view detail);

  // Visits them by inode and kind, with no paths. An inode's problems of one kind come as one.
  absl::Status Drain(const std::function<absl::Status(Problem)>& visit);

 private:
  struct Finding {
    InodeId inode{};
    ProblemKind kind{};
    uint64_t detail_offset = 0;
    uint64_t detail_bytes = 0;

    friend auto operator<=>(const Finding&, const Finding&) = default;
  };

  SortedList<Finding> findings_;
  ScratchFile details_;
};

}  // namespace redfs::recovery
