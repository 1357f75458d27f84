// Lists a directory in the background while its names keep missing the cache, as they do in a
// shuffled pass over a dataset. One page of a listing costs about as much as twenty lookups.
#pragma once

#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "meta_client/inode_cache.h"
#include "meta_client/lease.h"

namespace redfs::meta_client {

class SiblingPrefetch {
 public:
  SiblingPrefetch(Lease& lease, InodeCache& cache) : lease_(lease), cache_(cache) {}

  // REQUIRES: the lease has stopped.
  Task<> Stop() { return fetches_.Stop(); }

  // A name that exists in the directory had to be asked for.
  void NoteMiss(InodeId directory);

 private:
  struct Progress {
    uint32_t misses = 0;  // Since the last page was asked for.
    uint64_t cookie = 0;
    bool fetching = false;
    Instant resting_until;  // After the last page, or one that could not be cached.
  };

  Task<> FetchPage(InodeId directory, uint64_t cookie);

  Lease& lease_;
  InodeCache& cache_;
  absl::flat_hash_map<InodeId, Progress> directories_;
  TaskScope fetches_;
};

}  // namespace redfs::meta_client
