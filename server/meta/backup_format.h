// A backup of the metadata as a stream of bytes, which docs/formats.md specifies. It is the same in
// a file and on the data nodes, and whichever back end it came from.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "proto/recovery.pb.h"
#include "server/meta/stores.h"

namespace redfs::meta {

inline constexpr std::string_view kBackupMagic = "RedFSbak";

class BackupSink {
 public:
  virtual ~BackupSink() = default;
  virtual Task<absl::Status> Write(std::string bytes) = 0;
};

class BackupSource {
 public:
  virtual ~BackupSource() = default;
  // The next few MiB at most. Empty at the end.
  virtual Task<absl::StatusOr<std::string>> Read() = 0;
};

// Writes every key of the snapshot, and holds about 1 MiB at a time.
Task<absl::Status> WriteBackup(const Stores& snapshot, BackupSink& sink);

// Errors: DataLoss for what is damaged, cut short or no backup, and FailedPrecondition for a newer
// format. Nothing is returned that has not passed its checksum.
class BackupReader {
 public:
  explicit BackupReader(BackupSource& source) : source_(source) {}

  // Must be called first.
  Task<absl::StatusOr<wire::BackupHeader>> ReadHeader();

  // Empty at the end, once the backup has proved to be whole.
  Task<absl::StatusOr<std::vector<KeyValue>>> ReadPairs();

 private:
  Task<absl::StatusOr<std::string>> Take(size_t size);
  Task<absl::StatusOr<wire::BackupFrame>> ReadFrame();

  BackupSource& source_;
  std::string buffered_;
  uint32_t crc_ = ~0U;
  uint64_t pairs_ = 0;
};

}  // namespace redfs::meta
