#include "server/rocks/database.h"

#include <fcntl.h>
#include <rocksdb/file_system.h>
#include <rocksdb/filter_policy.h>
#include <rocksdb/wal_filter.h>
#include <rocksdb/write_batch.h>

#include <array>

#include "base/fd.h"
#include "base/units.h"

namespace redfs::rocks {
namespace {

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

// A power cut can keep a later page of an overwrite and lose an earlier one. RocksDB skips the
// zeros that are left and would replay what follows them, so this ends the replay at a gap.
class StopAtGap final : public rocksdb::WalFilter {
 public:
  const char* Name() const override { return "StopAtGap"; }

  WalProcessingOption LogRecordFound(unsigned long long /*log_number*/, const std::string& /*path*/,
                                     const rocksdb::WriteBatch& batch,
                                     rocksdb::WriteBatch* /*new_batch*/,
                                     bool* /*batch_changed*/) override {
    // A batch starts with the little-endian sequence number of its first write.
    uint64_t sequence = 0;
    for (size_t i = sizeof sequence; i > 0; --i) {
      sequence = sequence << 8 | static_cast<uint8_t>(batch.Data()[i - 1]);
    }
    if (next_ != 0 && sequence != next_) return WalProcessingOption::kStopReplay;
    next_ = sequence + batch.Count();
    return WalProcessingOption::kContinueProcessing;
  }

 private:
  uint64_t next_ = 0;
};

// A database, after what must outlive it.
struct Parts {
  std::unique_ptr<rocksdb::Env> env =
      rocksdb::NewCompositeEnv(std::make_shared<ZeroedLogFileSystem>());
  StopAtGap filter;
  std::unique_ptr<rocksdb::DB> db;
};

}  // namespace

absl::Status ToStatus(const rocksdb::Status& status, std::string_view subject) {
  if (status.ok()) return absl::OkStatus();
  const std::string message = fmt::format("{}: {}", subject, status.ToString());
  if (status.IsNoSpace()) return WithErrno(absl::ResourceExhaustedError(message), ENOSPC);
  return status.IsCorruption() ? absl::DataLossError(message) : absl::InternalError(message);
}

rocksdb::Options BaseOptions(rocksdb::BlockBasedTableOptions table) {
  table.cache_index_and_filter_blocks = true;
  // Every new name and shard is first looked up and not found.
  table.filter_policy.reset(rocksdb::NewBloomFilterPolicy(10));

  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.stats_dump_period_sec = 0;
  options.stats_persist_period_sec = 0;
  options.keep_log_file_num = 2;
  options.max_log_file_size = 4 * kMiB;
  return options;
}

absl::StatusOr<std::shared_ptr<rocksdb::DB>> Open(rocksdb::Options options,
                                                  const std::string& directory,
                                                  std::string_view subject) {
  const auto parts = std::make_shared<Parts>();
  options.env = parts->env.get();
  options.wal_filter = &parts->filter;
  rocksdb::DB* db = nullptr;
  RETURN_IF_ERROR(ToStatus(rocksdb::DB::Open(options, directory, &db), subject));
  parts->db.reset(db);
  return std::shared_ptr<rocksdb::DB>(parts, db);
}

}  // namespace redfs::rocks
