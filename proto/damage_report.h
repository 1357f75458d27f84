// A reader's word that a range of a shard is missing, short or corrupt.
#pragma once

#include <cstdint>

#include "proto/group.h"

namespace redfs {

struct DamageReport {
  InodeId inode{};
  GroupId group;
  ShardLocation shard;
  uint64_t offset = 0;
  uint64_t length = 0;
};

}  // namespace redfs
