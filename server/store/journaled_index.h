// An index whose commits are cheap: they go to a journal and to memory, and reach the database
// behind only when the journal is full. By then most deferred pages have been dropped again, and a
// growing shard's many records have become one.
#pragma once

#include <memory>
#include <string>

#include "server/store/index.h"

namespace redfs::store {

// Applies what the journal at `path` holds to `database`. The changes that wait in memory take
// about `journal_bytes` at most.
absl::StatusOr<std::unique_ptr<Index>> AddJournal(std::unique_ptr<Index> database,
                                                  const std::string& path, uint64_t journal_bytes);

}  // namespace redfs::store
