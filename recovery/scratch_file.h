// Bytes that are appended and read back in bounded memory. What does not fit goes to a nameless
// file under $TMPDIR or /var/tmp, so nothing is left behind however the process ends.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "base/fd.h"
#include "base/status.h"
#include "base/units.h"

namespace redfs::recovery {

// The calls block. After an error, which status() keeps, reads give zeros.
class ScratchFile {
 public:
  // This many places can be read in turn without any being fetched twice.
  static constexpr size_t kReaders = 64;

  // Returns the offset of the bytes.
  uint64_t Append(std::string_view bytes);

  // REQUIRES: the range has been appended.
  void Read(uint64_t offset, std::span<char> destination);
  std::string Read(uint64_t offset, size_t size);

  uint64_t size() const { return spilled_bytes_ + tail_.size(); }
  const absl::Status& status() const { return status_; }

 private:
  void Spill();
  const std::string& Block(uint64_t index);
  void Fail(int error);

  Fd file_;
  uint64_t spilled_bytes_ = 0;  // A whole number of blocks.
  std::string tail_;
  absl::flat_hash_map<uint64_t, std::string> cache_;
  absl::Status status_;
};

}  // namespace redfs::recovery
