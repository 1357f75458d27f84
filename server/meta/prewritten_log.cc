#include "server/meta/prewritten_log.h"

#include <rocksdb/env.h>
#include <rocksdb/file_system.h>
#include <rocksdb/wal_filter.h>
#include <rocksdb/write_batch.h>

#include <string>

#include "base/units.h"

namespace redfs::meta {
namespace {

constexpr uint64_t kStepBytes = 256 * kKiB;

class PrewrittenFile final : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  PrewrittenFile(std::unique_ptr<rocksdb::FSWritableFile> file,
                 std::unique_ptr<rocksdb::FSRandomRWFile> same_file)
      : FSWritableFileOwnerWrapper(std::move(file)), same_file_(std::move(same_file)) {}

  using FSWritableFileOwnerWrapper::Append;
  rocksdb::IOStatus Append(const rocksdb::Slice& data, const rocksdb::IOOptions& options,
                           rocksdb::IODebugContext* debug) override {
    end_ += data.size();
    if (end_ > written_to_) {
      written_to_ = RoundUp(end_, kStepBytes);
      const std::string zeros(written_to_ - end_, '\0');
      rocksdb::IOStatus status = same_file_->Write(end_, zeros, options, debug);
      if (!status.ok()) return status;
    }
    return target()->Append(data, options, debug);
  }

 private:
  const std::unique_ptr<rocksdb::FSRandomRWFile> same_file_;
  uint64_t end_ = 0;
  uint64_t written_to_ = 0;
};

class PrewritingFileSystem final : public rocksdb::FileSystemWrapper {
 public:
  PrewritingFileSystem() : FileSystemWrapper(rocksdb::FileSystem::Default()) {}

  const char* Name() const override { return "PrewritingFileSystem"; }

  rocksdb::IOStatus NewWritableFile(const std::string& path, const rocksdb::FileOptions& options,
                                    std::unique_ptr<rocksdb::FSWritableFile>* file,
                                    rocksdb::IODebugContext* debug) override {
    rocksdb::IOStatus status = target()->NewWritableFile(path, options, file, debug);
    if (!status.ok() || !path.ends_with(".log")) return status;
    std::unique_ptr<rocksdb::FSRandomRWFile> same_file;
    status = target()->NewRandomRWFile(path, options, &same_file, debug);
    if (status.ok())
      *file = std::make_unique<PrewrittenFile>(std::move(*file), std::move(same_file));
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

struct Parts {
  std::unique_ptr<rocksdb::Env> env =
      rocksdb::NewCompositeEnv(std::make_shared<PrewritingFileSystem>());
  StopAtGap filter;
};

}  // namespace

std::shared_ptr<void> UsePrewrittenLog(rocksdb::Options& options) {
  auto parts = std::make_shared<Parts>();
  options.env = parts->env.get();
  options.wal_filter = &parts->filter;
  return parts;
}

}  // namespace redfs::meta
