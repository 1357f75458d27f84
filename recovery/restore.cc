#include "recovery/restore.h"

#include <algorithm>
#include <map>

#include "proto/meta_wire.h"
#include "recovery/moved_shards.h"
#include "server/meta/guard.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"
#include "server/meta/name_tree.h"
#include "server/meta/open_stores.h"

namespace redfs::recovery {
namespace {

namespace keys = meta::keys;
using meta::KeyValue;
using meta::Transaction;

// These belong to the new stores.
bool IsOwn(const std::string& key) { return key == keys::Identity() || key == keys::Hold(); }

// Leases and runs end with the history that the backup came from.
bool IsRestored(const std::string& key) {
  static const std::array<meta::KeyRange, 3> kEnded = {keys::AllMounts(), keys::AllResults(),
                                                       keys::AllRuns()};
  return !IsOwn(key) &&
         std::ranges::none_of(kEnded, [&](const auto& range) { return Contains(range, key); });
}

void PutHold(Transaction& transaction, wire::HoldRecord::Reason reason) {
  wire::HoldRecord hold;
  hold.set_reason(reason);
  *hold.mutable_since() = ToWire(Timestamp::Now());
  PutRecord(transaction, keys::Hold(), hold);
}

Task<absl::Status> Begin(Transaction& transaction, const MetaOptions& options) {
  const std::string key = keys::Hold();
  CO_ASSIGN_OR_RETURN(const auto hold, co_await GetRecord<wire::HoldRecord>(transaction, key));
  if (hold && hold->reason() == wire::HoldRecord::RESTORING) co_return absl::OkStatus();
  CO_ASSIGN_OR_RETURN(const wire::TotalsRecord totals, co_await ReadTotals(transaction));
  if (totals.inodes() > 1) {
    co_return absl::FailedPreconditionError(fmt::format(
        "the metadata that is there holds {} files and directories, so it was left alone\n{}",
        totals.inodes() - 1,
        options.database.empty()
            ? fmt::format("To replace it, first move {} aside.", options.state_directory)
            : "Restore into new, empty databases."));
  }
  PutHold(transaction, wire::HoldRecord::RESTORING);
  co_return absl::OkStatus();
}

// Returns the number of inodes.
Task<absl::StatusOr<uint64_t>> End(Transaction& transaction, uint64_t last_inode) {
  CO_ASSIGN_OR_RETURN(const wire::TotalsRecord totals, co_await ReadTotals(transaction));
  CO_RETURN_IF_ERROR(co_await SkipInodes(transaction, std::max(last_inode, totals.last_inode())));
  PutHold(transaction, wire::HoldRecord::RESTORED);
  co_return totals.inodes();
}

Task<absl::Status> Clear(meta::KvStore& store) {
  meta::KeyPager pager(store, keys::Everything());
  while (!pager.done()) {
    CO_ASSIGN_OR_RETURN(std::vector<KeyValue> page, co_await pager.Next());
    std::vector<std::string> deletes;
    for (KeyValue& pair : page) {
      if (!IsOwn(pair.key)) deletes.push_back(std::move(pair.key));
    }
    CO_RETURN_IF_ERROR(co_await DeleteOnce(store, std::move(deletes)));
  }
  co_return absl::OkStatus();
}

Task<absl::Status> Load(meta::Stores& stores, meta::BackupSource& source) {
  meta::BackupReader reader(source);
  CO_RETURN_IF_ERROR((co_await reader.ReadHeader()).status());
  while (true) {
    CO_ASSIGN_OR_RETURN(std::vector<KeyValue> pairs, co_await reader.ReadPairs());
    if (pairs.empty()) co_return absl::OkStatus();
    std::map<meta::KvStore*, std::vector<KeyValue>> puts;
    for (KeyValue& pair : pairs) {
      if (IsRestored(pair.key)) puts[&stores.HolderOf(pair.key)].push_back(std::move(pair));
    }
    std::vector<Task<absl::Status>> writes;
    for (auto& [store, page] : puts) writes.push_back(WriteOnce(*store, std::move(page), {}));
    CO_RETURN_IF_ERROR(co_await AllOf(std::move(writes)));
  }
}

Task<absl::StatusOr<Restored>> Fill(meta::Stores& stores, const MetaOptions& options,
                                    meta::BackupSource& source, NodeDirectory& nodes,
                                    uint64_t last_inode) {
  CO_RETURN_IF_ERROR((co_await IdentifyOrFormat(stores, options.cluster)).status());
  CO_RETURN_IF_ERROR(co_await Transact(stores.names(), Begin, options));
  for (meta::KvStore* store : stores.all()) CO_RETURN_IF_ERROR(co_await Clear(*store));
  CO_RETURN_IF_ERROR(co_await Load(stores, source));
  Restored restored;
  CO_ASSIGN_OR_RETURN(restored.moved_shards, co_await FindMovedShards(stores, nodes));
  CO_ASSIGN_OR_RETURN(restored.inodes, co_await Transact(stores.names(), End, last_inode));
  co_return restored;
}

}  // namespace

Task<absl::StatusOr<wire::BackupHeader>> VerifyBackup(meta::BackupSource& source,
                                                      ClusterId cluster) {
  meta::BackupReader reader(source);
  CO_ASSIGN_OR_RETURN(const wire::BackupHeader header, co_await reader.ReadHeader());
  CO_RETURN_IF_ERROR(meta::CheckIdentity(header.identity().SerializeAsString(), cluster).status());
  while (true) {
    CO_ASSIGN_OR_RETURN(const std::vector<KeyValue> pairs, co_await reader.ReadPairs());
    if (pairs.empty()) co_return header;
  }
}

Task<absl::StatusOr<Restored>> Restore(const MetaOptions& options, meta::BackupSource& source,
                                       NodeDirectory& nodes, uint64_t last_inode) {
  CO_ASSIGN_OR_RETURN(const auto term, co_await meta::OpenStoresAlone(options));
  absl::StatusOr<Restored> restored =
      co_await Fill(term->stores(), options, source, nodes, last_inode);
  co_await term->Stop();
  co_return restored;
}

}  // namespace redfs::recovery
