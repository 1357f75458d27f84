// Tells a device that has failed, or hangs, from one that has only met an error.
#pragma once

#include <cstdint>
#include <list>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "base/loop.h"
#include "server/store/device.h"

namespace redfs::store {

// Belongs to one loop.
class DeviceHealth {
 public:
  // With no success in between, this many failed writes, or unreadable places, are a failure.
  // ENODEV is one at once.
  static constexpr int kMaxFailedWrites = 8;
  static constexpr size_t kMaxUnreadablePlaces = 32;

  // Marks an operation that is in progress, for as long as it lives.
  class Operation {
   public:
    explicit Operation(DeviceHealth& health);
    Operation(const Operation&) = delete;
    Operation& operator=(const Operation&) = delete;
    ~Operation();

   private:
    DeviceHealth& health_;
    std::list<uint64_t>::iterator entry_;
  };

  // The device hangs while an operation has lasted for `hang_limit`.
  explicit DeviceHealth(Duration hang_limit) : hang_limit_(hang_limit) {}

  // `device`, with its operations noted here. It must not outlive this.
  std::unique_ptr<Device> Watch(std::unique_ptr<Device> device);

  // Makes the device read-only for good. The first cause is kept.
  void Fail(const absl::Status& cause);
  const absl::Status& failure() const { return failure_; }

  // Not OK while the device hangs. Calls are then refused, so that they do not hoard the memory
  // that other devices need.
  const absl::Status& hang() const { return hang_; }

 private:
  class WatchedDevice;

  void NoteRead(uint64_t page, const absl::Status& status);
  void NoteWrite(const absl::Status& status);
  bool IsOverdue() const;
  void Tick();

  Duration hang_limit_;
  absl::Status failure_;
  absl::Status hang_;
  int failed_writes_ = 0;
  absl::flat_hash_set<uint64_t> unreadable_;

  // Time is counted in ticks, so that a process that was frozen does not blame its device.
  uint64_t ticks_ = 0;
  std::list<uint64_t> started_at_;  // Of the operations in progress, the oldest first.
  Timer timer_;
};

}  // namespace redfs::store
