#include "base/checksum.h"

#include <isa-l/crc.h>

#include <climits>

#include "base/check.h"

namespace redfs {

uint32_t ExtendCrc32c(uint32_t crc, std::string_view bytes) {
  REDFS_CHECK(bytes.size() <= INT_MAX);
  if (bytes.empty()) return crc;
  auto* data = reinterpret_cast<unsigned char*>(const_cast<char*>(bytes.data()));
  return crc32_iscsi(data, static_cast<int>(bytes.size()), crc);
}

}  // namespace redfs
