// Reads and writes while nodes are slow, gone, failing or full. All times are simulated.
#include <sys/stat.h>

#include "base/sync.h"
#include "tests/simulation/cluster.h"
#include "tests/support/growth.h"
#include "tests/support/support.h"

namespace redfs::simulation {
namespace {

using namespace std::chrono_literals;
using testing::Await;
using testing::Growth;
using testing::Must;

struct OneFile {
  explicit OneFile(Cluster::Shape shape = {}) : cluster(/*seed=*/1, shape) {
    const NewInode regular{.mode = S_IFREG | 0644, .delegate = true};
    inode = Must(Await(cluster.fs().names().Create(kRootInode, "f", regular))).attributes.inode;
    Open();
  }
  ~OneFile() { file.reset(); }

  void Open() { file = Must(Await(cluster.fs().Open(inode, {.read = true, .write = true}))); }

  void Remount() {
    file.reset();
    cluster.Mount();
    Open();
  }

  // Returns how long it took.
  Duration AppendAndSync(size_t size) {
    const Instant start = Clock::now();
    const std::string bytes = testing::RandomBytes(size, contents.size());
    Must(Await(file->Write(contents.size(), Buffer::CopyOf(bytes))));
    Must(Await(file->Sync()));
    contents += bytes;
    return Clock::now() - start;
  }

  Duration Read(uint64_t offset, size_t size) {
    const Instant start = Clock::now();
    std::string bytes(size, '\0');
    CHECK(Must(Await(file->ReadInto(offset, bytes))) == size);
    CHECK((bytes == contents.substr(offset, size)));
    return Clock::now() - start;
  }

  Group LastGroup() {
    const LayoutRange layout =
        Must(Await(cluster.fs().names().FetchLayout(inode, contents.size() - 1, /*fresh=*/true)));
    return *std::ranges::find(layout.groups, layout.extents.back().group, &Group::id);
  }

  size_t NodeOf(DeviceId device) const {
    size_t node = 0;
    while (cluster.device(node) != device) ++node;
    return node;
  }
  std::string HostOf(DeviceId device) const { return Cluster::NodeName(NodeOf(device)); }
  void Slow(DeviceId device, Duration by) { cluster.network().slowness[HostOf(device)] = by; }
  void CutOff(DeviceId device) { cluster.network().Cut(Cluster::kMount, HostOf(device)); }

