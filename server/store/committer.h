// Group commit: one device flush and one index sync serve every transaction that waits.
#pragma once

#include <cstdint>
#include <memory>

#include "base/threads.h"
#include "server/store/device.h"
#include "server/store/device_health.h"
#include "server/store/index.h"

namespace redfs::store {

enum class FlushDevice : bool { kNo, kFirst };

// Belongs to one loop, and runs a sync thread of its own.
class Committer {
 public:
  Committer(Device& device, Index& index, DeviceHealth& health)
      : device_(device), index_(index), health_(health) {}

  // Commits take effect in the order in which they are awaited. After one has failed, nobody knows
  // what the disks hold, so all later ones fail too.
  //
  // A commit with `patient_bytes`, the size of the data that it covers, is one that no program
  // waits for. It may wait a few milliseconds for more to share its syncs.
  Task<absl::Status> Commit(IndexBatch batch, FlushDevice flush, uint64_t patient_bytes = 0);

  // Commits are numbered from 1.
  uint64_t next_number() const { return last_number_ + 1; }
  bool IsDurable(uint64_t number) const { return number <= durable_number_; }

  const absl::Status& failure() const { return health_.failure(); }

 private:
  struct Group {
    IndexBatch batch;
    bool flush = false;
    bool due = false;
    uint64_t patient_bytes = 0;
    Condition ended;
  };

  Task<> SyncGroups();

  Device& device_;
  Index& index_;
  DeviceHealth& health_;

  uint64_t last_number_ = 0;
  uint64_t durable_number_ = 0;

  std::unique_ptr<Group> waiting_;
  bool syncing_ = false;
  Condition became_due_;
  WorkerPool sync_thread_{"store-sync", 1};
};

}  // namespace redfs::store
