// The erasure code and placement, with no servers.
#include <bit>
#include <set>

#include "ec/code.h"
#include "store_client/placement.h"
#include "tests/support/support.h"

namespace redfs::testing {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& units, const std::vector<uint32_t>& columns) {
  std::vector<char*> pointers;
  pointers.reserve(columns.size());
  for (const uint32_t column : columns) pointers.push_back(units[column].data());
  return pointers;
}

TEST_CASE("parity is pinned: row r, column c of the code is 1 / ((k + r) xor c)") {
  std::vector<std::string> units = {"\x01", "\x02", "\x03", "\x04", " ", " "};
  ColumnCoder::Encoder({4, 2}).Apply(1, Pointers(units, {0, 1, 2, 3}), Pointers(units, {4, 5}));
  CHECK(units[4] + units[5] == "\x48\x0F");
}

TEST_CASE("any k columns give back all the others") {
  const Geometry geometry = GENERATE(Geometry{4, 2}, Geometry{1, 2}, Geometry{8, 3});
  constexpr size_t kSize = 333;
  std::vector<std::string> units;
  std::vector<BufferList> data;
  std::vector<uint32_t> parity;
  for (uint32_t column = 0; column < geometry.width(); ++column) {
    // The data comes in pieces, and ends early.
    const Buffer bytes = Buffer::CopyOf(RandomBytes(kSize - (size_t{7} * column), column));
    units.emplace_back(bytes.view()).resize(kSize);
    if (column < geometry.k) {
      data.push_back({bytes.Slice(0, size_t{20} * column), bytes.From(size_t{20} * column)});
    } else {
      parity.push_back(column);
    }
  }
  ColumnCoder::Encoder(geometry).Apply(kSize, data, Pointers(units, parity));

  for (uint32_t mask = 0; mask < 1U << geometry.width(); ++mask) {
    if (std::popcount(mask) != static_cast<int>(geometry.m)) continue;
    std::vector<uint32_t> kept;
    std::vector<uint32_t> lost;
    std::vector<std::string> damaged = units;
    for (uint32_t column = 0; column < geometry.width(); ++column) {
      ((mask >> column) % 2 == 1 ? lost : kept).push_back(column);
    }
    for (const uint32_t column : lost) damaged[column].assign(kSize, 'x');
    ColumnCoder(geometry, kept, lost)
        .Apply(kSize, Pointers(damaged, kept), Pointers(damaged, lost));
    REQUIRE(damaged == units);
  }
}

TEST_CASE("placement spreads over domains, narrows for lost nodes and not for full ones") {
  // Devices 2d and 2d + 1 are in domain d, and the odd ones have three times the room.
  ClusterMap map;
  for (uint64_t i = 0; i < 12; ++i) {
    map.devices.push_back({.id = DeviceId{i},
                           .failure_domain = std::to_string(i / 2),
                           .capacity_bytes = 4 * kGiB,
                           .used_bytes = (i % 2 == 1 ? 1 : 3) * kGiB});
  }
  std::mt19937_64 random(1);
  const auto place = [&](uint64_t bad_domains, DeviceState state) {
    return ChoosePlacement(
        map, {},
        [&](DeviceId id) { return Raw(id) / 2 < bad_domains ? state : DeviceState::kUsable; },
        random);
  };

  int on_roomy = 0;
  std::set<uint64_t> parity_domains;
  for (int i = 0; i < 500; ++i) {
    const Placement placement = Must(place(0, DeviceState::kUsable));
    std::set<uint64_t> domains;
    for (const DeviceId device : placement.devices) {
      domains.insert(Raw(device) / 2);
      on_roomy += static_cast<int>(Raw(device) % 2);
    }
    REQUIRE(domains.size() == 6);
    parity_domains.insert(Raw(placement.devices.back()) / 2);
  }
  CHECK(on_roomy / 3000.0 == Approx(0.75).margin(0.04));
  CHECK(parity_domains.size() == 6);
  CHECK(Must(place(1, DeviceState::kUnreachable)).geometry == Geometry{3, 2});
  CHECK(Must(place(3, DeviceState::kUnreachable)).geometry == Geometry{1, 2});
  CHECK(absl::IsUnavailable(place(4, DeviceState::kUnreachable).status()));
  CHECK(ErrnoOf(place(1, DeviceState::kFull).status()) == ENOSPC);
}

}  // namespace
}  // namespace redfs::testing
