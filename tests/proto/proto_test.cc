#include <rapidcheck.h>

#include <array>
#include <optional>

#include "proto/extent_map.h"
#include "proto/group.h"
#include "proto/page_checksum.h"
#include "tests/support/support.h"

namespace redfs::testing {
namespace {

constexpr uint64_t kModelBytes = 48;

// For each byte: its group's serial and its position, if an extent covers it.
using Model = std::array<std::optional<std::pair<uint64_t, uint64_t>>, kModelBytes>;

void Paint(Model& model, const Extent& extent) {
  for (uint64_t i = 0; i < extent.length; ++i) {
    model.at(extent.offset + i) = {extent.group.serial, extent.is_hole() ? 0 : extent.position + i};
  }
}

uint64_t Pick(uint64_t from, uint64_t to) {
  return *rc::gen::resize(100, rc::gen::inRange(from, to));
}

void CheckExtentMapAgainstModel() {
  ExtentMap map;
  Model model;
  for (uint64_t steps = Pick(1, 30); steps > 0; --steps) {
    const uint64_t from = Pick(0, kModelBytes);
    const uint64_t to = Pick(from, kModelBytes) + 1;
    const uint64_t serial = Pick(0, 4);
    if (serial == 3) {
      map.Erase(from, to);
      std::fill(&model.at(from), &model.at(from) + (to - from), std::nullopt);
    } else {
      const Extent extent{from, to - from, {0, serial}, serial == 0 ? 0 : from + Pick(0, 2)};
      map.Insert(extent);
      Paint(model, extent);
    }
  }
  const uint64_t cut = Pick(0, kModelBytes);
  Model found;
  for (const Extent& extent : map.Find(0, cut)) Paint(found, extent);
  for (const Extent& extent : map.Find(cut, kModelBytes)) Paint(found, extent);
  RC_ASSERT(static_cast<bool>(found == model));

  size_t runs = 0;
  for (uint64_t i = 0; i < kModelBytes; ++i) {
    auto continued = i > 0 ? model.at(i - 1) : std::nullopt;
    if (continued && continued->first != 0) ++continued->second;
    if (model.at(i) && model.at(i) != continued) ++runs;
  }
  RC_ASSERT(map.size() == runs);
}

TEST_CASE("an extent map agrees with an array, and is as short as it can be") {
  CHECK(rc::check(CheckExtentMapAgainstModel));
}

TEST_CASE("a page's checksum is pinned, and depends on its place") {
  CHECK(PageChecksum({1, 2}, 3, "page") == 0x2F775857);
  CHECK(PageChecksum({1, 2}, 4, "page") != PageChecksum({1, 2}, 3, "page"));
  CHECK(PageChecksum({1, 3}, 3, "page") != PageChecksum({1, 2}, 3, "page"));
}

TEST_CASE("a short stripe stores its data unpadded") {
  Group group{.id = {1, 32}, .devices = std::vector<DeviceId>(6), .length = 100 * kKiB};
  std::vector<uint64_t> kib(6);
  for (uint32_t column = 0; column < 6; ++column) kib[column] = group.ColumnBytes(column) / kKiB;
  CHECK(kib == std::vector<uint64_t>{28, 28, 28, 16, 28, 28});
  CHECK(group.Validate().ok());
  group.length = 256 * kKiB;
  CHECK_FALSE(group.Validate().ok());
}

}  // namespace
}  // namespace redfs::testing
