// Decides which of a device's pages a shard gets. It does no IO, and is rebuilt at each start.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "proto/ids.h"
#include "server/store/device.h"

namespace redfs::store {

// A set of pages, kept as the longest possible runs.
class ExtentSet {
 public:
  // REQUIRES: none of the pages is in the set.
  void Add(Extent extent);
  // Returns false, and changes nothing, unless all of the pages are in the set.
  bool Remove(Extent extent);

  // These return an empty extent if the set is empty.
  Extent Lowest() const;
  Extent Largest() const;
  // The shortest run of at least `pages`, or failing that the largest.
  Extent BestFit(uint64_t pages) const;

  uint64_t pages() const { return pages_; }

 private:
  void Insert(Extent run);
  void Erase(Extent run);

  absl::btree_map<uint64_t, uint64_t> by_first_;              // First page -> pages.
  absl::btree_set<std::pair<uint64_t, uint64_t>> by_length_;  // Pages, first page.
  uint64_t pages_ = 0;
};

// A free page is ready, with storage behind it, or bare. Shards get ready pages only, so freed
// space is reused before a file grows.
//
// A growing shard has a window: the ready pages after its end, kept for its next appends so that it
// stays contiguous. Windows count as free, and are given up when space is short or they lie idle.
class Allocator {
 public:
  // Runs shorter than this are not worth a trim, nor a large append's while.
  static constexpr uint64_t kLongRunPages = kMiB / kPageBytes;

  // All of `data` starts free, and ready below `backed_end`.
  Allocator(Extent data, uint64_t backed_end);

  // For start-up. Returns false unless the pages were free.
  bool MarkUsed(Extent extent);

  // Whether Allocate() has long runs for this. If not, more pages should be made ready first.
  bool HasRoom(ShardId shard, uint64_t pages) const;

  // Returns `pages` ready pages to follow the `pages_before` that the shard has, if there are any.
  std::optional<Extents> Allocate(ShardId shard, uint64_t pages_before, uint64_t pages);
  void Free(Extent extent);

  void CloseWindow(ShardId shard);

  // Takes out up to `pages` bare pages, as one run, which the caller must add back.
  Extent TakeBare(uint64_t pages);
  void AddReady(Extent extent) { ready_.Add(extent); }
  void AddBare(Extent extent) { bare_.Add(extent); }

  // Closes the windows that lay idle since the last call, and notes how many ready pages did.
  void EndPeriod();
  // Takes out a long run of up to `pages` of those pages, if any, which the caller must add back.
  Extent TakeSurplus(uint64_t pages);
  // Whether further periods may bring a surplus.
  bool MayHaveSurplus() const;

  uint64_t used_pages() const { return used_pages_; }
  uint64_t spare_pages() const { return ready_.pages() + window_pages_; }

 private:
  struct Window {
    Extent extent;
    uint64_t last_use = 0;  // By `uses_`.
  };

  void KeepWindow(ShardId shard, Extent extent);
  void CloseWindowsUsedBefore(uint64_t use);

  ExtentSet ready_;
  ExtentSet bare_;
  absl::flat_hash_map<ShardId, Window> windows_;
  uint64_t window_pages_ = 0;
  uint64_t used_pages_ = 0;
  uint64_t uses_ = 0;
  uint64_t period_first_use_ = 0;
  uint64_t period_min_ready_pages_ = 0;
  uint64_t surplus_pages_ = 0;
};

}  // namespace redfs::store
