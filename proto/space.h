// How much of a cluster's space files can use.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/units.h"
#include "proto/cluster_map.h"

namespace redfs {

// The part of a device that only upkeep may fill, so that a full cluster can compact and repair.
constexpr uint64_t ReserveBytes(uint64_t capacity_bytes) {
  constexpr uint64_t kColumnOfGroup = 16 * kMiB;
  return std::max(capacity_bytes / 32, std::min(kColumnOfGroup, capacity_bytes / 16));
}

// The same, of the disk under devices that are files.
inline constexpr uint64_t kHostReserveBytes = 96 * kMiB;

// Lowers each device's capacity to what can be filled of it. Devices on one disk share its room.
void LimitCapacities(ClusterMap& map, bool may_use_reserve);

// In bytes of file data, which is to say without parity.
struct UsableSpace {
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
};

// For the cluster's own stripe shape. A stripe needs room in as many failure domains as it is wide,
// so space that larger domains have no partners for does not count. Nodes that are down do.
UsableSpace UsableSpaceOf(ClusterMap map, bool may_use_reserve = false);

}  // namespace redfs
