#include "store_client/placement.h"

#include <algorithm>
#include <set>
#include <string_view>

namespace redfs {

absl::StatusOr<Placement> ChoosePlacement(const ClusterMap& map, const Policy& policy,
                                          const std::function<DeviceState(DeviceId)>& state_of,
                                          std::mt19937_64& random) {
  // Each device draws a waiting time whose rate is its free space, and the shortest win.
  std::vector<std::pair<double, const DeviceInfo*>> draws;
  std::set<std::string_view> domains;
  for (const DeviceInfo& device : map.devices) {
    if (!policy.Admits(device.device_class)) continue;
    const DeviceState state = state_of(device.id);
    if (state == DeviceState::kUnreachable || device.draining || !device.failure.empty()) continue;
    domains.insert(device.failure_domain);
    if (state == DeviceState::kFull || device.used_bytes >= device.capacity_bytes) continue;
    const auto free_bytes = static_cast<double>(device.capacity_bytes - device.used_bytes);
    draws.emplace_back(std::exponential_distribution(free_bytes)(random), &device);
  }
  std::ranges::sort(draws);

  Placement placement{policy.GeometryOr(map.geometry)};
  Geometry& geometry = placement.geometry;
  if (domains.size() <= geometry.m) {
    return absl::UnavailableError(
        fmt::format("only {} failure domains are in reach, and writing needs {}", domains.size(),
                    geometry.m + 1));
  }
  placement.narrow = domains.size() < geometry.width();
  geometry.k = std::min<uint32_t>(geometry.k, domains.size() - geometry.m);
  for (const auto& [time, device] : draws) {
    if (domains.erase(device->failure_domain) == 0) continue;
    placement.devices.push_back(device->id);
    if (placement.devices.size() == geometry.width()) {
      std::ranges::shuffle(placement.devices, random);
      return placement;
    }
  }
  return ErrnoError(ENOSPC, "too many data nodes are full");
}

}  // namespace redfs
