#include "server/store/space.h"

#include "base/log.h"
#include "base/metrics.h"
#include "server/store/format.h"

namespace redfs::store {
namespace {

constexpr uint64_t kGrowthPages = 64 * kMiB / kPageBytes;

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

Task<absl::StatusOr<Extents>> Space::Allocate(ShardId shard, uint64_t pages_before,
                                              uint64_t pages) {
  absl::Status growth;
  while (growth.ok() && !allocator_.HasRoom(shard, pages)) {
    growth = co_await Grow(kGrowthPages);
    // A host that is nearly full may still have room for a small step.
    if (!growth.ok()) growth = co_await Grow(Allocator::kLongRunPages);
  }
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

Task<absl::Status> Space::Grow(uint64_t pages) {
  const Mutex::Guard guard = co_await resizing_.Lock();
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
    if (!co_await trimmer_.Sleep(trim_period_)) break;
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