  Cluster cluster;
  InodeId inode{};
  std::shared_ptr<FileHandle> file;
  std::string contents;
  const Growth late_reads{"client_late_shard_reads_total"};
  const Growth late_appends{"client_late_shard_appends_total"};
  const Growth rebuilt{"client_rebuilt_bytes_total"};
};

TEST_CASE_METHOD(OneFile, "a read goes round two slow nodes, and asks them again later") {
  AppendAndSync(kMiB);
  const Group group = LastGroup();
  const size_t second = GENERATE(1, 4);  // More data, or the parity that a rebuild asks for first.
  Slow(group.devices[0], 15s);
  Slow(group.devices[second], 15s);
  CHECK(Read(0, kMiB) < 1500ms);
  CHECK(late_reads() == 2);
  CHECK(Read(0, kMiB) < 100ms);

  cluster.network().slowness.clear();
  Await(Sleep(20s));
  const uint64_t before = rebuilt();
  Read(0, kMiB);
  CHECK(rebuilt() == before);
}

TEST_CASE_METHOD(OneFile, "a redo is read from another replica when one is slow") {
  AppendAndSync(100 * kKiB);
  const Redo redo = LastGroup().redo.value();
  // The writer has the tail in memory, and on leaving would make a stripe of it.
  cluster.CutPower();
  cluster.Unmount().IgnoreError();
  cluster.RestorePower();
  Remount();
  Slow(redo.replicas[0], 15s);
  Slow(redo.replicas[1], 15s);
  CHECK(Read(5, 90 * kKiB) < 5s);
  CHECK(late_reads() > 0);
}

TEST_CASE_METHOD(OneFile, "a slow node is waited for when it is needed") {
  AppendAndSync(kMiB);
  const Group group = LastGroup();
  Slow(group.devices[0], 5s);
  CutOff(group.devices[4]);
  CutOff(group.devices[5]);
  CHECK(Read(0, kMiB) >= 5s);
  CHECK(late_reads() <= 1);
}

TEST_CASE_METHOD(OneFile, "nothing is late on a cluster that is only busy") {
  Dice dice(1);
  for (const Duration load : {Duration(0s), Duration(5s), Duration(50ms), Duration(1s)}) {
    for (int round = 0; round < 10; ++round) {
      for (size_t node = 0; node < cluster.size(); ++node) {
        Slow(cluster.device(node), load * dice.Between(100, 300) / 100);
      }
      AppendAndSync(256 * kKiB);
      Read(contents.size() - (256 * kKiB), 256 * kKiB);
      Read(dice.Below(contents.size() - kPageBytes), kPageBytes);
    }
  }
  CHECK(late_reads() == 0);
  CHECK(late_appends() == 0);
  CHECK(rebuilt() == 0);
}

TEST_CASE_METHOD(OneFile, "a writer leaves a slow node out until it is quick again") {
  AppendAndSync(kMiB - 5);
  Slow(cluster.device(2), 15s);
  CHECK(AppendAndSync(kMiB) < 4s);
  CHECK(late_appends() == 1);
  CHECK(LastGroup().geometry == Geometry{3, 2});
  CHECK(AppendAndSync(kMiB) < 100ms);

  cluster.network().slowness.clear();
  Await(Sleep(30s));
  AppendAndSync(kMiB);
  CHECK(LastGroup().geometry == Geometry{4, 2});
  Remount();
  Read(0, contents.size());
}

TEST_CASE_METHOD(OneFile, "a writer waits for a slow node that it cannot do without") {
  for (const size_t node : {0, 1, 2}) CutOff(cluster.device(node));
  Slow(cluster.device(3), 8s);
  CHECK(AppendAndSync(kMiB) >= 8s);
  CHECK(late_appends() == 0);
  CHECK(LastGroup().geometry == Geometry{1, 2});
}

TEST_CASE_METHOD(OneFile, "a writer carries on through a device that fails") {
  AppendAndSync(kMiB);
  store::SimulatedMachine::Faults& faults = cluster.machine(1).faults;
  SECTION("a write") { faults.writes_to_fail = 1; }
  SECTION("every flush") { faults.fail_flushes = true; }
  CHECK(AppendAndSync(2 * kMiB) < 2s);
  CHECK(LastGroup().geometry == Geometry{3, 2});
  Remount();
  CutOff(cluster.device(0));
  CutOff(cluster.device(5));
  Read(0, contents.size());
}

TEST_CASE("a writer carries on at full width past a node that is full") {
  OneFile one({.nodes = 7});
  one.cluster.machine(0).faults.host_full = true;
  const Growth failovers("client_group_failovers_total");
  for (int writer = 0; writer < 4; ++writer) {
    CHECK(one.AppendAndSync(kMiB) < 2s);
    CHECK(one.LastGroup().geometry == Geometry{4, 2});
    one.Remount();
  }
  CHECK(failovers() > 0);
  one.Read(0, 4 * kMiB);
}

TEST_CASE_METHOD(OneFile, "a degraded read fetches no byte twice") {
  AppendAndSync(kMiB);
  const Group group = LastGroup();
  CutOff(group.devices[1]);
  CutOff(group.devices[2]);
  Read(0, kMiB);
  const auto fetched_for = [this](uint64_t offset, size_t size) {
    const Growth fetched("client_shard_read_bytes_total");
    Read(offset, size);
    return fetched();
  };
  CHECK(fetched_for(0, kMiB) == kMiB);
  CHECK(fetched_for(0, 128 * kKiB) == 256 * kKiB);
  CHECK(fetched_for(0, 4 * kKiB) == 4 * kKiB);
  CHECK(fetched_for(64 * kKiB, 4 * kKiB) == 16 * kKiB);
  CHECK(fetched_for(60 * kKiB, 8 * kKiB) == 20 * kKiB);
}

}  // namespace
}  // namespace redfs::simulation
