// The rules of appending, reading and deleting, on a simulated machine.
#include "server/store/shard_store.h"

#include "base/metrics.h"
#include "tests/store/simulation.h"
#include "tests/store/workload.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

using testing::Await;
using testing::Must;
using Codes = std::vector<absl::StatusCode>;
using enum absl::StatusCode;

constexpr uint64_t kPage = kPageBytes;

struct Range {
  uint64_t shard;
  uint64_t begin;
  uint64_t end;
};

ShardId Id(uint64_t serial) { return {7, serial}; }

Task<absl::Status> KeepStatus(Task<absl::Status> task, absl::Status& status) {
  status = co_await task;
  co_return absl::OkStatus();
}

// A store whose shards all have the same contents, and which does nothing in the background
// unless a test asks for it.
class Rig {
 public:
  explicit Rig(uint64_t data_pages = 4096) : machine(data_pages, /*seed=*/1) { Reopen(); }
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig() { Await(store->Stop()); }

  void Reopen() {
    if (store) Await(store->Stop());
    machine.Restart();
    store = Must(ShardStore::Open(machine.NewDevice(), machine.NewIndex(), options));
    ResetCounts();
  }

  // All of them arrive in one turn.
  Codes Append(const std::vector<Range>& ranges) {
    statuses.assign(ranges.size(), absl::OkStatus());
    std::vector<Task<absl::Status>> tasks;
    tasks.reserve(ranges.size());
    for (size_t i = 0; i < ranges.size(); ++i) {
      const auto [shard, begin, end] = ranges[i];
      tasks.push_back(
          KeepStatus(AppendRange(*store, Id(shard), contents, begin, end), statuses[i]));
    }
    Must(Await(AllOf(std::move(tasks))));
    Codes codes;
    for (const absl::Status& status : statuses) codes.push_back(status.code());
    return codes;
  }

  void MustAppend(const std::vector<Range>& ranges) {
    REQUIRE(Append(ranges) == Codes(ranges.size(), kOk));
  }

  // How many bytes the shard has, once they have been checked.
  uint64_t Length(uint64_t shard) const {
    const auto bytes = Await(ReadChecked(*store, Id(shard), 0, contents.size() / kPage));
    if (absl::IsNotFound(bytes.status())) return 0;
    REQUIRE(std::string_view(contents).starts_with(Must(bytes)));
    return bytes->size();
  }

  void ResetCounts() { counts_ = Counter::Snapshot(); }
  uint64_t Count(const std::string& what) const {
    const std::string name = "store_" + what + "_total";
    return Counter::ValueOf(name) - counts_.at(name);
  }

  SimulatedMachine machine;
  ShardStoreOptions options{.write_back_delay = std::chrono::hours(1),
                            .trim_period = std::chrono::hours(1)};
  std::unique_ptr<ShardStore> store;
  std::string contents = testing::RandomBytes(4 * kMiB, 1);
  std::vector<absl::Status> statuses;

 private:
  std::map<std::string, uint64_t> counts_;
};

TEST_CASE("the appends of one turn take one submission and one commit") {
  Rig rig;
  std::vector<Range> ranges;
  for (uint64_t shard = 0; shard < 50; ++shard) {
    ranges.push_back({shard, 0, kPage});
    ranges.push_back({shard, kPage, 3 * kPage - 1});
  }
  rig.MustAppend(ranges);
  CHECK(rig.Count("submissions") == 1);
  CHECK(rig.Count("commits") == 1);
  CHECK(rig.Count("appended_bytes") == 50 * (3 * kPage - 1));
  CHECK(rig.store->used_bytes() == kPage * 3 * 50);
  CHECK(rig.store->shards() == 50);
  CHECK(rig.Length(49) == 3 * kPage - 1);
  CHECK(rig.Count("read_bytes") == 3 * kPage - 1);
}

