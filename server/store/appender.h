// Appends, as transactions. All that arrive in one turn of the loop make one, which is:
//
//   admitted   checked against their shards and given space, one transaction at a time
//   written    the direct pages are on the device, after one submission
//   queued     in order of admission, the records and the deferred pages go to the committer
//   durable    the device has been flushed and the index synced; readers see the bytes
//
// A head, which fills up a page that the shard already has, is always deferred: that page holds
// acknowledged bytes. The pages after it, the body, are new and go direct, unless there is so
// little to write that logging them is quicker than a device flush.
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/sync.h"
#include "server/store/committer.h"
#include "server/store/deferred_pages.h"
#include "server/store/shard_cache.h"
#include "server/store/space.h"

namespace redfs::store {

struct Append {
  ShardId shard;
  uint64_t offset = 0;
  // Page-aligned, with room up to a whole number of pages. The store may change all of it.
  Buffer payload;
  // For each page that the payload touches, from the page's start.
  std::span<const uint32_t> checksums;
  InodeId inode{};
  MountId writer{};
  bool patient = false;  // No program waits for it.
  Lifetime lifetime = Lifetime::kLong;
  bool background = false;  // Upkeep's, which may use the reserve.
};

// Belongs to one loop.
class Appender {
 public:
  struct Parts {
    Device& device;
    const DeviceHealth& health;
    Committer& committer;
    Space& space;
    ShardCache& cache;
    DeferredPages& deferred;
  };

  // Bodies are deferred while all the appends in flight come to at most `deferred_limit_bytes`.
  Appender(Parts parts, uint64_t deferred_limit_bytes)
      : parts_(parts), deferred_limit_bytes_(deferred_limit_bytes) {}

  // Ends when the bytes are durable. proto/store.proto lists the errors. An IO error fails the
  // whole transaction; any other error, only this append and those behind it on its shard.
  Task<absl::Status> Run(Append append);

  // Must be awaited before destruction. REQUIRES: no Run() is in progress.
  Task<> Stop() { return tasks_.Join(); }

  uint64_t created_shards() const { return created_shards_; }

 private:
  struct Pending;
  struct Transaction;

  Task<> AdmitArrivals();
  Task<> AppendMany(std::vector<Pending*> appends);
  Task<absl::Status> Prepare(Shard& shard);
  Task<absl::Status> Place(Pending& pending);
  Task<> Complete(Transaction transaction);
  void Record(const Pending& pending, bool defer_body, IndexBatch& batch);
  void Publish(const Pending& pending);
  Task<absl::Status> CheckRepeat(const Pending& pending);
  Task<absl::StatusOr<std::string>> ReadPartialPage(const Shard& shard, uint64_t end);

  Parts parts_;
  uint64_t deferred_limit_bytes_;
  std::deque<Pending*> arrivals_;
  bool admitting_ = false;
  uint64_t admitted_transactions_ = 0;
  uint64_t queued_transactions_ = 0;
  uint64_t bytes_in_flight_ = 0;
  uint64_t created_shards_ = 0;
  Condition transaction_queued_;
  Condition transaction_ended_;
  TaskScope tasks_;
};

}  // namespace redfs::store
