// The mounts that have lost their leases, as the metadata service last listed them.
#pragma once

#include <mutex>
#include <shared_mutex>

#include "absl/container/flat_hash_set.h"
#include "proto/ids.h"

namespace redfs::store {

// Thread-safe.
class FenceList {
 public:
  void Replace(absl::flat_hash_set<MountId> mounts) {
    const std::unique_lock lock(mutex_);
    mounts_.swap(mounts);
  }

  bool Contains(MountId mount) const {
    const std::shared_lock lock(mutex_);
    return mounts_.contains(mount);
  }

 private:
  mutable std::shared_mutex mutex_;
  absl::flat_hash_set<MountId> mounts_;
};

}  // namespace redfs::store
