#include "proto/page_checksum.h"

#include <array>
#include <bit>

#include "base/checksum.h"

namespace redfs {

uint32_t PageChecksum(ShardId shard, uint64_t page_number, std::string_view bytes) {
  static_assert(std::endian::native == std::endian::little);
  const std::array<uint64_t, 3> place = {shard.origin, shard.serial, page_number};
  const uint32_t seed =
      ExtendCrc32c(UINT32_MAX, {reinterpret_cast<const char*>(place.data()), sizeof place});
  return ExtendCrc32c(seed, bytes);
}

}  // namespace redfs
