#include "server/store/shard_store.h"

#include <algorithm>

#include "base/metrics.h"

namespace redfs::store {
namespace {

Counter read_bytes("store_read_bytes_total");

absl::Status NoShardError(ShardId id) {
  return absl::NotFoundError(fmt::format("no shard {} on this device", ToString(id)));
}

}  // namespace

ShardStore::ShardStore(std::unique_ptr<Device> device, std::unique_ptr<Index> index,
                       const ShardStoreOptions& options)
    : health_(options.hang_limit),
      device_(health_.Watch(std::move(device))),
      index_(std::move(index)),
      committer_(*device_, *index_, health_),
      space_(*device_, options.trim_period),
      cache_(*index_, options.cache_bytes),
      deferred_(*device_, committer_, options.deferred_budget_bytes, options.write_back_delay),
      appender_({*device_, health_, committer_, space_, cache_, deferred_},
                options.deferred_limit_bytes) {}

absl::StatusOr<std::unique_ptr<ShardStore>> ShardStore::Open(std::unique_ptr<Device> device,
                                                             std::unique_ptr<Index> index,
                                                             const ShardStoreOptions& options) {
  std::unique_ptr<ShardStore> store(new ShardStore(std::move(device), std::move(index), options));
  RETURN_IF_ERROR(store->index_->Scan(
      kShardKeyPrefix,
      [&](std::string_view /*key*/, std::string_view value) { return store->CountShard(value); }));
  RETURN_IF_ERROR(store->deferred_.Replay(*store->index_));
  store->space_.StartTrimming();
  return store;
}

absl::Status ShardStore::CountShard(std::string_view encoded_record) {
  ASSIGN_OR_RETURN(const ShardRecord record, ShardRecord::Decode(encoded_record));
  for (const Extent& extent : record.extents) RETURN_IF_ERROR(space_.MarkUsed(extent));
  ++shards_at_start_;
  return absl::OkStatus();
}

Task<absl::StatusOr<ShardBytes>> ShardStore::Read(ShardId id, uint64_t offset, Buffer buffer) {
  CO_RETURN_IF_ERROR(health_.hang());
  const ShardCache::Pinned shard = cache_.Pin(id);
  if (shard->deleting) co_return NoShardError(id);
  const uint64_t first_page = offset / kPageBytes;
  CO_RETURN_IF_ERROR(
      co_await cache_.Load(*shard, first_page, first_page + buffer.size() / kPageBytes));
  if (shard->durable_length == 0) co_return NoShardError(id);

  const uint64_t size =
      std::min(buffer.size(), shard->durable_length - std::min(offset, shard->durable_length));
  const uint64_t pages = DivideUp(size, kPageBytes);
  ShardBytes result{buffer.Slice(0, size)};
  result.checksums.resize(pages);
  for (uint64_t i = 0; i < pages; ++i) result.checksums[i] = shard->DurableChecksum(first_page + i);
  Extents extents = shard->record.Locate(first_page, pages);
  const PageOwner owner{id, first_page};
  CO_RETURN_IF_ERROR(co_await deferred_.Read(std::move(extents), owner, buffer.span()));
  read_bytes.Add(size);
  co_return result;
}

Task<absl::Status> ShardStore::Delete(std::vector<ShardId> ids) {
  const Mutex::Guard guard = co_await deleting_.Lock();
  std::vector<ShardCache::Pinned> shards;
  for (const ShardId id : ids) {
    ShardCache::Pinned shard = cache_.Pin(id);
    if (!std::exchange(shard->deleting, true)) shards.push_back(std::move(shard));
  }
  absl::Status status = co_await Erase(shards);
  for (const ShardCache::Pinned& shard : shards) shard->deleting = false;
  co_return status;
}

Task<absl::Status> ShardStore::Erase(std::span<const ShardCache::Pinned> shards) {
  for (const ShardCache::Pinned& shard : shards) {
    co_await cache_.AwaitOtherUsers(shard);
    CO_RETURN_IF_ERROR(co_await cache_.Load(*shard, 0, 0));
  }
  CO_RETURN_IF_ERROR(committer_.failure());
  IndexBatch batch;
  for (const ShardCache::Pinned& shard : shards) {
    if (shard->record.length == 0) continue;
    batch.push_back({ShardKey(shard->id), std::nullopt});
    for (uint64_t chunk = 0; chunk < shard->record.chunks(); ++chunk) {
      batch.push_back({ChecksumKey(shard->id, chunk), std::nullopt});
    }
    for (const Extent& extent : shard->record.extents) deferred_.Drop(extent, batch);
  }
  if (batch.empty()) co_return absl::OkStatus();
  absl::Status status = co_await committer_.Commit(std::move(batch), FlushDevice::kNo);
  co_await deferred_.AwaitWrites();

  // After a failed commit the index may or may not name the space, so it stays taken.
  for (const ShardCache::Pinned& shard : shards) {
    if (shard->record.length == 0) continue;
    if (status.ok()) space_.Free(shard->id, shard->record.extents);
    shard->Clear();
    ++deleted_shards_;
  }
  co_return status;
}

Task<absl::StatusOr<ShardStore::Listing>> ShardStore::List(ShardId from, size_t limit) {
  Listing listing;
  const Index::Visitor add = [&](std::string_view key, std::string_view value) -> absl::Status {
    if (listing.size() == limit) return absl::CancelledError();
    ASSIGN_OR_RETURN(const ShardId id, DecodeShardKey(key));
    ASSIGN_OR_RETURN(ShardRecord record, ShardRecord::Decode(value));
    listing.emplace_back(id, std::move(record));
    return absl::OkStatus();
  };
  absl::Status status;
  std::function<void()> scan = [&] {
    status = index_->ScanFrom(kShardKeyPrefix, ShardKey(from), add);
  };
  co_await lister_.Run(std::move(scan));
  if (!status.ok() && !absl::IsCancelled(status)) co_return status;
  co_return listing;
}

Task<> ShardStore::Stop() {
  co_await appender_.Stop();
  co_await deferred_.Stop();
  co_await space_.Stop();
}

}  // namespace redfs::store
