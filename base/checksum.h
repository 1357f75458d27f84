// CRC32C.
#pragma once

#include <cstdint>
#include <string_view>

namespace redfs {

// Feeds `bytes` to a CRC32C register, with no inversion before or after, so that
// ExtendCrc32c(ExtendCrc32c(seed, a), b) equals ExtendCrc32c(seed, a + b).
uint32_t ExtendCrc32c(uint32_t crc, std::string_view bytes);

}  // namespace redfs
