// The ordered key-value store that holds one device's records. format.h gives the keys.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace redfs::store {

struct IndexChange {
  std::string key;
  std::optional<std::string> value;  // With none, the key is deleted.
};

using IndexBatch = std::vector<IndexChange>;

// Thread-safe. Every call but GetFromMemory() may block.
class Index {
 public:
  using Visitor = std::function<absl::Status(std::string_view key, std::string_view value)>;

  virtual ~Index() = default;

  // No value is empty, so an empty result says that the key is absent.
  virtual absl::StatusOr<std::string> Get(std::string_view key) = 0;

  // Like Get(), but returns nothing if the answer needs the disk.
  virtual std::optional<std::string> GetFromMemory(std::string_view key) = 0;

  // Visits the keys that start with `prefix` and are not below `from`, in order, up to the first
  // error. REQUIRES: `from` starts with `prefix`.
  virtual absl::Status ScanFrom(std::string_view prefix, std::string_view from,
                                const Visitor& visit) = 0;
  absl::Status Scan(std::string_view prefix, const Visitor& visit) {
    return ScanFrom(prefix, prefix, visit);
  }

  // Applies the changes in order, atomically and durably.
  virtual absl::Status Commit(const IndexBatch& batch) = 0;
};

enum class IndexMode : uint8_t { kCreate, kExisting };

absl::StatusOr<std::unique_ptr<Index>> OpenRocksIndex(const std::string& directory, IndexMode mode,
                                                      uint64_t memory_bytes);

}  // namespace redfs::store
