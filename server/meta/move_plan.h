// Chooses the extents of a file that one move takes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "proto/extent_map.h"
#include "proto/records.pb.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

using GroupFilter = std::function<bool(const wire::GroupRecord&)>;

struct Selection {
  GroupFilter empties;      // Whether all of a group's extents are wanted.
  bool defragment = false;  // Also every extent of a fragmented block.
};

struct MovePlan {
  std::vector<Extent> extents;  // In order; none crosses a block. There may be none.
  std::map<GroupId, wire::Group> groups;
  uint64_t bytes = 0;
  uint64_t next_block = 0;  // The first that it has not looked at.
};

// Takes what is selected from the first of the blocks on, up to about one group's worth.
Task<absl::StatusOr<MovePlan>> PlanMove(KvStore& files, InodeId inode, wire::BlockRange blocks,
                                        const Selection& selection);

struct Victims {
  std::vector<GroupId> groups;  // Sorted.
  wire::BlockRange blocks;      // Covers their extents.
};

// Of the groups that pass the filter, the emptiest whose live bytes together are within the budget.
Task<absl::StatusOr<Victims>> ChooseVictims(KvStore& files, InodeId inode, GroupFilter filter,
                                            uint64_t budget_bytes);

// Visits a file's groups a page at a time, so not as they are at any one moment.
Task<absl::Status> ForEachGroup(KvStore& files, InodeId inode,
                                std::function<void(const wire::GroupRecord&)> visit);

}  // namespace redfs::meta
