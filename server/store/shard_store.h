// The shards of one device: append, read and delete.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "server/store/appender.h"

namespace redfs::store {

struct ShardStoreOptions {
  size_t cache_bytes = 32 * kMiB;
  size_t deferred_budget_bytes = 8 * kMiB;
  // New pages are deferred while all the appends in flight come to no more than this. That saves
  // a waiting writer a device flush, but costs copies that a stream cannot afford.
  uint64_t deferred_limit_bytes = 64 * kKiB;
  Duration write_back_delay = std::chrono::seconds(1);
  // Space that lies unused for a whole period goes back to the host.
  Duration trim_period = std::chrono::seconds(5);
  // How long an IO or a commit may take before the device counts as hung.
  Duration hang_limit = std::chrono::seconds(30);
};

struct ShardBytes {
  Buffer bytes;
  absl::InlinedVector<uint32_t, 16> checksums;  // One for each page.
};

// Belongs to one loop. Calls may run side by side.
class ShardStore {
 public:
  // Rebuilds the free space from the index, and replays the deferred pages. Blocks.
  static absl::StatusOr<std::unique_ptr<ShardStore>> Open(std::unique_ptr<Device> device,
                                                          std::unique_ptr<Index> index,
                                                          const ShardStoreOptions& options);

  // See Appender::Run().
  Task<absl::Status> Append(Append append) { return appender_.Run(std::move(append)); }

  // Reads durable bytes into `buffer`, as far as it or the shard goes, without checking them.
  // Returns NotFound if there is no such shard. REQUIRES: `offset` and `buffer` are page-aligned.
  Task<absl::StatusOr<ShardBytes>> Read(ShardId id, uint64_t offset, Buffer buffer);

  // Ends when the shards are durably gone and their space is free. They need not exist.
  Task<absl::Status> Delete(std::vector<ShardId> ids);

  // The first `limit` durable shards whose ids are not below `from`, in order.
  using Listing = std::vector<std::pair<ShardId, ShardRecord>>;
  Task<absl::StatusOr<Listing>> List(ShardId from, size_t limit);

  // Must be awaited before destruction. REQUIRES: no call is in progress.
  Task<> Stop();

  // Why the device takes no more writes, if it does not.
  const absl::Status& failure() const {
    return health_.failure().ok() ? health_.hang() : health_.failure();
  }
  uint64_t capacity_bytes() const { return device_->capacity_pages() * kPageBytes; }
  uint64_t used_bytes() const { return space_.used_bytes(); }
  HostDisk host_disk() const { return space_.host_disk(); }
  uint64_t shards() const {
    return shards_at_start_ + appender_.created_shards() - deleted_shards_;
  }

 private:
  ShardStore(std::unique_ptr<Device> device, std::unique_ptr<Index> index,
             const ShardStoreOptions& options);

  absl::Status CountShard(std::string_view encoded_record);
  Task<absl::Status> Erase(std::span<const ShardCache::Pinned> shards);

  DeviceHealth health_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Index> index_;
  Committer committer_;
  Space space_;
  ShardCache cache_;
  DeferredPages deferred_;
  Appender appender_;
  Mutex deleting_;
  WorkerPool lister_{"store-list", 1};
  uint64_t shards_at_start_ = 0;
  uint64_t deleted_shards_ = 0;
};

}  // namespace redfs::store
