// Cuts the power of a whole cluster at every stage of its work, and checks what is left.
#include <cstdlib>
#include <list>

#include "base/metrics.h"
#include "base/sync.h"
#include "tests/simulation/checked_writer.h"
#include "tests/simulation/stages.h"
#include "tests/support/support.h"

namespace redfs::simulation {
namespace {

using testing::Await;
using testing::AwaitCondition;
using testing::Must;

// One cluster, and the files on it, through a number of cuts.
class Trial {
 public:
  // One node more than a stripe, and stripes of 16 KiB, so that little data meets every case.
  explicit Trial(uint64_t seed) : dice_(seed), cluster_(seed, {.nodes = 7, .unit = 4 * kKiB}) {
    watcher_.Watch(cluster_);
    for (const char* stem : {"x", "y", "z"}) writers_.emplace_back(stem, dice_.Any());
  }

  ~Trial() {
    cluster_.CutPower();
    cluster_.Unmount().IgnoreError();
    for (CheckedWriter& writer : writers_) writer.Drop();
  }

  Cluster& cluster() { return cluster_; }

  // Writes until the cluster reaches the stage, cuts the power there, restarts and verifies.
  // Returns false if the stage did not come, and the power was cut at a quiet moment instead.
  absl::StatusOr<bool> CutAt(const Stage& stage) {
    const bool mount_survives = dice_.OneIn(3);
    const size_t wiped = stage.is_part_of("repair") ? dice_.Between(1, 2) : 0;
    target_ = stage;
    passes_left_ = dice_.Below(wiped > 0 || stage.is_part_of("compaction") ? 2 : 4);
    for (const size_t node : SomeNodes(wiped)) cluster_.Wipe(node);
    cluster_.network().reset_one_in = dice_.OneIn(4) ? 300 : 0;

    TaskScope writing;
    absl::Status failure;
    for (CheckedWriter& writer : writers_) writing.Spawn(Write(writer, mount_survives, failure));
    Await(AwaitCut(writing));
    const bool reached = !cluster_.has_power();
    cluster_.CutPower();
    cluster_.network().reset_one_in = 0;
    target_.reset();

    if (!mount_survives) cluster_.Unmount().IgnoreError();
    cluster_.RestorePower();
    Await(writing.Join());
    for (CheckedWriter& writer : writers_) {
      if (mount_survives) failure.Update(Await(writer.Close()));
      writer.Drop();
    }
    failure.Update(cluster_.Unmount());
    RETURN_IF_ERROR(failure);
    RETURN_IF_ERROR(Verify(2 - wiped));
    if (wiped > 0) {
      AwaitCondition([this] { return IsRepaired(); });
      RETURN_IF_ERROR(Verify(2));
    }
    return reached;
  }

  // Whatever the cuts left half done must not keep any space.
  void DeleteAll() {
    for (CheckedWriter& writer : writers_) Must(Await(writer.Delete(cluster_.fs())));
    AwaitCondition([this] {
      Await(Sleep(std::chrono::seconds(1)));
      return std::ranges::count(cluster_.Map().devices, 0U, &DeviceInfo::used_bytes) ==
             std::ssize(cluster_.Map().devices);
    });
  }

 private:
  void Reach(const Stage& stage) {
    if (stage != target_ || !cluster_.has_power() || passes_left_-- > 0) return;
    cluster_.CutPower();
    cut_.NotifyAll();
  }

  // What a dying mount says after the cut counts for nothing. One that lives must see no error.
  Task<> Write(CheckedWriter& writer, bool mount_survives, absl::Status& failure) {
    constexpr int kCalls = 25;
    std::function<bool()> goes_on = [this] { return target_ && cluster_.has_power(); };
    absl::Status status = co_await writer.Run(cluster_.fs(), kCalls, goes_on);
    if (status.ok() && goes_on()) status = co_await writer.Close();
    if (mount_survives || goes_on()) failure.Update(status);
  }

  Task<> AwaitCut(const TaskScope& writing) {
    // Long enough for idle writers to let go, and for upkeep and trims to follow.
    for (int quiet = 0; cluster_.has_power() && quiet < 25; quiet += writing.size() == 0 ? 1 : 0) {
      co_await cut_.WaitFor(std::chrono::seconds(1));
    }
  }

  std::set<size_t> SomeNodes(size_t count) {
    std::set<size_t> nodes;
    while (nodes.size() < count) nodes.insert(dice_.Below(cluster_.size()));
    return nodes;
  }

