// The values, and the absences, that were last read or written, within a budget.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"

namespace redfs::meta::postgres {

// Two generations stand in for an order of use: what is not used while the young one fills up goes.
// It is cut into shards so that neither that nor the growth of a table holds the loop up.
class RecordCache {
 public:
  using Value = std::optional<std::string>;

  explicit RecordCache(uint64_t budget_bytes) : generation_bytes_(budget_bytes / kShards / 2) {}

  // Null if unknown. Valid until the next call.
  const Value* Find(const std::string& key) {
    Shard& shard = ShardOf(key);
    if (const auto young = shard.young.find(key); young != shard.young.end()) return &young->second;
    auto old = shard.old.extract(key);
    return old.empty() ? nullptr : &Store(key, std::move(old.mapped()));
  }

  const Value& Store(const std::string& key, Value value) {
    Shard& shard = ShardOf(key);
    if (const auto replaced = shard.young.find(key); replaced != shard.young.end()) {
      shard.young_bytes -= Cost(key, replaced->second);
      shard.young.erase(replaced);
    }
    if (shard.young_bytes + Cost(key, value) > generation_bytes_) {
      shard.old = std::exchange(shard.young, {});
      shard.young_bytes = 0;
    }
    shard.old.erase(key);
    shard.young_bytes += Cost(key, value);
    return shard.young[key] = std::move(value);
  }

 private:
  static constexpr size_t kShards = 64;
  static constexpr uint64_t kOverheadBytes = 200;  // A slot in a half-empty table, and the heap's.

  struct Shard {
    absl::flat_hash_map<std::string, Value> young;
    absl::flat_hash_map<std::string, Value> old;
    uint64_t young_bytes = 0;
  };

  static uint64_t Cost(const std::string& key, const Value& value) {
    return kOverheadBytes + key.size() + (value ? value->size() : 0);
  }

  Shard& ShardOf(const std::string& key) {
    return shards_[std::hash<std::string>()(key) % kShards];
  }

  const uint64_t generation_bytes_;
  std::array<Shard, kShards> shards_;
};

}  // namespace redfs::meta::postgres
