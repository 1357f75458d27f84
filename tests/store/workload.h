// Random use of a store, checked against a model of what it has promised.
#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "server/store/shard_store.h"

namespace redfs::store {

// The checksums for appending [begin, end) of a shard whose bytes are `contents`.
std::vector<uint32_t> ChecksumsOf(ShardId shard, std::string_view contents, uint64_t begin,
                                  uint64_t end);

// Appends [begin, end) of `contents`.
Task<absl::Status> AppendRange(ShardStore& store, ShardId shard, std::string_view contents,
                               uint64_t begin, uint64_t end, Lifetime lifetime = Lifetime::kLong);

// Up to `pages` of a shard, from `first_page` on. Returns DataLoss if a checksum is wrong.
Task<absl::StatusOr<std::string>> ReadChecked(ShardStore& store, ShardId shard, uint64_t first_page,
                                              uint64_t pages);

// Broken promises are DataLoss. Other errors are the store's own.
class Workload {
 public:
  Workload(uint64_t seed, uint64_t max_shard_bytes);

  // Several users append, repeat, read and delete side by side, each until its first error.
  Task<absl::Status> Run(ShardStore& store, int steps);

  // Compares a store that has just been opened with the model, and settles what was in doubt.
  Task<absl::Status> Verify(ShardStore& store);

 private:
  struct Model {
    std::string_view contents;  // All that the shard will ever hold.
    uint64_t acknowledged = 0;
    uint64_t sent = 0;
    bool failed = false;  // An append did, so those after it miss the shard's end.
    bool deleting = false;
    bool deleted = false;
  };

  Task<absl::Status> RunUser(ShardStore& store, size_t user, int steps);
  Task<absl::Status> AppendSome(ShardStore& store, ShardId id);
  Task<absl::Status> AppendNext(ShardStore& store, ShardId id, uint64_t size);
  Task<absl::Status> RepeatSome(ShardStore& store, ShardId id);
  Task<absl::Status> ReadSome(ShardStore& store, ShardId id);
  Task<absl::Status> Replace(ShardStore& store, size_t user);
  ShardId NewShard();
  absl::Status Broken(ShardId id, std::string_view what);
  uint64_t Below(uint64_t limit) { return random_() % limit; }

  std::mt19937_64 random_;
  uint64_t max_shard_bytes_;
  std::string bytes_;
  std::map<ShardId, Model> shards_;
  std::vector<ShardId> current_;  // Each user's.
  absl::Status broken_;           // Kept apart, so that no power cut hides it.
};

}  // namespace redfs::store
