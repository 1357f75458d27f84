// What goes into the metadata area of an NVMe namespace's blocks. docs/formats.md specifies it.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "server/store/device.h"

namespace redfs::store {

// How a namespace is formatted. Its metadata travels in a buffer of its own.
struct NvmeFormat {
  // Protection information: a check of each block's bytes and address, which the drive verifies.
  enum class Guard : uint8_t {
    kNone,
    kCrc16,    // 8 bytes, made here, so the check covers the way to the drive too.
    kByDrive,  // 16 bytes with a longer CRC, which the drive makes itself.
  };

  uint32_t block_bytes = kPageBytes;
  uint32_t metadata_bytes = 0;  // For each block.
  Guard guard = Guard::kNone;
  bool guard_first = false;     // It starts the metadata area. Otherwise it ends it.
  bool checks_address = false;  // Protection types 1 and 2.

  uint32_t blocks_per_page() const { return kPageBytes / block_bytes; }
  uint32_t guard_bytes() const;
  // The bytes of metadata that a command moves for each page.
  uint32_t page_metadata_bytes() const;
  // Whether pages have room to say whose they are.
  bool has_tags() const;

  // Fills in the metadata of one page, which goes to `device_page`.
  void Describe(uint64_t device_page, std::string_view page, const PageOwner& owner,
                std::span<char> metadata) const;

  // Whether a page with this metadata can be the owner's. The lifetime does not count.
  bool Matches(std::string_view metadata, const PageOwner& owner) const;
};

}  // namespace redfs::store
