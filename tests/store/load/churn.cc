// Ages an allocator: sixteen writers at a time, while shards are deleted at random to make room.
#include <array>
#include <cmath>
#include <random>

#include "server/store/allocator.h"
#include "server/store/format.h"
#include "tests/store/load/load.h"

namespace redfs::store::load {
namespace {

constexpr uint64_t kDevicePages = 64 * kGiB / kPageBytes;
constexpr uint64_t kTimesRewritten = 8;
constexpr uint64_t kAppendPages = 256 * kKiB / kPageBytes;
constexpr uint64_t kFullShardPages = 16 * kMiB / kPageBytes;

struct Growing {
  ShardId id;
  uint64_t pages_left = 0;
  ShardRecord record;
};

// One shard in twenty is a large file's, which makes two thirds of the bytes. The others are from
// 4 KiB to 4 MiB, evenly on a logarithmic scale.
uint64_t DrawPages(std::mt19937_64& random) {
  if (random() % 20 == 0) return kFullShardPages;
  return std::lround(std::exp2(std::uniform_real_distribution(0.0, 10.0)(random)));
}

}  // namespace

Task<absl::StatusOr<Figures>> Churn(Settings settings) {
  const uint64_t limit = kDevicePages * settings["percent"] / 100;
  Allocator allocator({0, kDevicePages}, kDevicePages);
  std::mt19937_64 random(1);
  std::array<Growing, 16> writers;
  std::vector<Growing> finished;
  uint64_t appends = 0;
  const Instant start = Clock::now();
  for (uint64_t written = 0; written < kTimesRewritten * kDevicePages; ++appends) {
    Growing& writer = writers[random() % writers.size()];
    if (writer.pages_left == 0) {
      writer.id = {1, appends};
      writer.pages_left = DrawPages(random);
      writer.record.length = 0;
      writer.record.extents.clear();
    }
    const uint64_t pages = std::min(writer.pages_left, kAppendPages);
    while (allocator.used_pages() + pages > limit) {
      std::swap(finished[random() % finished.size()], finished.back());
      allocator.CloseWindow(finished.back().id);
      for (const Extent& extent : finished.back().record.extents) allocator.Free(extent);
      finished.pop_back();
    }
    const auto extents = allocator.Allocate(writer.id, writer.record.pages(), pages);
    if (!extents) co_return absl::InternalError("the allocator refused pages that it had");
    for (const Extent& extent : *extents) writer.record.AddExtent(extent);
    writer.record.length += pages * kPageBytes;
    written += pages;
    if ((writer.pages_left -= pages) == 0) finished.push_back(writer);
  }
  Figures figures;
  figures["us_per_append"] = 1e6 * Seconds(Clock::now() - start) / appends;

  // How many device reads a read of 128 KiB takes, over all the bytes.
  constexpr uint64_t kReadPages = 128 * kKiB / kPageBytes;
  double extents = 0;
  double reads = 0;
  double pieces = 0;
  for (const Growing& shard : finished) {
    extents += shard.record.extents.size();
    for (uint64_t page = 0; page < shard.record.pages(); page += kReadPages, ++reads) {
      pieces += shard.record.Locate(page, std::min(kReadPages, shard.record.pages() - page)).size();
    }
  }
  figures["extents_per_shard"] = extents / finished.size();
  figures["pieces_per_read"] = pieces / reads;
  co_return figures;
}

}  // namespace redfs::store::load
