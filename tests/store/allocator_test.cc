#include "server/store/allocator.h"

#include <algorithm>
#include <map>
#include <random>

#include "server/store/format.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

// Appends `pages` to the shard's record. Returns false if there is no room.
bool Grow(Allocator& allocator, ShardId shard, ShardRecord& record, uint64_t pages) {
  const std::optional<Extents> extents = allocator.Allocate(shard, record.pages(), pages);
  if (!extents) return false;
  for (const Extent& extent : *extents) record.AddExtent(extent);
  record.length += pages * kPageBytes;
  return true;
}

// Whether every page lies in `data`, belongs to one shard, and is counted.
bool AreApart(const std::map<ShardId, ShardRecord>& shards, Extent data, uint64_t used_pages) {
  std::vector<Extent> extents;
  for (const auto& [id, record] : shards) {
    extents.insert(extents.end(), record.extents.begin(), record.extents.end());
  }
  std::ranges::sort(extents, {}, &Extent::first);
  uint64_t next = data.first;
  for (const Extent& extent : extents) {
    if (extent.first < next) return false;
    next = extent.end();
    used_pages -= extent.pages;
  }
  return next <= data.end() && used_pages == 0;
}

TEST_CASE("the allocator hands out each page once, and all of them") {
  const uint64_t seed = GENERATE(range(1, 9));
  CAPTURE(seed);
  std::mt19937_64 random(seed);
  const Extent data{100, 5000};
  Allocator allocator(data, data.end());
  std::map<ShardId, ShardRecord> shards;
  uint64_t used = 0;
  for (int step = 0; step < 1500; ++step) {
    const ShardId id{1, random() % (seed % 2 == 0 ? 20 : 600)};
    const uint64_t choice = random() % 100;
    if (choice < 20) {
      allocator.CloseWindow(id);
      for (const Extent& extent : shards[id].extents) allocator.Free(extent);
      used -= shards[id].pages();
      shards.erase(id);
    } else if (choice == 20) {
      allocator.EndPeriod();
      allocator.AddBare(allocator.TakeSurplus(1000));
      for (Extent bare; (bare = allocator.TakeBare(300)).pages > 0;) allocator.AddReady(bare);
    } else {
      const uint64_t pages = 1 + random() % (seed % 2 == 0 ? 200 : 8);
      const bool fits = used + pages <= data.pages;
      REQUIRE(Grow(allocator, id, shards[id], pages) == fits);
      if (fits) used += pages;
    }
    REQUIRE(allocator.used_pages() == used);
    if (step % 20 == 0) REQUIRE(AreApart(shards, data, used));
  }
}

TEST_CASE("shards that grow side by side stay in a few extents") {
  const uint64_t pages = GENERATE(1, 64, 256);
  const Extent data{0, 1 << 20};
  Allocator allocator(data, data.end());
  std::map<ShardId, ShardRecord> shards;
  for (uint64_t length = 0; length < 4096; length += pages) {
    for (uint64_t serial = 0; serial < 8; ++serial) {
      Grow(allocator, {1, serial}, shards[{1, serial}], pages);
    }
  }
  CHECK(AreApart(shards, data, uint64_t{8} * 4096));
  for (const auto& [id, record] : shards) CHECK(record.extents.size() <= (pages == 1 ? 7 : 4));
}

TEST_CASE("freed pages are reused before a file grows, and trimmed only after lying idle") {
  Allocator allocator({0, 10'000}, /*backed_end=*/4096);
  ShardRecord first;
  REQUIRE(Grow(allocator, {1, 1}, first, 4096));
  CHECK_FALSE(allocator.HasRoom({1, 2}, 1));
  allocator.Free(first.extents[0]);
  CHECK(allocator.HasRoom({1, 2}, 4096));
  allocator.EndPeriod();
  CHECK(allocator.TakeSurplus(10'000).pages == 0);
  allocator.EndPeriod();
  CHECK(allocator.TakeSurplus(10'000) == Extent{0, 4096});
  CHECK_FALSE(allocator.MayHaveSurplus());
}

TEST_CASE("at start-up, overlapping shards are noticed, and pages past a file's end are not") {
  Allocator allocator({0, 1000}, /*backed_end=*/100);
  CHECK(allocator.MarkUsed({90, 20}));
  CHECK(allocator.MarkUsed({500, 20}));
  CHECK_FALSE(allocator.MarkUsed({109, 2}));
  CHECK_FALSE(allocator.MarkUsed({990, 20}));
  CHECK(allocator.used_pages() == 40);
}

}  // namespace
}  // namespace redfs::store
