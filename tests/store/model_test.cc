// Seeded random workloads: on a real file and RocksDB, and through simulated power cuts.
#include <sys/stat.h>

#include <set>

#include "base/metrics.h"
#include "server/store/file_device.h"
#include "tests/store/simulation.h"
#include "tests/store/workload.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

using testing::Await;
using testing::Must;
using Step = SimulatedMachine::Step;

// So small and quick that eviction, write-back, the throttle and trims all happen often.
ShardStoreOptions BusyOptions(uint64_t seed) {
  const std::array<uint64_t, 3> deferred_limits = {0, 32 * kKiB, kGiB};
  return {.cache_bytes = seed % 2 * kMiB,
          .deferred_budget_bytes = 64 * kKiB,
          .deferred_limit_bytes = deferred_limits[seed % deferred_limits.size()],
          .write_back_delay = std::chrono::microseconds(500),
          // With no period, trims happen however fast the machine is.
          .trim_period = std::chrono::milliseconds(seed % 4 == 3 ? 0 : 2)};
}

struct Coverage {
  std::set<Step> cuts;
  uint64_t reused_pages = 0;
};

// Cuts the power of one machine again and again, sometimes during the replay that follows a cut.
absl::Status SurvivePowerCuts(uint64_t seed, bool skip_flushes, Coverage& coverage) {
  constexpr int kCuts = 12;
  constexpr uint64_t kMaxSteps = 120;
  std::mt19937_64 random(seed);
  SimulatedMachine machine(/*data_pages=*/512, seed);
  machine.faults.skip_flushes = skip_flushes;
  Workload workload(seed, 96 * kKiB);
  for (int cut = 0; cut <= kCuts; ++cut) {
    const bool during_replay = cut % 4 == 3;
    if (during_replay) machine.CutPowerAfter(random() % 5);
    const auto store =
        Must(ShardStore::Open(machine.NewDevice(), machine.NewIndex(), BusyOptions(seed)));
    absl::Status status;
    if (!during_replay) status = Await(workload.Verify(*store));
    if (!during_replay && status.ok() && cut < kCuts) {
      machine.CutPowerAfter(random() % kMaxSteps);
      status = Await(workload.Run(*store, /*steps=*/1000));
    }
    Await(store->Stop());
    if (!absl::IsAborted(status)) RETURN_IF_ERROR(status);
    if (const std::optional<Step> step = machine.Restart()) coverage.cuts.insert(*step);
  }
  coverage.reused_pages += machine.rewritten_pages;
  return absl::OkStatus();
}

TEST_CASE("a store on a real file behaves as its model, across restarts") {
  const uint64_t seed = GENERATE(range(1, 7));
  CAPTURE(seed);
  const testing::TempDirectory directory;
  Workload workload(seed, 3 * kMiB / 2);
  for (int start = 0; start < 3; ++start) {
    const auto store = Must(ShardStore::Open(
        Must(FileDevice::Open(directory.path() + "/device", 8 * kMiB)),
        Must(OpenRocksIndex(directory.path() + "/index", IndexMode::kCreate, 4 * kMiB)),
        BusyOptions(seed)));
    absl::Status status = Await(workload.Verify(*store));
    if (status.ok()) status = Await(workload.Run(*store, /*steps=*/30));
    if (status.ok()) status = Await(workload.Verify(*store));
    Await(store->Stop());
    Must(status);
  }
}

TEST_CASE("a file device gives deleted space back to its host") {
  const testing::TempDirectory directory;
  const std::string path = directory.path() + "/device";
  const auto host_bytes = [&] {
    struct stat info{};
    REQUIRE(stat(path.c_str(), &info) == 0);
    return static_cast<uint64_t>(info.st_blocks) * 512;
  };
  SimulatedMachine machine(0, 0);
  const auto store = Must(
      ShardStore::Open(Must(FileDevice::Open(path, kGiB)), machine.NewIndex(), BusyOptions(0)));
  const std::string contents = testing::RandomBytes(4 * kMiB, 1);
  Must(Await(AppendRange(*store, {1, 1}, contents, 0, contents.size())));
  testing::AwaitCondition([&] { return host_bytes() < 5 * kMiB; });
  CHECK((Must(Await(ReadChecked(*store, {1, 1}, 0, 1024))) == contents));
  Must(Await(store->Delete({{1, 1}})));
  testing::AwaitCondition([&] { return host_bytes() < kMiB; });
  Await(store->Stop());
}

TEST_CASE("a file device uses registered memory, and other memory beside it") {
  const testing::TempDirectory directory;
  const auto device = Must(FileDevice::Open(directory.path() + "/device", kGiB));
  const Buffer memory = AllocatePages(4);
  const std::string contents = testing::RandomBytes(memory.size(), 1);
  contents.copy(memory.data(), memory.size());
  const DeviceIo whole{kFirstDataPage, memory.span()};
  const uint64_t before = Counter::ValueOf("store_registered_operations_total");
  Must(testing::TestLoop().RegisterMemory(whole.Part(1, 2).bytes));
  // Before the region, in it, and across its end.
  const std::array pieces = {whole.Part(2, 2), whole.Part(1, 1), whole.Part(0, 1)};
  absl::Status status = Await(device->Write(pieces));
  std::ranges::fill(memory.span(), 0);
  status.Update(Await(device->Read(pieces)));
  testing::TestLoop().UnregisterMemory();
  Must(status);
  CHECK((memory.view() == contents));
  CHECK(Counter::ValueOf("store_registered_operations_total") == before + 2);
}

TEST_CASE("power cuts at every step of both paths lose and corrupt nothing") {
  const auto before = Counter::Snapshot();
  std::array<Coverage, 3> paths;  // By the seed, as in BusyOptions(): direct, mixed and deferred.
  for (uint64_t seed = 1; seed <= 90; ++seed) {
    CAPTURE(seed);
    Must(SurvivePowerCuts(seed, /*skip_flushes=*/false, paths[seed % paths.size()]));
  }
  for (const Coverage& path : paths) {
    CHECK(path.reused_pages > 0);
    for (const Step step :
         {Step::kWrite, Step::kWritten, Step::kFlush, Step::kCommit, Step::kCommitted}) {
      CHECK(path.cuts.contains(step));
    }
  }
  for (const char* name :
       {"store_direct_bytes_total", "store_deferred_bytes_total", "store_trims_total"}) {
    CHECK(Counter::ValueOf(name) > before.at(name));
  }
}

TEST_CASE("the power cuts expose a missing device flush") {
  const uint64_t seed = GENERATE(1, 2, 3);  // Mixed, all deferred and all direct.
  CAPTURE(seed);
  Coverage coverage;
  CHECK(absl::IsDataLoss(SurvivePowerCuts(seed, /*skip_flushes=*/true, coverage)));
}

}  // namespace
}  // namespace redfs::store
