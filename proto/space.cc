#include "proto/space.h"

#include <map>
#include <numeric>
#include <string_view>

namespace redfs {
namespace {

constexpr uint64_t kLabelBytes = 1 * kMiB;  // A device's first MiB holds no shards.

using BytesByDomain = std::map<std::string_view, uint64_t>;

uint64_t Less(uint64_t bytes, uint64_t taken) { return bytes - std::min(bytes, taken); }

uint64_t DataBytesIn(const BytesByDomain& domains, const Geometry& geometry) {
  if (domains.size() <= geometry.m) return 0;
  const uint64_t width = std::min<uint64_t>(domains.size(), geometry.width());
  std::vector<uint64_t> sizes;
  for (const auto& [name, bytes] : domains) sizes.push_back(bytes);
  std::ranges::sort(sizes);
  // A domain holds one column of a stripe at most. One that could hold more is in every stripe.
  uint64_t sum = std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
  uint64_t columns = width;
  for (; sizes.back() > sum / columns; --columns) {
    sum -= sizes.back();
    sizes.pop_back();
  }
  return sum / columns * (width - geometry.m);
}

}  // namespace

void LimitCapacities(ClusterMap& map, bool may_use_reserve) {
  std::map<uint64_t, uint64_t> devices_on_disk;
  for (const DeviceInfo& device : map.devices) ++devices_on_disk[device.host_disk.id];
  for (DeviceInfo& device : map.devices) {
    uint64_t& capacity = device.capacity_bytes;
    capacity = Less(capacity, std::max(kLabelBytes, may_use_reserve ? 0 : ReserveBytes(capacity)));
    if (const HostDisk& disk = device.host_disk; disk.id != 0) {
      const uint64_t shared = Less(disk.free_bytes, may_use_reserve ? 0 : kHostReserveBytes);
      const uint64_t held = device.used_bytes + disk.spare_bytes;
      capacity = std::min(capacity, held + (shared / devices_on_disk[disk.id]));
    }
  }
}

UsableSpace UsableSpaceOf(ClusterMap map, bool may_use_reserve) {
  LimitCapacities(map, may_use_reserve);
  BytesByDomain total;
  BytesByDomain free;
  for (const DeviceInfo& device : map.devices) {
    if (device.draining || !device.failure.empty()) continue;
    total[device.failure_domain] += device.capacity_bytes;
    free[device.failure_domain] += Less(device.capacity_bytes, device.used_bytes);
  }
  return {DataBytesIn(total, map.geometry), DataBytesIn(free, map.geometry)};
}

}  // namespace redfs
