// The names under which upkeep writes shards that no group names yet.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "base/random.h"
#include "proto/ids.h"

namespace redfs::meta {

// A job tags its shards with its file's inode and a writer id of its own, as a mount would, and
// keeps its Writer until the transaction that commits them has finished. So a shard whose writer
// is not live, and which no group names after that, is an orphan. A restart ends every writer.
class UpkeepWriters {
 public:
  class Writer {
   public:
    Writer(const Writer&) = delete;
    Writer& operator=(const Writer&) = delete;
    ~Writer() { writers_.live_.erase(id_); }

    MountId id() const { return id_; }

   private:
    friend class UpkeepWriters;

    explicit Writer(UpkeepWriters& writers) : writers_(writers) { writers_.live_.insert(id_); }

    UpkeepWriters& writers_;
    const MountId id_{RandomId()};
  };

  Writer Begin() { return Writer(*this); }
  bool IsLive(MountId writer) const { return live_.contains(writer); }

 private:
  absl::flat_hash_set<MountId> live_;
};

}  // namespace redfs::meta
