#include "server/meta/kv_store.h"

#include "base/loop.h"

namespace redfs::meta {
namespace {

Task<absl::StatusOr<std::vector<KeyValue>>> Scan(Transaction& transaction, const KeyRange& range,
                                                 size_t limit) {
  return transaction.Scan(range, limit);
}

Task<absl::Status> Write(Transaction& transaction, const std::vector<KeyValue>& puts,
                         const std::vector<std::string>& deletes) {
  for (const KeyValue& pair : puts) transaction.Put(pair.key, pair.value);
  for (const std::string& key : deletes) transaction.Delete(key);
  co_return absl::OkStatus();
}

}  // namespace

Task<absl::StatusOr<std::vector<KeyValue>>> ScanOnce(KvStore& store, KeyRange range, size_t limit) {
  co_return co_await Transact(store, Scan, range, limit);
}

Task<absl::Status> WriteOnce(KvStore& store, std::vector<KeyValue> puts,
                             std::vector<std::string> deletes) {
  co_return co_await Transact(store, Write, puts, deletes);
}

Task<absl::Status> PutOnce(KvStore& store, std::string key, std::string value) {
  return WriteOnce(store, {{std::move(key), std::move(value)}}, {});
}

Task<absl::Status> DeleteOnce(KvStore& store, std::vector<std::string> keys) {
  return WriteOnce(store, {}, std::move(keys));
}

Task<absl::StatusOr<uint64_t>> CountKeys(KvStore& store, KeyRange range) {
  constexpr size_t kPage = 4096;
  uint64_t count = 0;
  while (true) {
    CO_ASSIGN_OR_RETURN(const auto page, co_await ScanOnce(store, range, kPage));
    count += page.size();
    if (page.size() < kPage) co_return count;
    range.SkipPast(page.back().key);
    co_await Yield();
  }
}

}  // namespace redfs::meta
