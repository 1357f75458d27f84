// What makes part of a file worth moving, and the durable queue of files that have such parts.
// The transaction that causes a chore queues it, so nothing is ever searched for.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/extent_map.h"
#include "proto/records.pb.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

// A file has a key in this queue while it has untidy blocks, or a walk over them is unfinished.
// Each other queue is for the narrow groups of one width, and has that width as its number.
inline constexpr uint8_t kUntidyQueue = 0;

// Whether a block reads slowly, because its runs of data are made of pieces of less than a stripe.
bool IsFragmented(const std::vector<Extent>& block);

// Whether a closed group takes much more space than a copy of its live bytes would.
bool IsWasteful(const wire::GroupRecord& record);

wire::BlockRange BlockRangeOf(uint64_t first, uint64_t end);

// Extends `range` to include `other`. Either may be empty.
void Cover(wire::BlockRange& range, const wire::BlockRange& other);

// The caller stores `file` after these.
void QueueUntidy(Transaction& transaction, InodeId inode, wire::FileRecord& file,
                 const wire::BlockRange& blocks);
void QueueNarrow(Transaction& transaction, InodeId inode, wire::FileRecord& file, uint8_t width);

// Takes a file that is being deleted off every queue.
void DropChores(Transaction& transaction, InodeId inode, const wire::FileRecord& file);

}  // namespace redfs::meta
