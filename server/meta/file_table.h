// The flat namespace (FNS): each regular file's size, mtime, epoch and layout.
// Each function is the body of a transaction, or a part of one.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "proto/file.h"
#include "proto/meta.pb.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

// A block with more than this is crowded: its writer must rewrite it before it accepts more.
inline constexpr size_t kCrowdedBlockExtents = kMaxDeltaExtents / 2;
inline constexpr size_t kCrowdedBlockGroups = 4 * 1024;

// That leaves room for the two deltas that the writer may have accepted already. A commit that
// would leave more than this is refused, because the layout would no longer fit in a message.
inline constexpr size_t kMaxBlockExtents = 128 * 1024;
inline constexpr size_t kMaxBlockGroups = 16 * 1024;

inline constexpr uint64_t kMaxBlocks = DivideUp(kMaxFileBytes, kBlockBytes);

// A file of one block with at most this many extents has its layout sent along with its attributes.
inline constexpr size_t kMaxSmallLayoutExtents = 16;

// Reading. A file with no record is empty, and at its first epoch. A tombstone is ESTALE.

Task<absl::StatusOr<wire::FileRecord>> ReadFile(Transaction& transaction, InodeId inode);

// The record, with the whole layout if that is small.
Task<absl::StatusOr<wire::Content>> ReadContent(Transaction& transaction, InodeId inode);

// The record, with the layout of the block that holds `offset` and of some that follow.
Task<absl::StatusOr<wire::Content>> ReadLayout(Transaction& transaction, InodeId inode,
                                               uint64_t offset);

// The parts of the above that changes use too.
absl::StatusOr<std::vector<Extent>> ParseBlock(const std::string& value);
Task<absl::StatusOr<std::vector<Extent>>> ReadBlock(Transaction& transaction, InodeId inode,
                                                    uint64_t index);

// Changing. Shards that a change frees join the queue of dead shards in the same transaction, and
// their devices are added to `freed`. The result has the layout if that is small and was at hand.

using DeviceSet = std::set<DeviceId>;

// Applies the delta if the request's epoch is the file's. Repeating the last commit does nothing.
// A large truncate or punch hides its blocks at once, and leaves most of them to TrimSome().
Task<absl::StatusOr<wire::Content>> CommitFile(Transaction& transaction, MountId mount,
                                               const wire::CommitRequest& request,
                                               DeviceSet& freed);

// Shuts out every earlier writer, and closes the groups that they left open.
Task<absl::StatusOr<wire::Content>> RaiseEpoch(Transaction& transaction, InodeId inode,
                                               DeviceSet& freed);

// Removes a bounded part of those hidden blocks. No commit is taken until all of them have gone.
Task<absl::StatusOr<wire::Content>> TrimSome(Transaction& transaction, InodeId inode,
                                             DeviceSet& freed);

// Bytes of a file that upkeep has written a second time.
struct Copy {
  std::vector<Extent> extents;
  std::vector<Group> groups;
  std::vector<ShardLocation> garbage;
};

// Repoints the parts of `sources` that the file still has, and returns their size. What is not used
// of the copy is freed. It needs no delegation: deltas name file offsets, so a writer is
// unaffected. REQUIRES: no source crosses a block.
Task<absl::StatusOr<uint64_t>> MoveExtents(Transaction& transaction, InodeId inode,
                                           const std::vector<Extent>& sources, const Copy& copy,
                                           DeviceSet& freed);

// REQUIRES: no group names them, and none can come to.
void QueueDeadShards(Transaction& transaction, const std::vector<ShardLocation>& shards,
                     DeviceSet& freed);

// Where the deletion of a file has got to.
struct Purge {
  InodeId inode{};
  KeyRange blocks;
  KeyRange groups;
  bool done = false;

  static Purge Of(InodeId inode);
};

// Deletes a bounded part of a file, and leaves a tombstone until the last part has gone.
Task<absl::StatusOr<Purge>> PurgeSome(Transaction& transaction, Purge purge, DeviceSet& freed);

}  // namespace redfs::meta
