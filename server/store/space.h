// A device's free space: takes storage from the host in large steps, and gives it back late.
#pragma once

#include <cstdint>

#include "base/sync.h"
#include "server/store/allocator.h"
#include "server/store/device.h"

namespace redfs::store {

// Belongs to one loop.
class Space {
 public:
  // Space that lies unused for a whole `trim_period` is trimmed.
  Space(Device& device, Duration trim_period);

  // For start-up. Fails if the pages are used already, or lie beyond the device's capacity.
  absl::Status MarkUsed(Extent extent);

  // Returns `pages` pages to follow the `pages_before` that the shard has. One call at a time.
  Task<absl::StatusOr<Extents>> Allocate(ShardId shard, uint64_t pages_before, uint64_t pages,
                                         bool may_use_reserve);

  // REQUIRES: no durable record names these pages, and no IO to them is in flight.
  void Free(ShardId shard, const Extents& extents);

  // Keeps trimming in the background for as long as there is something to trim.
  void StartTrimming();

  // Must be awaited before destruction.
  Task<> Stop() { return trimmer_.Stop(); }

  uint64_t used_bytes() const { return allocator_.used_pages() * kPageBytes; }
  HostDisk host_disk() const;

 private:
  Task<absl::Status> Grow(bool may_use_reserve);
  Task<> TrimWhileNeeded();

  Device& device_;
  Duration trim_period_;
  Allocator allocator_;
  Mutex resizing_;  // Held while pages are out of the allocator, being provisioned or trimmed.
  TaskScope trimmer_;
};

}  // namespace redfs::store