TEST_CASE("a small append is deferred, and of a large one only the head") {
  Rig rig;
  rig.MustAppend({{1, 0, 5000}});
  CHECK(rig.Count("submissions") == 0);
  CHECK(rig.Count("deferred_bytes") == 5000);
  rig.ResetCounts();
  rig.MustAppend({{1, 5000, 500'000}});
  CHECK(rig.Count("deferred_bytes") == 2 * kPage - 5000);
  CHECK(rig.Count("direct_bytes") == 500'000 - 2 * kPage);
  CHECK(rig.machine.CountKeys(kDeferredKeyPrefix) == 2);
  CHECK(rig.Length(1) == 500'000);
  rig.Reopen();
  CHECK(rig.machine.CountKeys(kDeferredKeyPrefix) == 0);
  CHECK(rig.Length(1) == 500'000);
}

TEST_CASE("an IO error rolls the whole transaction back") {
  Rig rig;
  rig.MustAppend({{1, 0, 100}});
  rig.Reopen();
  const std::vector<Range> ranges = {{2, 0, kMiB}, {1, 100, 9000}, {3, 0, 10}};
  SECTION("in the write") { rig.machine.faults.writes_to_fail = 1; }
  SECTION("in preparing a head") { rig.machine.faults.fail_reads = true; }
  CHECK(rig.Append(ranges) == Codes(3, ErrnoError(EIO).code()));
  rig.machine.faults = {};
  CHECK(rig.Count("commits") == 0);
  CHECK(rig.store->used_bytes() == kPage);
  CHECK(rig.Length(1) == 100);
  CHECK(rig.Length(2) == 0);
  rig.MustAppend(ranges);
  CHECK(rig.Length(1) == 9000);
}

TEST_CASE("after a failed flush the device is read-only until it is reopened") {
  Rig rig;
  rig.MustAppend({{1, 0, 100}});
  rig.machine.faults.fail_flushes = true;
  CHECK(rig.Append({{1, 100, kMiB}}) != Codes{kOk});
  rig.machine.faults = {};
  CHECK(rig.Append({{2, 0, 1}}) != Codes{kOk});
  CHECK_FALSE(Await(rig.store->Delete({Id(1)})).ok());
  CHECK(rig.Length(1) == 100);
  rig.Reopen();
  rig.MustAppend({{1, 100, kMiB}});
  CHECK(rig.Length(1) == kMiB);
}

TEST_CASE("a lack of space fails only the appends that do not fit") {
  Rig rig(/*data_pages=*/100);
  CHECK(rig.Append({{1, 0, 40 * kPage},
                    {2, 0, 40 * kPage},
                    {3, 0, 40 * kPage},
                    {3, 40 * kPage, 41 * kPage},
                    {4, 0, 20 * kPage}}) ==
        Codes{kOk, kOk, kResourceExhausted, kResourceExhausted, kOk});
  CHECK(ErrnoOf(rig.statuses[2]) == ENOSPC);
  CHECK(rig.store->used_bytes() == 100 * kPage);
  Must(Await(rig.store->Delete({Id(1), Id(1), Id(99)})));
  rig.MustAppend({{3, 0, 40 * kPage}});
  for (const uint64_t shard : {2, 3}) CHECK(rig.Length(shard) == 40 * kPage);
}

TEST_CASE("with room for three appends of five, the first three succeed") {
  const uint64_t pages = GENERATE(1, 40);  // Deferred and direct.
  Rig rig(/*data_pages=*/3 * pages);
  std::vector<Range> ranges;
  for (uint64_t shard = 1; shard <= 5; ++shard) ranges.push_back({shard, 0, pages * kPage});
  CHECK(rig.Append(ranges) == Codes{kOk, kOk, kOk, kResourceExhausted, kResourceExhausted});
  CHECK(rig.Count("commits") == 1);
  rig.Reopen();
  for (const Range& range : ranges) {
    CHECK(rig.Length(range.shard) == (range.shard <= 3 ? range.end : 0));
  }
}

TEST_CASE("pages reach the device with their lifetime, by both paths and after a replay") {
  Rig rig;
  const auto lifetime_of = [](uint64_t shard) { return static_cast<Lifetime>(shard % kLifetimes); };
  for (uint64_t shard = 0; shard < 2 * kLifetimes; ++shard) {
    const uint64_t end = shard < kLifetimes ? 2 * kPage : kMiB;
    Must(Await(AppendRange(*rig.store, Id(shard), rig.contents, 0, 10, lifetime_of(shard))));
    Must(Await(AppendRange(*rig.store, Id(shard), rig.contents, 10, end, lifetime_of(shard))));
  }
  rig.machine.CutPowerAfter(0);
  rig.Reopen();
  CHECK(rig.machine.CountKeys(kDeferredKeyPrefix) == 3 * kLifetimes);
  rig.Reopen();
  CHECK(rig.machine.owners.size() == kLifetimes * (2 + kMiB / kPage));
  CHECK(std::ranges::all_of(rig.machine.owners, [&](const auto& page) {
    return page.second.lifetime == lifetime_of(page.second.shard.serial);
  }));
}

TEST_CASE("a device fails when it refuses write after write, but not for a few") {
  Rig rig;
  for (const int errors : {DeviceHealth::kMaxFailedWrites - 1, DeviceHealth::kMaxFailedWrites}) {
    rig.MustAppend({{static_cast<uint64_t>(errors), 0, kMiB}});
    rig.machine.faults.writes_to_fail = errors;
    for (int i = 0; i < errors; ++i) CHECK(rig.Append({{1, 0, kMiB}}) != Codes{kOk});
    CHECK(rig.store->failure().ok() == (errors < DeviceHealth::kMaxFailedWrites));
  }
  CHECK(rig.Append({{1, 0, 1}}) != Codes{kOk});
  CHECK(rig.Length(DeviceHealth::kMaxFailedWrites) == kMiB);
}

TEST_CASE("a device fails when it can read nothing, but not for one bad page") {
  Rig rig;
  rig.MustAppend({{1, 0, kMiB}});
  rig.machine.faults.fail_reads = true;
  for (const uint64_t step : {0, 1}) {
    for (uint64_t i = 0; i < DeviceHealth::kMaxUnreadablePlaces; ++i) {
      CHECK_FALSE(Await(ReadChecked(*rig.store, Id(1), i * step, 1)).ok());
    }
    CHECK(rig.store->failure().ok() == (step == 0));
  }
}

TEST_CASE("a device that hangs turns calls away until it answers again") {
  Rig rig;
  rig.MustAppend({{1, 0, kMiB}});
  rig.options.hang_limit = std::chrono::milliseconds(50);
  rig.Reopen();
  rig.machine.faults.hang_reads = true;
  absl::StatusOr<std::string> late;
  TaskScope reader;
  reader.Spawn([](ShardStore& store, absl::StatusOr<std::string>& result) -> Task<> {
    result = co_await ReadChecked(store, Id(1), 0, 1);
  }(*rig.store, late));
  testing::AwaitCondition([&] { return !rig.store->failure().ok(); });
  CHECK(rig.Append({{2, 0, 1}}) == Codes{kDeadlineExceeded});
  CHECK(absl::IsDeadlineExceeded(Await(ReadChecked(*rig.store, Id(1), 0, 1)).status()));
  rig.machine.faults.hang_reads = false;
  Await(reader.Join());
  CHECK(Must(late) == rig.contents.substr(0, kPage));
  CHECK(rig.store->failure().ok());
  rig.MustAppend({{2, 0, 1}});
}

TEST_CASE("a device that does not finish growing hangs too") {
  Rig rig;
  DeviceHealth health(std::chrono::milliseconds(50));
  const std::unique_ptr<Device> device = health.Watch(rig.machine.NewDevice());
  rig.machine.faults.hang_growth = true;
  TaskScope grower;
  grower.Spawn([](Task<absl::Status> growth) -> Task<> {
    const absl::Status status = co_await growth;
    status.IgnoreError();
  }(device->Provision({})));
  testing::AwaitCondition([&] { return !health.hang().ok(); });
  rig.machine.faults.hang_growth = false;
  Await(grower.Join());
  CHECK(health.hang().ok());
}

TEST_CASE("a full host is ENOSPC, until it has room again") {
  Rig rig;
  rig.machine.faults.host_full = true;
  CHECK(rig.Append({{1, 0, 1}}) == Codes{kResourceExhausted});
  CHECK(ErrnoOf(rig.statuses[0]) == ENOSPC);
  rig.machine.faults = {};
  rig.MustAppend({{1, 0, 1}});
}

TEST_CASE("a repeat writes nothing, and must match") {
  Rig rig;
  rig.MustAppend({{1, 0, 5000}, {1, 0, 5000}, {1, 5000, 200'000}});
  CHECK(rig.Count("appended_bytes") == 200'000);
  rig.Reopen();
  rig.MustAppend({{1, 0, 5000}, {1, 5000, 200'000}});
  CHECK(rig.Append({{1, 5000, 200'001}, {1, 200'001, 200'002}, {2, 1, 2}}) ==
        Codes(3, kOutOfRange));
  rig.contents[4999] ^= 1;
  CHECK(rig.Append({{1, 0, 5000}, {1, 4096, 8192}}) == Codes(2, kOutOfRange));
  CHECK(rig.Count("commits") == 0);
  CHECK(rig.store->shards() == 1);
}

TEST_CASE("bytes that fail their checksums are refused") {
  Rig rig;
  rig.MustAppend({{1, 0, 100}});
  const std::vector<uint32_t> checksums = ChecksumsOf(Id(1), rig.contents, 100, 9000);
  const Buffer payload = AllocatePages(3).Slice(0, 8900);
  rig.contents.copy(payload.data(), payload.size(), 100);
  payload.data()[GENERATE(0, 5000, 8899)] ^= 1;  // In the head, the middle and the tail.
  CHECK(absl::IsDataLoss(Await(rig.store->Append({Id(1), 100, payload, checksums}))));
  CHECK(absl::IsInvalidArgument(Await(rig.store->Append({Id(1), 100, payload, {}}))));
  CHECK(rig.Length(1) == 100);
  CHECK(rig.store->used_bytes() == kPage);
}

TEST_CASE("the throttle bounds the deferred pages, even when they cannot be written back") {
  Rig rig;
  rig.options.deferred_budget_bytes = 8 * kPage;
  rig.Reopen();
  rig.machine.faults.writes_to_fail = 1000;
  uint64_t pages = 0;
  while (pages < 50 && rig.Append({{1, pages * kPage, (pages + 1) * kPage}}) == Codes{kOk}) ++pages;
  CHECK(pages == 9);
  CHECK(rig.Length(1) == 9 * kPage);
  rig.machine.faults.writes_to_fail = 0;
  rig.MustAppend({{1, 9 * kPage, 10 * kPage}});
  CHECK(rig.machine.CountKeys(kDeferredKeyPrefix) == 1);
}

TEST_CASE("a cached shard is read without the index") {
  Rig rig;
  rig.MustAppend({{1, 0, 3 * kMiB}});
  rig.Reopen();
  Must(Await(ReadChecked(*rig.store, Id(1), 300, 1)));
  CHECK(rig.Count("index_lookups") == 2);  // Its record, and one chunk of its checksums.
  Must(Await(ReadChecked(*rig.store, Id(1), 400, 10)));
  CHECK(rig.Count("index_lookups") == 2);
}

TEST_CASE("deleted shards leave no records, and their space is trimmed in one piece") {
  Rig rig(/*data_pages=*/1000);
  rig.options.trim_period = std::chrono::milliseconds(5);
  rig.Reopen();
  std::vector<Range> ranges;
  std::vector<ShardId> ids;
  for (uint64_t shard = 0; shard < 100; ++shard) {
    ranges.push_back({shard, 0, 10});
    ranges.push_back({shard, 10, 10 * kPage});
    ids.push_back(Id(shard));
  }
  rig.MustAppend(ranges);
  Must(Await(rig.store->Delete(ids)));
  CHECK(rig.machine.CountKeys("") == 0);
  CHECK(rig.store->used_bytes() == 0);
  CHECK(rig.store->shards() == 0);
  testing::AwaitCondition([&] { return !rig.machine.trims.empty(); });
  CHECK(rig.machine.trims == std::vector<Extent>{{kFirstDataPage, 1000}});
}

}  // namespace
}  // namespace redfs::store
