// Chooses the devices of a new group.
#pragma once

#include <functional>
#include <random>
#include <vector>

#include "base/status.h"
#include "proto/cluster_map.h"
#include "proto/policy.h"

namespace redfs {

struct Placement {
  Geometry geometry;
  std::vector<DeviceId> devices;  // One per column.
  bool narrow = false;            // k has shrunk.
};

enum class DeviceState : uint8_t { kUsable, kFull, kUnreachable };

// Picks devices of the policy's class in distinct failure domains, at random, weighted by free
// space, and in random order so that parity rotates. With too few domains in reach k shrinks, never
// m; with m or fewer the result is Unavailable. A lack of space is ENOSPC, never a narrower stripe.
absl::StatusOr<Placement> ChoosePlacement(const ClusterMap& map, const Policy& policy,
                                          const std::function<DeviceState(DeviceId)>& state_of,
                                          std::mt19937_64& random);

}  // namespace redfs
