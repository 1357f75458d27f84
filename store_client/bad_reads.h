// Remembers the reads that a shard has failed, until whoever knows the shard's file reports them.
#pragma once

#include <map>
#include <vector>

#include "proto/damage_report.h"

namespace redfs {

// A shard is reported at most once in a while, and so are only so many shards.
class BadReads {
 public:
  void Note(const ShardLocation& shard, uint64_t offset, uint64_t length);

  // What has not been reported yet of the group's shards. Costs nothing while all is well.
  std::vector<DamageReport> Take(InodeId inode, const Group& group);

 private:
  struct Entry {
    uint64_t offset = 0;
    uint64_t length = 0;
    bool taken = false;
  };

  void ForgetIfOld();

  std::map<ShardLocation, Entry> entries_;
  Instant since_;  // When the first of them was noted.
};

}  // namespace redfs
