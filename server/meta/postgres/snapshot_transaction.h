// A transaction that reads straight from one of PostgreSQL's snapshots.
#pragma once

#include "server/meta/postgres/reader.h"

namespace redfs::meta::postgres {

class SnapshotTransaction : public ReadOnlyTransaction {
 public:
  explicit SnapshotTransaction(Reader& reader) : reader_(reader) {}

  Task<absl::StatusOr<std::optional<std::string>>> Get(const std::string& key) final {
    CO_RETURN_IF_ERROR(co_await AwaitSnapshot());
    if (!fetched_.contains(key)) {
      std::vector<std::string> keys = std::exchange(wanted_, {});
      keys.push_back(key);
      CO_ASSIGN_OR_RETURN(auto values, co_await reader_.Get(keys));
      if (keys.size() == 1) co_return std::move(values.front());
      for (size_t i = 0; i < keys.size(); ++i) fetched_[keys[i]] = std::move(values[i]);
    }
    co_return fetched_.at(key);
  }

  Task<absl::StatusOr<std::vector<KeyValue>>> Scan(const KeyRange& range, size_t limit) final {
    CO_RETURN_IF_ERROR(co_await AwaitSnapshot());
    co_return co_await reader_.Scan(range, limit);
  }

  void Prefetch(const std::vector<std::string>& keys) final {
    fetched_.clear();
    wanted_ = keys;
  }

  Task<absl::Status> Finish(bool /*apply*/) override { co_return absl::OkStatus(); }

 private:
  // Waits until the reader is on the snapshot that this transaction is to see.
  virtual Task<absl::Status> AwaitSnapshot() = 0;

  Reader& reader_;
  std::vector<std::string> wanted_;
  absl::flat_hash_map<std::string, std::optional<std::string>> fetched_;
};

}  // namespace redfs::meta::postgres
