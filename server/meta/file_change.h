// One transaction's working copy of the blocks and groups of a file that it touches.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "server/meta/file_table.h"

namespace redfs::meta {

// Make changes, then call Finish() once. It keeps the byte counts, the index from devices to groups
// and the queues in step.
class FileChange {
 public:
  struct GroupChange {
    std::optional<Group> stored;
    std::optional<Group> group;  // Empty if there is no such group.
    wire::GroupRecord record;    // Its `group` is set from the above.
  };

  FileChange(Transaction& transaction, InodeId inode, wire::FileRecord file, DeviceSet& freed)
      : transaction_(transaction),
        inode_(inode),
        file_(std::move(file)),
        stored_blocks_(file_.extent_bytes() == 0 ? 0 : DivideUp(file_.size(), kBlockBytes)),
        freed_(freed) {}

  Task<absl::Status> Apply(const FileDelta& delta);
  Task<absl::Status> CloseOpenGroups();
  Task<absl::Status> Trim();

  // Points at the copy whatever still refers to the place that it was copied from, and returns how
  // many bytes that was.
  Task<absl::StatusOr<uint64_t>> Repoint(const std::vector<Extent>& sources, const Copy& copy);

  // Finish() fails if the group is then still empty.
  Task<absl::StatusOr<GroupChange*>> OpenGroup(GroupId id);

  // Says that the layout has changed, though no byte of the file has.
  void NoteMove() { file_.set_moves(file_.moves() + 1); }

  Task<absl::StatusOr<wire::Content>> Finish();

 private:
  Task<absl::Status> AddData(const Extent& extent);
  Task<absl::Status> Punch(uint64_t from, uint64_t to, bool may_defer);
  Task<absl::StatusOr<uint64_t>> OpenSomeStoredBlocks(uint64_t first, uint64_t end);
  void OpenBlock(uint64_t index, const std::vector<Extent>& extents);
  void Erase(ExtentMap& block, uint64_t from, uint64_t to);
  void DeferTrim(uint64_t first, uint64_t end);
  absl::Status QueueGarbage(const std::vector<ShardLocation>& garbage);
  absl::Status WriteBlocks();
  void WriteGroup(GroupId id, GroupChange& change);
  void AddSmallLayout(wire::Content& content);

  Transaction& transaction_;
  const InodeId inode_;
  wire::FileRecord file_;
  uint64_t stored_blocks_;  // Those from this index on are absent, or left to Trim().
  DeviceSet& freed_;
  std::map<uint64_t, ExtentMap> blocks_;
  std::map<GroupId, GroupChange> groups_;
  std::map<GroupId, uint64_t> erased_bytes_;
};

}  // namespace redfs::meta
