#include "recovery/sorted_list.h"

#include <random>

#include "tests/support/support.h"

namespace redfs::recovery {
namespace {

using testing::Must;

TEST_CASE("a sorted list agrees with std::sort, in memory and through several merges on disk") {
  struct Wide {
    uint64_t key = 0;
    std::array<uint64_t, 24> padding{};  // So that records straddle blocks, and soon spill.

    bool operator==(const Wide& other) const { return key == other.key; }
    auto operator<=>(const Wide& other) const { return key <=> other.key; }
  };
  const auto [count, run] = GENERATE(table<size_t, size_t>(
      {{0, 4}, {1, 4}, {4, 4}, {5, 4}, {256, 4}, {257, 4}, {12'000, 2}, {30'000, 7'000}}));
  CAPTURE(count, run);
  std::mt19937_64 random(count);
  SortedList<Wide> list(run);
  std::vector<uint64_t> model(count);
  for (uint64_t& key : model) {
    key = random() % (count + 1);
    list.Add({key});
  }
  Must(list.Sort());
  std::ranges::sort(model);

  std::vector<uint64_t> sorted;
  for (uint64_t i = 0; i < list.size(); ++i) sorted.push_back(list[i].key);
  REQUIRE(sorted == model);
  for (int i = 0; i < 100; ++i) {
    const uint64_t key = random() % (count + 2);
    const uint64_t expected = std::ranges::lower_bound(model, key) - model.begin();
    REQUIRE(list.LowerBound({key}) == expected);
  }
  Must(list.status());
}

}  // namespace
}  // namespace redfs::recovery
