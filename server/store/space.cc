#include "server/store/space.h"

#include <algorithm>

#include "base/log.h"
#include "base/metrics.h"
#include "proto/space.h"
#include "server/store/format.h"

namespace redfs::store {
namespace {

constexpr uint64_t kGrowthPages = 64 * kMiB / kPageBytes;

// Steps shrink as the host fills, so that devices that share it neither hoard nor overdraw it.
constexpr uint64_t kStepsOfHostRoom = 64;

// Bounds how long one trim holds up the device's other IO.
constexpr uint64_t kMaxTrimPages = 256 * kMiB / kPageBytes;

Counter trims("store_trims_total");

}  // namespace

Space::Space(Device& device, Duration trim_period)
    : device_(device),
      trim_period_(trim_period),
      allocator_({kFirstDataPage, device.capacity_pages() - kFirstDataPage},
                 device.backed_pages()) {}

absl::Status Space::MarkUsed(Extent extent) {
  if (extent.end() > device_.capacity_pages()) {
    return absl::FailedPreconditionError(
        "it holds data beyond the capacity that it was given; give it its old capacity again");
  }
  return allocator_.MarkUsed(extent) ? absl::OkStatus() : DamagedIndexError("two shards overlap");
}

Task<absl::StatusOr<Extents>> Space::Allocate(ShardId shard, uint64_t pages_before, uint64_t pages,
                                              bool may_use_reserve) {
  const uint64_t capacity_bytes = device_.capacity_pages() * kPageBytes;
  if (!may_use_reserve &&
      used_bytes() + (pages * kPageBytes) > capacity_bytes - ReserveBytes(capacity_bytes)) {
    co_return NoSpaceError("the device is full");
  }
  absl::Status growth;
  while (growth.ok() && !allocator_.HasRoom(shard, pages)) growth = co_await Grow(may_use_reserve);
  std::optional<Extents> extents = allocator_.Allocate(shard, pages_before, pages);
  StartTrimming();
  if (!extents) co_return growth;
  co_return *std::move(extents);
}

void Space::Free(ShardId shard, const Extents& extents) {
  allocator_.CloseWindow(shard);
  for (const Extent& extent : extents) allocator_.Free(extent);
  StartTrimming();
}

HostDisk Space::host_disk() const {
  HostDisk disk = device_.host_disk();
  if (disk.id != 0) disk.spare_bytes = allocator_.spare_pages() * kPageBytes;
  return disk;
}

Task<absl::Status> Space::Grow(bool may_use_reserve) {
  const Mutex::Guard guard = co_await resizing_.Lock();
  uint64_t pages = kGrowthPages;
  if (const HostDisk disk = device_.host_disk(); disk.id != 0) {
    const uint64_t kept = std::min(disk.free_bytes, may_use_reserve ? 0 : kHostReserveBytes);
    const uint64_t room = (disk.free_bytes - kept) / kPageBytes;
    if (room < Allocator::kLongRunPages)
      co_return NoSpaceError("the disk under the device is full");
    pages = std::clamp(RoundDown(room / kStepsOfHostRoom, Allocator::kLongRunPages),
                       Allocator::kLongRunPages, kGrowthPages);
  }
  const Extent extent = allocator_.TakeBare(pages);
  if (extent.pages == 0) co_return NoSpaceError("the device is full");
  absl::Status status = co_await device_.Provision(extent);
  if (status.ok()) {
    allocator_.AddReady(extent);
  } else {
    allocator_.AddBare(extent);
  }
  co_return status;
}

void Space::StartTrimming() {
  if (trimmer_.size() == 0 && !trimmer_.stopping()) trimmer_.Spawn(TrimWhileNeeded());
}

Task<> Space::TrimWhileNeeded() {
  while (allocator_.MayHaveSurplus()) {
    const bool running = co_await trimmer_.Sleep(trim_period_);
    if (!running) break;
    allocator_.EndPeriod();
    while (!trimmer_.stopping()) {
      const Mutex::Guard guard = co_await resizing_.Lock();
      const Extent extent = allocator_.TakeSurplus(kMaxTrimPages);
      if (extent.pages == 0) break;
      const absl::Status status = co_await device_.Trim(extent);
      if (!status.ok()) LogWarning("{}", status);
      allocator_.AddBare(extent);
      trims.Add();
    }
  }
}

}  // namespace redfs::store
