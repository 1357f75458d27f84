// A metadata server's folder. It holds the embedded store, or else a note that the metadata is in
// PostgreSQL, so that a slip in the configuration does not serve an old or an empty file system.
#pragma once

#include <cstdint>
#include <string>

#include "base/fd.h"
#include "base/status.h"

namespace redfs::meta {

class StateDirectory {
 public:
  explicit StateDirectory(std::string path) : path_(std::move(path)) {}

  // Makes the folder, and keeps other processes out for as long as this object lives. Returns a
  // number, not zero, that only those who hold this lock ever get.
  absl::StatusOr<uint64_t> Lock();

  std::string embedded_store() const { return path_ + "/db"; }
  std::string database_note() const { return path_ + "/uses-postgresql"; }

  bool UsesDatabase() const;
  absl::Status SetUsesDatabase(bool uses) const;

  // Refuses if this server has served before.
  absl::Status CheckUnused() const;

 private:
  std::string path_;
  Fd lock_;
};

}  // namespace redfs::meta
