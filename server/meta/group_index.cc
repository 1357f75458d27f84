#include "server/meta/group_index.h"

#include <algorithm>

#include "base/log.h"
#include "base/sync.h"
#include "proto/meta_wire.h"

namespace redfs::meta {
namespace {

constexpr size_t kEntriesPerPage = 128;

// Each store of the flat namespace has a part of the range.
Task<absl::StatusOr<std::vector<KeyValue>>> ScanAll(const Stores& stores, KeyRange range,
                                                    size_t limit) {
  std::vector<KeyValue> merged;
  for (KvStore* const files : stores.files()) {
    CO_ASSIGN_OR_RETURN(const auto page, co_await ScanOnce(*files, range, limit));
    merged.insert(merged.end(), page.begin(), page.end());
  }
  std::ranges::sort(merged, {}, &KeyValue::key);
  merged.resize(std::min(limit, merged.size()));
  co_return merged;
}

// One bad record must not keep every other group from being repaired.
Task<absl::Status> FillEntry(const Stores& stores, IndexEntry& entry) {
  KvStore& files = stores.FilesOf(entry.at.inode);
  auto group = co_await Transact(files, FindGroup, entry.at.inode, entry.at.group);
  if (group.ok()) {
    entry.group = *std::move(group);
  } else if (absl::IsDataLoss(group.status()) || absl::IsInvalidArgument(group.status())) {
    thread_local LogLimiter limiter;
    if (limiter.Allow()) LogError("upkeep skips inode {}: {}", Raw(entry.at.inode), group.status());
  } else {
    co_return group.status();
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<std::vector<DeviceId>>> ListDevices(const Stores& stores, KeyRange range,
                                                        KeyRange (*keys_of)(DeviceId)) {
  std::vector<DeviceId> devices;
  while (true) {
    CO_ASSIGN_OR_RETURN(const auto first, co_await ScanAll(stores, range, 1));
    if (first.empty()) co_return devices;
    devices.push_back(keys::OfGroupOnDevice(first.front().key).device);
    range.from = keys_of(devices.back()).to;
    if (devices.size() % kEntriesPerPage == 0) co_await Yield();
  }
}

}  // namespace

Task<absl::StatusOr<std::optional<Group>>> FindGroup(Transaction& transaction, InodeId inode,
                                                     GroupId id) {
  const std::string key = keys::Group(inode, id);
  CO_ASSIGN_OR_RETURN(const auto record, co_await GetRecord<wire::GroupRecord>(transaction, key));
  if (!record) co_return std::nullopt;
  CO_ASSIGN_OR_RETURN(std::optional<Group> group, FromWire(record->group()));
  co_return group;
}

Task<absl::StatusOr<std::vector<IndexEntry>>> TakeIndexPage(const Stores& stores, KeyRange& range) {
  co_await Yield();
  CO_ASSIGN_OR_RETURN(const auto page, co_await ScanAll(stores, range, kEntriesPerPage));
  std::vector<IndexEntry> entries;
  for (const KeyValue& pair : page) entries.push_back({pair.key, keys::OfGroupOnDevice(pair.key)});
  std::vector<Task<absl::Status>> reads;
  for (IndexEntry& entry : entries) reads.push_back(FillEntry(stores, entry));
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(reads)));
  if (!page.empty()) range.SkipPast(page.back().key);
  co_return entries;
}

Task<absl::StatusOr<std::vector<DeviceId>>> ListUsedDevices(const Stores& stores) {
  return ListDevices(stores, keys::AllGroupsOnDevices(), keys::GroupsOnDevice);
}

Task<absl::StatusOr<std::vector<DeviceId>>> ListDamagedDevices(const Stores& stores) {
  return ListDevices(stores, keys::AllDamagedShards(), keys::DamagedShardsOn);
}

Task<absl::StatusOr<bool>> IsDamaged(Transaction& transaction, InodeId inode, GroupId id,
                                     ShardLocation shard) {
  const std::string key = keys::DamagedShard(inode, id, shard);
  CO_ASSIGN_OR_RETURN(const std::optional<std::string> mark, co_await transaction.Get(key));
  co_return mark.has_value();
}

Task<absl::StatusOr<bool>> MarkDamaged(Transaction& transaction, InodeId inode, GroupId id,
                                       ShardLocation shard) {
  CO_ASSIGN_OR_RETURN(const std::optional<Group> group, co_await FindGroup(transaction, inode, id));
  if (!group || group->BytesIn(shard) == 0) co_return false;
  transaction.Put(keys::DamagedShard(inode, id, shard), "");
  co_return true;
}

}  // namespace redfs::meta
