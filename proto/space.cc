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

UsableSpace UsableSpaceOf(const ClusterMap& map) {
  std::map<uint64_t, uint64_t> devices_on_disk;
  for (const DeviceInfo& device : map.devices) ++devices_on_disk[device.host_disk.id];

  BytesByDomain total;
  BytesByDomain free;
  BytesByDomain free_for_upkeep;
  for (const DeviceInfo& device : map.devices) {
    if (device.draining || !device.failure.empty()) continue;
    const uint64_t capacity = device.capacity_bytes;
    uint64_t for_upkeep = Less(capacity, kLabelBytes);
    uint64_t for_files = std::min(for_upkeep, capacity - ReserveBytes(capacity));
    if (const HostDisk& disk = device.host_disk; disk.id != 0) {
      const uint64_t held = device.used_bytes + disk.spare_bytes;
      const uint64_t sharers = devices_on_disk[disk.id];
      for_upkeep = std::min(for_upkeep, held + (disk.free_bytes / sharers));
      for_files = std::min(for_files, held + (Less(disk.free_bytes, kHostReserveBytes) / sharers));
    }
    total[device.failure_domain] += for_files;
    free[device.failure_domain] += Less(for_files, device.used_bytes);
    free_for_upkeep[device.failure_domain] += Less(for_upkeep, device.used_bytes);
  }
  return {DataBytesIn(total, map.geometry), DataBytesIn(free, map.geometry),
          DataBytesIn(free_for_upkeep, map.geometry)};
}

}  // namespace redfs
