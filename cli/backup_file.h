// A backup in a file. The calls block.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/fd.h"
#include "server/meta/backup_format.h"

namespace redfs {

// Writes beside the file, which Finish() then replaces. Only its owner may read it.
class FileSink final : public meta::BackupSink {
 public:
  // Refuses to replace anything but an earlier backup or an empty file.
  static absl::StatusOr<std::unique_ptr<FileSink>> Create(const std::string& path);
  ~FileSink() override;

  Task<absl::Status> Write(std::string bytes) override;
  // Atomic and durable.
  absl::Status Finish();

  uint64_t bytes() const { return bytes_; }

 private:
  explicit FileSink(const std::string& path) : path_(path), unfinished_(path + ".XXXXXX") {}

  const std::string path_;
  std::string unfinished_;
  Fd file_;
  uint64_t bytes_ = 0;
};

class FileSource final : public meta::BackupSource {
 public:
  explicit FileSource(std::string path) : path_(std::move(path)) {}

  Task<absl::StatusOr<std::string>> Read() override;

 private:
  const std::string path_;
  Fd file_;
  uint64_t offset_ = 0;
};

}  // namespace redfs
