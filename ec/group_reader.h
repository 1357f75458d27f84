// Reads a group's stream from its shards, rebuilding what is missing, corrupt or late.
#pragma once

#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "proto/group.h"
#include "store_client/store_client.h"

namespace redfs {

// Fills `destination` from `position` on. A healthy read asks each data shard once, for the pages
// that it needs, and copies nothing. Rebuilding never reads `destination`, which may be memory that
// a client can change. Unavailable means that enough nodes may yet come back.
// REQUIRES: `destination` is at most kMaxPayloadBytes long.
Task<absl::Status> ReadGroup(StoreClient& store, BufferPool& pool, const Group& group,
                             uint64_t position, std::span<char> destination);

}  // namespace redfs
