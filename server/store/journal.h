// The file in which an index's changes become durable. docs/formats.md specifies it.
//
// It is filled from its start, lap after lap, so a commit is one write over blocks that the file
// already has, and one flush. Each lap has a random id, which tells its records from older ones.
#pragma once

#include <cstdint>
#include <string>

#include "base/fd.h"
#include "server/store/index.h"

namespace redfs::store {

// Every call blocks. One thread at a time.
class Journal {
 public:
  enum class Lap : uint64_t {};

  static absl::StatusOr<Journal> Open(const std::string& path, IndexMode mode,
                                      uint64_t capacity_bytes);

  // The lap's changes, in order. A last record that a power cut tore is left out; damage to any
  // other is DataLoss.
  absl::StatusOr<IndexBatch> Read(Lap lap) const;

  // Gives up all the records. REQUIRES: `lap` is new, and durably known to the next reader.
  void Begin(Lap lap);

  bool HasRoom(const IndexBatch& batch) const;

  // REQUIRES: a lap has begun and has room, and no append to it has failed.
  absl::Status Append(const IndexBatch& batch);

 private:
  Journal(std::string path, Fd file, uint64_t file_bytes, uint64_t capacity_bytes)
      : path_(std::move(path)),
        file_(std::move(file)),
        file_bytes_(file_bytes),
        capacity_bytes_(capacity_bytes) {}

  std::string path_;
  Fd file_;
  uint64_t file_bytes_;
  uint64_t capacity_bytes_;
  Lap lap_{};
  uint64_t end_ = 0;
};

}  // namespace redfs::store
