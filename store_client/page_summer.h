// Page checksums over bytes that come in pieces of any size.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/checksum.h"
#include "base/units.h"
#include "proto/page_checksum.h"

namespace redfs {

class PageSummer {
 public:
  // REQUIRES: `offset`, where in the shard the first piece starts, begins a page.
  PageSummer(ShardId shard, uint64_t offset) : shard_(shard), offset_(offset) {}

  void Add(std::string_view bytes) {
    while (!bytes.empty()) {
      const uint64_t filled = offset_ % kPageBytes;
      const std::string_view part = bytes.substr(0, kPageBytes - filled);
      if (filled == 0) {
        checksums_.push_back(PageChecksum(shard_, offset_ / kPageBytes, part));
      } else {
        checksums_.back() = ExtendCrc32c(checksums_.back(), part);
      }
      offset_ += part.size();
      bytes.remove_prefix(part.size());
    }
  }

  const std::vector<uint32_t>& checksums() const { return checksums_; }

 private:
  ShardId shard_;
  uint64_t offset_;
  std::vector<uint32_t> checksums_;
};

}  // namespace redfs
