// The index on RocksDB, behind a journal.
#include <rocksdb/cache.h>
#include <rocksdb/write_batch.h>

#include <algorithm>

#include "base/units.h"
#include "server/rocks/database.h"
#include "server/store/index.h"
#include "server/store/journaled_index.h"

namespace redfs::store {
namespace {

constexpr std::string_view kSubject = "index";

absl::Status ToStatus(const rocksdb::Status& status) { return rocks::ToStatus(status, kSubject); }

rocksdb::Options IndexOptions(uint64_t memory_bytes) {
  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(memory_bytes / 2, /*num_shard_bits=*/1);

  rocksdb::Options options = rocks::BaseOptions(table);
  options.write_buffer_size = memory_bytes / 8;
  options.max_write_buffer_number = 2;
  options.target_file_size_base = 16 * kMiB;
  options.compression = rocksdb::kNoCompression;  // Checksums do not compress.
  options.allow_fallocate = false;
  options.max_open_files = 256;
  options.max_file_opening_threads = 1;
  options.info_log_level = rocksdb::WARN_LEVEL;
  return options;
}

class RocksIndex final : public Index {
 public:
  explicit RocksIndex(std::shared_ptr<rocksdb::DB> db) : db_(std::move(db)) {}

  absl::StatusOr<std::string> Get(std::string_view key) override {
    std::string value;
    const rocksdb::Status status = db_->Get(rocksdb::ReadOptions(), key, &value);
    if (!status.ok() && !status.IsNotFound()) return ToStatus(status);
    return value;
  }

  std::optional<std::string> GetFromMemory(std::string_view key) override {
    rocksdb::ReadOptions options;
    options.read_tier = rocksdb::kBlockCacheTier;
    std::string value;
    const rocksdb::Status status = db_->Get(options, key, &value);
    if (status.IsNotFound()) return std::string();
    // A key that may be in a block that is not cached can come back as found, with no value.
    if (!status.ok() || value.empty()) return std::nullopt;
    return value;
  }

  absl::Status ScanFrom(std::string_view prefix, std::string_view from,
                        const Visitor& visit) override {
    rocksdb::ReadOptions options;
    options.fill_cache = false;
    const std::unique_ptr<rocksdb::Iterator> entry(db_->NewIterator(options));
    for (entry->Seek(from); entry->Valid() && entry->key().starts_with(prefix); entry->Next()) {
      RETURN_IF_ERROR(visit(entry->key().ToStringView(), entry->value().ToStringView()));
    }
    return ToStatus(entry->status());
  }

  absl::Status Commit(const IndexBatch& batch) override {
    constexpr size_t kFramingBytes = 16;
    size_t size = kFramingBytes;
    for (const auto& [key, value] : batch) {
      size += kFramingBytes + key.size() + (value ? value->size() : 0);
    }
    rocksdb::WriteBatch changes(size);
    for (const auto& [key, value] : batch) {
      RETURN_IF_ERROR(ToStatus(value ? changes.Put(key, *value) : changes.Delete(key)));
    }
    rocksdb::WriteOptions options;
    options.sync = true;
    return ToStatus(db_->Write(options, &changes));
  }

 private:
  const std::shared_ptr<rocksdb::DB> db_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Index>> OpenRocksIndex(const std::string& directory, IndexMode mode,
                                                      uint64_t memory_bytes) {
  rocksdb::Options options = IndexOptions(memory_bytes);
  options.create_if_missing = mode == IndexMode::kCreate;
  ASSIGN_OR_RETURN(auto db, rocks::Open(options, directory, kSubject));
  const uint64_t journal_bytes = std::clamp(RoundDown(memory_bytes / 4, kMiB), kMiB, 16 * kMiB);
  return AddJournal(std::make_unique<RocksIndex>(std::move(db)), directory + "/JOURNAL",
                    journal_bytes);
}

}  // namespace redfs::store
