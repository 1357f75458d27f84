// Advisory locks on one file.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/ids.h"

namespace redfs {

// Locks of different kinds never conflict. OFD locks are record locks with an owner of their own.
enum class LockKind : uint8_t { kRecord, kFlock };
enum class LockType : uint8_t { kUnlock, kShared, kExclusive };
enum class LockWaitId : uint64_t {};

struct FileLock {
  LockKind kind = LockKind::kRecord;
  LockType type = LockType::kUnlock;
  uint64_t owner = 0;  // Unique on its mount: FUSE's lock owner.
  uint32_t pid = 0;
  uint64_t first = 0;  // The range, with both ends included. A flock keeps the defaults.
  uint64_t last = INT64_MAX;

  friend bool operator==(const FileLock&, const FileLock&) = default;
};

// The locks that are held on one file, split and merged as fcntl(2) does.
class LockSet {
 public:
  struct Held {
    MountId mount{};
    FileLock lock;
  };

  // The locks of other owners that stand in the way of `lock`.
  std::vector<Held> Conflicts(MountId mount, const FileLock& lock) const;

  // Gives the owner exactly `lock` over its range, whatever other owners hold.
  void Apply(MountId mount, FileLock lock);

  void DropMount(MountId mount);
  bool Holds(MountId mount, LockKind kind, uint64_t owner) const;
  const std::vector<Held>& held() const { return held_; }

 private:
  std::vector<Held> held_;
};

}  // namespace redfs