  // Reads every file on a new mount that cannot reach some nodes.
  absl::Status Verify(size_t unreachable) {
    constexpr auto kDamaged = "client_damaged_shard_reads_total";
    const uint64_t damaged = Counter::ValueOf(kDamaged);
    FileSystem& fs = cluster_.Mount();
    const std::set<size_t> nodes = SomeNodes(unreachable);
    for (const size_t node : nodes)
      cluster_.network().Cut(Cluster::kMount, Cluster::NodeName(node));
    absl::Status status;
    for (CheckedWriter& writer : writers_) status.Update(Await(writer.Verify(fs)));
    for (const size_t node : nodes)
      cluster_.network().Mend(Cluster::kMount, Cluster::NodeName(node));
    if (Counter::ValueOf(kDamaged) > damaged) status.Update(absl::DataLossError("a shard is bad"));
    return status;
  }

  bool IsRepaired() {
    Await(Sleep(std::chrono::milliseconds(250)));
    std::set<DeviceId> devices;
    for (size_t node = 0; node < cluster_.size(); ++node) devices.insert(cluster_.device(node));
    for (const CheckedWriter& writer : writers_) {
      if (writer.inode() == InodeId{}) continue;
      const LayoutRange layout =
          Must(Await(cluster_.fs().names().FetchLayout(writer.inode(), 0, /*fresh=*/true)));
      for (const Group& group : layout.groups) {
        for (const ShardLocation& shard : group.Shards()) {
          if (group.BytesIn(shard) > 0 && !devices.contains(shard.device)) return false;
        }
      }
    }
    return true;
  }

  Dice dice_;
  std::optional<Stage> target_;
  uint64_t passes_left_ = 0;
  Condition cut_;
  std::list<CheckedWriter> writers_;
  StageWatcher watcher_{[this](const Stage& stage) { Reach(stage); }};
  Cluster cluster_;
};

uint64_t NumberFromEnvironment(const char* name, uint64_t otherwise) {
  const char* const text = std::getenv(name);
  return text != nullptr ? std::stoull(text) : otherwise;
}

// $REDFS_CUTS and $REDFS_SEED make a run of another length, or from another first seed.
TEST_CASE("power cuts at every stage lose nothing that was acknowledged") {
  constexpr size_t kStagesPerTrial = 12;
  constexpr int kAttempts = 30;
  const std::vector<Stage>& stages = AllStages();
  const bool full = NumberFromEnvironment("REDFS_FULL", 0) == 1;
  const uint64_t wanted = NumberFromEnvironment("REDFS_CUTS", full ? 1000 : stages.size());
  std::map<Stage, int> cuts;
  uint64_t at_stages = 0;
  uint64_t elsewhere = 0;
  for (uint64_t seed = NumberFromEnvironment("REDFS_SEED", 0); at_stages < wanted; ++seed) {
    CAPTURE(seed);
    Trial trial(seed);
    // Successive seeds go through all the stages in turn, and each gets a mixture.
    for (size_t i = 0; i < kStagesPerTrial && at_stages < wanted; ++i, ++at_stages) {
      constexpr size_t kStride = 37;
      REQUIRE(stages.size() % kStride != 0);
      const Stage& stage = stages[((seed * kStagesPerTrial) + i) * kStride % stages.size()];
      CAPTURE(stage.activity, stage.moment);
      for (int attempt = 0;; ++attempt, ++elsewhere) {
        REQUIRE(attempt < kAttempts);
        const absl::StatusOr<bool> reached = trial.CutAt(stage);
        if (!reached.ok()) FAIL(reached.status() << "\n" << RecentLog());
        if (*reached) break;
      }
      ++cuts[stage];
    }
    trial.DeleteAll();
  }
  CHECK(cuts.size() == std::min(wanted, stages.size()));
  for (const auto& [stage, count] : cuts) {
    fmt::print("{:5} {}: {}\n", count, stage.activity, stage.moment);
  }
  fmt::print("{:5} cuts at {} stages, and {} more at rest\n", at_stages, cuts.size(), elsewhere);
}

absl::Status CutAfterCommits(Trial& trial) {
  for (int cut = 0; cut < 20; ++cut) {
    RETURN_IF_ERROR(trial.CutAt({"commit", "as the answer arrives"}).status());
  }
  return absl::OkStatus();
}

TEST_CASE("the power cuts find a missing sync") {
  Trial trial(/*seed=*/1);
  SECTION("with none missing") { Must(CutAfterCommits(trial)); }
  SECTION("of one device") {
    trial.cluster().machine(3).faults.skip_flushes = true;
    CHECK(absl::IsDataLoss(CutAfterCommits(trial)));
  }
  SECTION("of the metadata") {
    trial.cluster().metadata_disk().skip_syncs = true;
    CHECK_FALSE(CutAfterCommits(trial).ok());
  }
}

}  // namespace
}  // namespace redfs::simulation
