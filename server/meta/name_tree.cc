#include "server/meta/name_tree.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/units.h"
#include "proto/meta_wire.h"
#include "proto/names.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

// With each file's inline data or small layout added, a page still fits in a message.
constexpr size_t kMaxListEntries = 256;
constexpr size_t kMaxListRecordBytes = 512 * kKiB;

Task<absl::StatusOr<wire::Inode>> ReadDirectoryInode(Transaction& transaction, InodeId id) {
  CO_ASSIGN_OR_RETURN(wire::Inode inode, co_await ReadInode(transaction, id));
  if (!S_ISDIR(inode.record().mode())) co_return ErrnoError(ENOTDIR);
  co_return inode;
}

}  // namespace

Task<absl::StatusOr<wire::Inode>> ReadInode(Transaction& transaction, InodeId inode) {
  CO_ASSIGN_OR_RETURN(auto record,
                      co_await GetRecord<wire::InodeRecord>(transaction, keys::Inode(inode)));
  if (!record) co_return ErrnoError(ESTALE);
  wire::Inode result;
  result.set_id(Raw(inode));
  *result.mutable_record() = *std::move(record);
  co_return result;
}

Task<absl::StatusOr<std::optional<InodeId>>> ReadEntry(Transaction& transaction, InodeId directory,
                                                       const std::string& name) {
  CO_RETURN_IF_ERROR(CheckName(name));
  CO_ASSIGN_OR_RETURN(const auto entry, co_await GetRecord<wire::EntryRecord>(
                                            transaction, keys::Entry(directory, name)));
  std::optional<InodeId> inode;
  if (entry) inode = InodeId{entry->inode()};
  co_return inode;
}

Task<absl::StatusOr<wire::LookupReply>> LookupName(Transaction& transaction,
                                                   const wire::LookupRequest& request) {
  const InodeId directory{request.directory()};
  CO_ASSIGN_OR_RETURN(const auto found, co_await ReadEntry(transaction, directory, request.name()));
  wire::LookupReply reply;
  if (found) {
    CO_ASSIGN_OR_RETURN(*reply.mutable_found(), co_await ReadInode(transaction, *found));
  } else {
    CO_ASSIGN_OR_RETURN(*reply.mutable_directory(),
                        co_await ReadDirectoryInode(transaction, directory));
  }
  co_return reply;
}

Task<absl::StatusOr<wire::ListReply>> ListDirectory(Transaction& transaction,
                                                    const wire::ListRequest& request) {
  const InodeId directory{request.directory()};
  wire::ListReply reply;
  CO_ASSIGN_OR_RETURN(*reply.mutable_directory(),
                      co_await ReadDirectoryInode(transaction, directory));
  std::vector<KeyValue> pairs;
  // A directory that was just emptied is full of the store's tombstones, which are slow to scan.
  if (reply.directory().record().entries() > 0) {
    const KeyRange range = keys::EntriesAfter(directory, request.cookie());
    CO_ASSIGN_OR_RETURN(pairs, co_await transaction.Scan(range, kMaxListEntries + 1));
  }
  std::vector<InodeId> inodes;
  std::vector<std::string> records;
  for (const KeyValue& pair : pairs) {
    CO_ASSIGN_OR_RETURN(const auto record, ParseRecord<wire::EntryRecord>(pair.value));
    records.push_back(keys::Inode(inodes.emplace_back(InodeId{record.inode()})));
  }
  transaction.Prefetch(records);
  size_t bytes = 0;
  for (size_t i = 0; i < pairs.size(); ++i) {
    if (i == kMaxListEntries || bytes > kMaxListRecordBytes) co_return reply;
    wire::ListEntry& entry = *reply.add_entries();
    entry.set_name(std::string(keys::NameOfEntry(pairs[i].key)));
    CO_ASSIGN_OR_RETURN(*entry.mutable_inode(), co_await ReadInode(transaction, inodes[i]));
    bytes += entry.ByteSizeLong();
  }
  reply.set_last(true);
  co_return reply;
}

Task<absl::StatusOr<std::string>> ReadXattrValue(Transaction& transaction, InodeId inode,
                                                 std::string_view name) {
  const std::string key = keys::Xattr(inode, name);
  CO_ASSIGN_OR_RETURN(std::optional<std::string> value, co_await transaction.Get(key));
  if (!value) co_return ErrnoError(ENODATA);
  co_return *std::move(value);
}

Task<absl::StatusOr<wire::Xattr>> ReadXattr(Transaction& transaction, const wire::Xattr& request) {
  const InodeId inode{request.inode()};
  CO_RETURN_IF_ERROR((co_await ReadInode(transaction, inode)).status());
  wire::Xattr reply;
  CO_ASSIGN_OR_RETURN(*reply.mutable_value(),
                      co_await ReadXattrValue(transaction, inode, request.name()));
  co_return reply;
}

Task<absl::StatusOr<wire::TotalsRecord>> ReadTotals(Transaction& transaction) {
  CO_ASSIGN_OR_RETURN(auto totals,
                      co_await GetRecord<wire::TotalsRecord>(transaction, keys::Totals()));
  if (!totals) co_return absl::DataLossError("the metadata has lost its count of inodes");
  co_return *std::move(totals);
}

void MakeRoot(Transaction& transaction) {
  wire::InodeRecord root;
  root.set_mode(S_IFDIR | 0755);
  root.set_uid(geteuid());
  root.set_gid(getegid());
  root.set_links(2);
  root.set_parent(Raw(kRootInode));
  *root.mutable_atime() = *root.mutable_mtime() = *root.mutable_ctime() = ToWire(Timestamp::Now());
  PutRecord(transaction, keys::Inode(kRootInode), root);

  wire::TotalsRecord totals;
  totals.set_last_inode(Raw(kRootInode));
  totals.set_inodes(1);
  PutRecord(transaction, keys::Totals(), totals);
}

Task<absl::Status> EraseInodes(Transaction& transaction, const std::vector<InodeId>& inodes) {
  std::vector<std::string> records;
  for (const InodeId inode : inodes) records.push_back(keys::Inode(inode));
  transaction.Prefetch(records);
  CO_ASSIGN_OR_RETURN(wire::TotalsRecord totals, co_await ReadTotals(transaction));
  for (const InodeId inode : inodes) {
    const std::string key = keys::Inode(inode);
    CO_ASSIGN_OR_RETURN(const auto record, co_await GetRecord<wire::InodeRecord>(transaction, key));
    if (!record) continue;
    if (record->links() != 0) co_return absl::DataLossError("a linked inode is queued to go");
    for (const std::string& name : record->xattr_names()) {
      transaction.Delete(keys::Xattr(inode, name));
    }
    transaction.Delete(key);
    totals.set_inodes(totals.inodes() - 1);
  }
  PutRecord(transaction, keys::Totals(), totals);
  co_return absl::OkStatus();
}

}  // namespace redfs::meta
