// The hierarchical namespace (HNS): entries, owners, modes, links and extended attributes.
// Each function is the body of a transaction, or a part of one. Errors carry an errno.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/ids.h"
#include "proto/meta.pb.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

// Reading. An inode that does not exist is ESTALE. What is returned has no content and no rights.

Task<absl::StatusOr<wire::Inode>> ReadInode(Transaction& transaction, InodeId inode);
Task<absl::StatusOr<wire::LookupReply>> LookupName(Transaction& transaction,
                                                   const wire::LookupRequest& request);
Task<absl::StatusOr<wire::ListReply>> ListDirectory(Transaction& transaction,
                                                    const wire::ListRequest& request);
Task<absl::StatusOr<wire::Xattr>> ReadXattr(Transaction& transaction, const wire::Xattr& request);
Task<absl::StatusOr<wire::TotalsRecord>> ReadTotals(Transaction& transaction);

// The parts of the above that changes use too.
Task<absl::StatusOr<std::optional<InodeId>>> ReadEntry(Transaction& transaction, InodeId directory,
                                                       const std::string& name);
Task<absl::StatusOr<std::string>> ReadXattrValue(Transaction& transaction, InodeId inode,
                                                 std::string_view name);

// Changing.

// Starts an empty tree, which belongs to this process's user.
void MakeRoot(Transaction& transaction);

// Makes the change, and says what it touched. An inode that loses its last link joins the queue of
// unlinked inodes. If the change sets a regular file's mtime, `version` is that file's.
Task<absl::StatusOr<wire::ChangeReply>> ChangeTree(Transaction& transaction,
                                                   const wire::ChangeRequest& request,
                                                   DataVersion version);

// Deletes the records of unlinked inodes that still have them, but leaves them in the queue.
Task<absl::Status> EraseInodes(Transaction& transaction, const std::vector<InodeId>& inodes);

}  // namespace redfs::meta
