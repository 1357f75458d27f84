// The transactions that move extents and punch large holes, against a model, with no data nodes.
#include <map>
#include <random>

#include "proto/meta_wire.h"
#include "server/meta/chores.h"
#include "server/meta/file_table.h"
#include "server/meta/keys.h"
#include "server/meta/move_plan.h"
#include "server/meta/rocks_store.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

using namespace meta;  // NOLINT(google-build-using-namespace)

constexpr InodeId kFile{7};

// The file is made of cells, and a number stands for the bytes of each: 0 for zeros.
constexpr uint64_t kCell = 64 * kKiB;
using Cells = std::vector<uint64_t>;

class StoredFile {
 protected:
  wire::FileRecord Commit(const FileDelta& delta) {
    wire::CommitRequest request = ToWire(delta);
    request.set_inode(Raw(kFile));
    request.set_epoch(Raw(kFirstEpoch));
    request.set_sequence(++commits);
    return Must(Await(Transact(*store, CommitFile, MountId{1}, request, freed))).file();
  }

  std::vector<Extent> Extents() {
    std::vector<Extent> extents;
    for (uint64_t offset = 0; offset < kMaxFileBytes;) {
      const LayoutRange range =
          Must(FromWire(Must(Await(Transact(*store, ReadLayout, kFile, offset)))));
      extents.insert(extents.end(), range.extents.begin(), range.extents.end());
      offset = range.end;
    }
    return extents;
  }

  Group NewGroup(Cells cells) {
    Group group = MakeGroup(made_groups.size() + 1, cells.size() * kCell, /*closed=*/true);
    made_groups[group.id] = std::move(cells);
    return group;
  }

  Cells CellsOf(const Extent& extent) const {
    const auto first = made_groups.at(extent.group).begin() + (extent.position / kCell);
    return {first, first + (extent.length / kCell)};
  }

  Copy CopyOf(const MovePlan& plan) {
    Cells cells;
    Copy copy;
    for (const Extent& source : plan.extents) {
      copy.extents.push_back({source.offset, source.length, {}, cells.size() * kCell});
      for (const uint64_t cell : CellsOf(source)) cells.push_back(cell);
    }
    copy.groups = {NewGroup(std::move(cells))};
    for (Extent& target : copy.extents) target.group = copy.groups[0].id;
    return copy;
  }

  MovePlan PlanWalk(const wire::BlockRange& blocks) {
    const Selection selection{IsWasteful, /*defragment=*/true};
    return Must(Await(PlanMove(*store, kFile, blocks, selection)));
  }

  uint64_t Move(const MovePlan& plan, const Copy& copy) {
    return Must(Await(Transact(*store, MoveExtents, kFile, plan.extents, copy, freed)));
  }

  wire::FileRecord Record() { return Must(Await(Transact(*store, ReadFile, kFile))); }
  uint64_t Count(const KeyRange& range) { return Must(Await(CountKeys(*store, range))); }

  // Also checks that the stored groups are those that extents name, with the right counts.
  Cells Contents() {
    Cells cells(Record().size() / kCell);
    std::map<GroupId, uint64_t> named;
    for (const Extent& extent : Extents()) {
      std::ranges::copy(CellsOf(extent), cells.begin() + (extent.offset / kCell));
      named[extent.group] += extent.length;
    }
    std::map<GroupId, uint64_t> counted;
    Must(Await(ForEachGroup(*store, kFile, [&](const wire::GroupRecord& record) {
      counted[IdFromWire<GroupId>(record.group().id())] = record.live_bytes();
    })));
    REQUIRE(counted == named);
    return cells;
  }

  Loop& loop = TestLoop();
  TempDirectory directory;
  std::unique_ptr<KvStore> store = Must(OpenRocksStore(directory.path() + "/db", 32 * kMiB));
  DeviceSet freed;
  uint64_t commits = 0;
  std::map<GroupId, Cells> made_groups;  // Every one that was ever made.
};

