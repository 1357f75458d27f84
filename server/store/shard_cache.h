// The shards in use and those used lately, in memory, so that most calls never ask the index.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/sync.h"
#include "base/threads.h"
#include "server/store/format.h"
#include "server/store/index.h"

namespace redfs::store {

// A shard has three lengths: durable_length <= record.length <= growth->length.
struct Shard {
  // What admitted appends will make of the shard.
  struct Growth {
    uint64_t length = 0;
    std::string tail;      // The bytes of the last page, if that is partial.
    absl::Status failure;  // Once an admitted append has failed, so do all that follow it.
    absl::Status no_room;  // Why the append at `length` got no space, if it did not.
  };

  // REQUIRES: the page is below durable_length, and its checksum is loaded.
  uint32_t DurableChecksum(uint64_t page) const;

  // Sets the checksums from the record's last, or next, page on. REQUIRES: that one is loaded.
  void ExtendChecksums(uint64_t first_page, std::span<const uint32_t> added);

  // Makes it a shard that does not exist.
  void Clear();

  ShardId id;
  bool loaded = false;
  bool deleting = false;

  // As the index will have them once the queued commits are done.
  ShardRecord record;
  std::vector<std::vector<uint32_t>> checksums;  // By chunk. One that is empty is not loaded.

  // What readers see. The checksum is set if `checksums` may be ahead of it.
  uint64_t durable_length = 0;
  std::optional<uint32_t> durable_last_checksum;

  uint32_t appends = 0;            // In progress.
  std::unique_ptr<Growth> growth;  // Only while there are some.
};

// Belongs to one loop. Shards that are pinned stay, whatever the budget.
class ShardCache {
  struct Entry : Shard {
    uint32_t pins = 0;
    size_t charge_bytes = 0;
  };
  using Position = std::list<Entry>::iterator;

 public:
  struct Unpinner {
    void operator()(Shard* /*shard*/) const { cache->Unpin(position); }

    ShardCache* cache;
    Position position;
  };
  using Pinned = std::unique_ptr<Shard, Unpinner>;

  ShardCache(Index& index, size_t budget_bytes) : index_(index), budget_bytes_(budget_bytes) {}

  // The shard need not exist, and may not be loaded yet.
  Pinned Pin(ShardId id);

  // Loads the record, and the checksums of those pages in [first_page, end_page) that exist.
  // Suspends only if the index has to read its disk.
  Task<absl::Status> Load(Shard& shard, uint64_t first_page, uint64_t end_page);

  // Waits until `shard` is the only pin. REQUIRES: it is marked as deleting.
  Task<> AwaitOtherUsers(const Pinned& shard);

  // The memory of the shards that are not pinned.
  size_t idle_bytes() const { return idle_bytes_; }

 private:
  void Unpin(Position position);
  Task<absl::StatusOr<std::string>> Get(std::string key);

  Index& index_;
  size_t budget_bytes_;
  size_t idle_bytes_ = 0;
  std::list<Entry> pinned_;
  std::list<Entry> idle_;  // The one used longest ago comes first.
  absl::flat_hash_map<ShardId, Position> positions_;
  Condition deleting_unpinned_;
  WorkerPool readers_{"store-index", 2};
};

}  // namespace redfs::store
