// The index on RocksDB.
#include <fcntl.h>
#include <rocksdb/cache.h>
#include <rocksdb/db.h>
#include <rocksdb/file_system.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/table.h>
#include <rocksdb/write_batch.h>

#include <array>

#include "base/fd.h"
#include "base/units.h"
#include "server/store/device.h"
#include "server/store/index.h"

namespace redfs::store {
namespace {

absl::Status ToStatus(const rocksdb::Status& status) {
  if (status.ok()) return absl::OkStatus();
  const std::string message = "index: " + status.ToString();
  if (status.IsNoSpace()) return NoSpaceError(message);
  return status.IsCorruption() ? absl::DataLossError(message) : absl::InternalError(message);
}

// A write-ahead log that is filled with zeros, which recovery skips, ahead of its end. Most syncs
// then change neither the file's size nor its blocks, and so need no commit of the host's journal.
// RocksDB's own log recycling would do the same, but not together with point-in-time recovery.
class ZeroedLog final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  ZeroedLog(std::unique_ptr<rocksdb::FSWritableFile> file, Fd fd)
      : FSWritableFileOwnerWrapper(std::move(file)), fd_(std::move(fd)) {}

  using FSWritableFileOwnerWrapper::Append;
  rocksdb::IOStatus Append(const rocksdb::Slice& data, const rocksdb::IOOptions& options,
                           rocksdb::IODebugContext* debug) override {
    const uint64_t end = GetFileSize(options, debug) + data.size();
    if (end > zeroed_to_) ZeroFrom(end);
    return target()->Append(data, options, debug);
  }

 private:
  static constexpr uint64_t kStepBytes = kMiB;
  // Small writes keep the page cache's folios small, and so cheap to dirty and sync later.
  static constexpr uint64_t kWriteBytes = 16 * kKiB;

  void ZeroFrom(uint64_t offset) {
    static constexpr std::array<char, kWriteBytes> kZeros{};
    zeroed_to_ = RoundUp(offset, kStepBytes);
    while (offset < zeroed_to_) {
      const ssize_t written = pwrite(fd_.get(), kZeros.data(), kWriteBytes - offset % kWriteBytes,
                                     static_cast<off_t>(offset));
      if (written <= 0) return;  // The log's own write will meet the error, if it matters.
      offset += written;
    }
  }

  Fd fd_;
  uint64_t zeroed_to_ = 0;
};

class ZeroedLogFileSystem final : public rocksdb::FileSystemWrapper {
 public:
  ZeroedLogFileSystem() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}

  const char* Name() const override { return "ZeroedLogFileSystem"; }

  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* debug) override {
    rocksdb::IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (!status.ok() || !path.ends_with(".log")) return status;
    Fd fd(open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!fd.valid()) return rocksdb::IOStatus::IOError(ErrnoError(errno, path).ToString());
    *file = std::make_unique<ZeroedLog>(std::move(*file), std::move(fd));
    return status;
  }
};

rocksdb::Options IndexOptions(uint64_t memory_bytes) {
  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(memory_bytes / 2, /*num_shard_bits=*/1);
  table.cache_index_and_filter_blocks = true;
  // Every new shard is first looked up and not found.
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));

  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.write_buffer_size = memory_bytes / 4;
  options.max_write_buffer_number = 2;
  options.target_file_size_base = 16 * kMiB;
  options.compression = rocksdb::kNoCompression;  // Checksums do not compress.
  options.allow_fallocate = false;
  options.max_open_files = 256;
  options.max_file_opening_threads = 1;
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  options.info_log_level = rocksdb::WARN_LEVEL;
  options.keep_log_file_num = 2;
  return options;
}

class RocksIndex final : public Index {
 public:
  absl::Status Open(const std::string& directory, IndexMode mode, uint64_t memory_bytes) {
    rocksdb::Options options = IndexOptions(memory_bytes);
    options.env = env_.get();
    options.create_if_missing = mode == IndexMode::kCreate;
    rocksdb::DB* db = nullptr;
    const rocksdb::Status status = rocksdb::DB::Open(options, directory, &db);
    db_.reset(db);
    return ToStatus(status);
  }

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

  absl::Status Scan(std::string_view prefix, const Visitor& visit) override {
    rocksdb::ReadOptions options;
    options.fill_cache = false;
    const std::unique_ptr<rocksdb::Iterator> entry(db_->NewIterator(options));
    for (entry->Seek(prefix); entry->Valid() && entry->key().starts_with(prefix); entry->Next()) {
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
  std::unique_ptr<rocksdb::Env> env_ =
      rocksdb::NewCompositeEnv(std::make_shared<ZeroedLogFileSystem>());
  std::unique_ptr<rocksdb::DB> db_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Index>> OpenRocksIndex(const std::string& directory, IndexMode mode,
                                                      uint64_t memory_bytes) {
  auto index = std::make_unique<RocksIndex>();
  RETURN_IF_ERROR(index->Open(directory, mode, memory_bytes));
  return index;
}

}  // namespace redfs::store
