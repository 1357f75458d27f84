#include "server/store/nvme_format.h"

#include <endian.h>
#include <isa-l/crc.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace redfs::store {
namespace {

using Tag = std::array<uint64_t, 3>;

struct Crc16Guard {
  uint16_t crc;
  uint16_t application_tag;
  uint32_t block;
};

Tag TagOf(const PageOwner& owner) {
  return {htobe64(owner.shard.origin), htobe64(owner.shard.serial), htobe64(owner.page)};
}

size_t TagOffset(const NvmeFormat& format) { return format.guard_first ? format.guard_bytes() : 0; }

uint16_t ExtendCrc16(uint16_t crc, std::string_view bytes) {
  return crc16_t10dif(crc, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
}

}  // namespace

uint32_t NvmeFormat::guard_bytes() const {
  if (guard == Guard::kNone) return 0;
  return guard == Guard::kCrc16 ? sizeof(Crc16Guard) : 16;
}

uint32_t NvmeFormat::page_metadata_bytes() const {
  // A drive that makes all of the metadata keeps it to itself.
  if (guard == Guard::kByDrive && metadata_bytes == guard_bytes()) return 0;
  return metadata_bytes * blocks_per_page();
}

bool NvmeFormat::has_tags() const { return metadata_bytes >= guard_bytes() + sizeof(Tag); }

void NvmeFormat::Describe(uint64_t device_page, std::string_view page, const PageOwner& owner,
                          std::span<char> metadata) const {
  REDFS_CHECK(page.size() == kPageBytes && metadata.size() == page_metadata_bytes());
  std::ranges::fill(metadata, 0);
  if (has_tags()) std::memcpy(&metadata[TagOffset(*this)], TagOf(owner).data(), sizeof(Tag));
  if (guard != Guard::kCrc16) return;
  // The CRC covers the block and the metadata that comes before it.
  const size_t covered = guard_first ? 0 : metadata_bytes - sizeof(Crc16Guard);
  for (uint32_t i = 0; i < blocks_per_page(); ++i) {
    char* const area = &metadata[size_t{i} * metadata_bytes];
    const uint16_t crc = ExtendCrc16(
        ExtendCrc16(0, page.substr(size_t{i} * block_bytes, block_bytes)), {area, covered});
    const Crc16Guard made{htobe16(crc), 0, htobe32((device_page * blocks_per_page()) + i)};
    std::memcpy(area + covered, &made, sizeof made);
  }
}

bool NvmeFormat::Matches(std::string_view metadata, const PageOwner& owner) const {
  return !has_tags() ||
         std::memcmp(&metadata[TagOffset(*this)], TagOf(owner).data(), sizeof(Tag)) == 0;
}

}  // namespace redfs::store