TEST_CASE_METHOD(StoredFile, "a move repoints only what has not changed since it was planned",
                 "[rocksdb]") {
  std::mt19937_64 random(PickSeed());
  constexpr uint64_t kCells = 3 * kBlockBytes / kCell;
  Cells model;
  uint64_t last_value = 0;
  std::vector<std::pair<MovePlan, Copy>> in_flight;
  uint64_t overtaken = 0;
  for (int step = 0; step < 400 || overtaken == 0; ++step) {
    const uint64_t action = random() % 12;
    const uint64_t first = random() % kCells;
    const uint64_t count = 1 + (random() % (random() % 4 == 0 ? 80 : 3));
    CAPTURE(step, action, first, count);
    if (action < 6) {
      Cells cells(count);
      for (uint64_t& cell : cells) cell = ++last_value;
      model.resize(std::max(model.size(), first + count));
      std::ranges::copy(cells, model.begin() + first);
      const Group group = NewGroup(std::move(cells));
      Commit({.size = model.size() * kCell,
              .extents = {{first * kCell, count * kCell, group.id, 0}},
              .groups = {group}});
    } else if (action == 6 && random() % 3 == 0) {
      model.resize(first);
      Commit({.size = first * kCell});
    } else if (action == 7 && first + count <= model.size()) {
      std::fill_n(model.begin() + first, count, 0);
      Commit({.size = model.size() * kCell,
              .extents = {Extent::Hole(first * kCell, (first + count) * kCell)}});
    } else if (action == 8 || action == 9) {
      MovePlan plan = PlanWalk(BlockRangeOf(random() % 3, kMaxBlocks));
      if (!plan.extents.empty()) in_flight.emplace_back(plan, CopyOf(plan));
    } else if (action > 9 && !in_flight.empty()) {
      std::swap(in_flight[random() % in_flight.size()], in_flight.back());
      const auto [plan, copy] = std::move(in_flight.back());
      in_flight.pop_back();
      const uint64_t version = Record().version();
      overtaken += plan.bytes - Move(plan, copy);
      REQUIRE(Record().version() == version);
    }
    REQUIRE(Contents() == model);
  }

  // All that is worth moving lies in the range that the commits have queued, and moving it ends.
  for (int walk = 0; true; ++walk) {
    REQUIRE(walk < 5);
    const MovePlan plan = PlanWalk(Record().untidy());
    REQUIRE(plan.extents == PlanWalk(BlockRangeOf(0, kMaxBlocks)).extents);
    if (plan.extents.empty()) break;
    CHECK(Move(plan, CopyOf(plan)) == plan.bytes);
  }
  CHECK(Contents() == model);

  // A move that ends after the file has been deleted leaves no record, and no shard.
  CHECK(Count(keys::Chores(kUntidyQueue)) == 1);
  for (Purge purge = Purge::Of(kFile); !purge.done;) {
    purge = Must(Await(Transact(*store, PurgeSome, purge, freed)));
  }
  for (const auto& [plan, copy] : in_flight) CHECK(Move(plan, copy) == 0);
  CHECK(Count(keys::AllDeadShards()) == 3 * made_groups.size());
  CHECK(Count({"A", "Z"}) == 3 * made_groups.size());
}

TEST_CASE_METHOD(StoredFile, "a huge punch is seen whole at once, and carried out in steps",
                 "[rocksdb]") {
  constexpr uint64_t kSize = 1024 * kBlockBytes;
  constexpr uint64_t kEnd = kSize - kBlockBytes - 7;
  const FileDelta whole = WholeFile(1, kSize);
  Commit(whole);
  const Extent& all = whole.extents[0];
  const std::vector<Extent> left = {all.Clipped(0, 5), all.Clipped(kEnd, kSize - kBlockBytes),
                                    all.Clipped(kSize - kBlockBytes, kSize)};
  const KeyRange blocks = keys::Blocks(kFile, 0, kMaxBlocks);

  wire::FileRecord file = Commit({.size = kSize, .extents = {Extent::Hole(5, kEnd)}});
  for (uint64_t stored = 1024; true;) {
    CHECK(Extents() == left);
    const uint64_t before = std::exchange(stored, Count(blocks));
    CHECK(before - stored <= 256);
    if (file.trim_from() == 0) break;
    CHECK(Count(keys::Chores(kUntidyQueue)) == 1);
    file = Must(Await(Transact(*store, TrimSome, kFile, freed))).file();
  }
  CHECK(Count(blocks) == 3);
  CHECK(file.extent_bytes() == kSize - (kEnd - 5));
}

}  // namespace
}  // namespace redfs::testing
