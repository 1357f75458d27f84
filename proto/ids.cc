#include "proto/ids.h"

#include <fmt/core.h>

namespace redfs {

std::string ToString(GroupId id) { return fmt::format("{:016x}-{:x}", id.origin, id.serial); }

std::string ToString(ShardId id) { return ToString(GroupId{id.origin, id.serial}); }

std::string ToString(DeviceId id) { return fmt::format("{:016x}", Raw(id)); }

}  // namespace redfs
