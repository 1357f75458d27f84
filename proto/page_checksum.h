// The checksum that each 4 KiB page of a shard carries from its writer to its readers.
#pragma once

#include <cstdint>
#include <string_view>

#include "proto/ids.h"

namespace redfs {

// The CRC32C of the shard's id, the page's number and the page's bytes, so a page in the wrong
// place fails it too. A shard's last page is summed over the bytes that it has so far:
// ExtendCrc32c() carries its checksum on over bytes that are appended.
uint32_t PageChecksum(ShardId shard, uint64_t page_number, std::string_view bytes);

}  // namespace redfs
