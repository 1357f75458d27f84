// The embedded back end of the key-value store.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "server/meta/kv_store.h"

namespace redfs::meta {

// Reads one key and changes nothing on disk. Empty if there is no store yet, or nothing in it;
// a store that holds other keys but not this one is an error.
absl::StatusOr<std::optional<std::string>> PeekRocksStore(const std::string& directory,
                                                          const std::string& key);

// Opens or creates a store. Transactions run one at a time on the current loop and never conflict.
// One thread syncs the log for all that have been applied since it last did.
absl::StatusOr<std::unique_ptr<KvStore>> OpenRocksStore(const std::string& directory,
                                                        uint64_t memory_bytes);

}  // namespace redfs::meta
