// Page images that the index holds until they are safe on the device.
#pragma once

#include <cstdint>
#include <span>

#include "absl/container/btree_map.h"
#include "base/buffer.h"
#include "base/sync.h"
#include "server/store/committer.h"
#include "server/store/device.h"
#include "server/store/index.h"

namespace redfs::store {

// Belongs to one loop. A page is written in place only while its record is durable, so a write
// that a power cut tears is made again at the next start.
class DeferredPages {
 public:
  // Pages are written back after `delay`, or sooner if they take up a quarter of the budget.
  DeferredPages(Device& device, Committer& committer, size_t budget_bytes, Duration delay);

  // For start-up: takes in the records that the index still has.
  absl::Status Replay(Index& index);

  // These add their part to `batch`, which must be committed before the caller suspends.
  void Put(uint64_t page, Buffer image, const PageOwner& owner, IndexBatch& batch);
  void Drop(Extent extent, IndexBatch& batch);

  // Reads from the device, or from the images where there are some. `owner` is the first page's.
  Task<absl::Status> Read(Extents extents, PageOwner owner, std::span<char> bytes);

  // The throttle: waits while the images exceed their budget. Fails if they cannot be written.
  Task<absl::Status> AwaitRoom();

  // Waits for the writes that are in flight, which may include pages that have been dropped.
  Task<> AwaitWrites();

  // Writes back what is left. Must be awaited before destruction.
  Task<> Stop();

 private:
  struct Image {
    Buffer bytes;
    PageOwner owner;
    uint64_t commit = 0;  // The number of the one that makes it durable.
  };

  void StartWriter();
  Task<> WriteBackWhileNeeded();
  Task<absl::Status> WriteBack();
  bool IsBatchFull() const { return images_.size() >= budget_pages_ / 4; }

  Device& device_;
  Committer& committer_;
  size_t budget_pages_;
  Duration delay_;
  absl::btree_map<uint64_t, Image> images_;  // By device page.
  Mutex writing_;
  Condition wake_writer_;
  TaskScope writer_;
  bool stopping_ = false;
};

}  // namespace redfs::store
