// Compaction and the sweep, running flat out beside writers and readers.
#include <fcntl.h>

#include <array>
#include <cstdlib>
#include <random>

#include "proto/space.h"
#include "server/meta/file_table.h"
#include "tests/client/cluster.h"

namespace redfs::testing {
namespace {

using std::chrono::milliseconds;

bool IsFullRun() {
  const char* const value = std::getenv("REDFS_FULL");
  return value != nullptr && value == std::string_view("1");
}

void MakeUpkeepEager(Cluster& cluster) {
  UpkeepOptions& upkeep = cluster.meta_options().upkeep;
  upkeep.compaction_delay = upkeep.sweep_period = milliseconds(2);
  upkeep.busy_share = 1;
  cluster.StopMeta();
  cluster.StartMeta();
}

Attributes Stat(FileSystem& mount, const File& file) {
  return Must(Await(mount.names().GetAttributes(file->inode()))).attributes;
}

TEST_CASE("moves that race writes, truncates and restarts change no byte") {
  const uint64_t seed = GENERATE(range(1, IsFullRun() ? 9 : 3)) + (100 * Catch::rngSeed());
  CAPTURE(seed);
  std::mt19937_64 random(seed);
  Cluster cluster;
  MakeUpkeepEager(cluster);
  const std::array<FileSystem*, 2> mounts = {&cluster.Mount({.threads = seed % 2 == 1 ? 2U : 1U}),
                                             &cluster.Mount()};
  std::array<File, 2> files = {cluster.Create("f")};
  files[1] = Cluster::Open(*mounts[1], files[0]->inode());
  size_t writer = 0;
  std::string model;
  const auto pick = [&](int bits) { return random() % (uint64_t{2} << (random() % bits)); };
  const Growth moved("meta_moved_bytes_total");

  for (int step = 0; step < 250 || moved() < 2 * kMiB; ++step) {
    const uint64_t action = random() % 24;
    // Around a block boundary.
    const uint64_t offset = kBlockBytes - (512 * kKiB) + (random() % kMiB);
    const uint64_t size = 1 + pick(19);
    const File& file = files[writer];
    CAPTURE(step, action, offset, size);
    REQUIRE(step < 20'000);
    if (action < 11) {
      const std::string bytes = RandomBytes(size, random());
      Write(file, offset, bytes);
      model.resize(std::max(model.size(), offset + size));
      model.replace(offset, size, bytes);
    } else if (action == 11) {
      model.resize(random() % 8 == 0 ? 0 : offset);
      Must(Await(mounts[writer]->SetAttributes(file->inode(), model.size(), {})));
    } else if (action == 12 && offset < model.size()) {
      Must(Await(file->Allocate(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size)));
      const uint64_t punched = std::min(size, model.size() - offset);
      model.replace(offset, punched, punched, '\0');
    } else if (action < 16) {
      Must(Await(file->Sync()));
      // The next write then recalls the delegation, which closes a group.
      if (action == 15) writer = 1 - writer;
      RequireSame(Read(files[1 - writer], offset, kMiB),
                  model.substr(std::min(offset, model.size()), kMiB));
    } else if (action < 19) {
      Await(Sleep(milliseconds(pick(5))));
    } else if (action == 19 && random() % 6 == 0) {
      cluster.StopMeta();
      cluster.StartMeta();
    } else {
      RequireSame(Read(file, offset, size), model.substr(std::min(offset, model.size()), size));
    }
  }
  Must(Await(files[writer]->Sync()));
  for (const File& file : files) RequireSame(Read(file, 0, SIZE_MAX / 2), model);

  // Every shard goes in the end: those of moves that were overtaken or cut short too.
  files = {};
  Must(Await(cluster.fs().names().Unlink(kRootInode, "f")));
  if (seed % 100 == 1) AwaitCondition([&] { return cluster.UsedBytes() == 0; });
}

TEST_CASE_METHOD(Cluster,
                 "a move beside a live writer leaves times, version and delegation alone") {
  std::string model = RandomBytes(2 * kMiB, 1);
  const File file = Create("f");
  Write(file, 0, model);
  Must(Await(file->Flush()));
  for (size_t offset = 0; offset < model.size(); offset += 16 * kKiB) {
    model.replace(offset, 8 * kKiB, RandomBytes(8 * kKiB, offset));
    Write(file, offset, std::string_view(model).substr(offset, 8 * kKiB));
  }
  Must(Await(file->Sync()));
  RequireSame(Read(file, 0, kMiB), model.substr(0, kMiB));  // So that it has the layout cached.
  const Attributes before = Stat(fs(), file);
  REQUIRE(Layout(file).extents.size() == 256);

  MakeUpkeepEager(*this);
  AwaitCondition([&] { return Layout(file).extents.size() == 1; });
  // Only the writer's open group is left besides, until the writer closes it.
  AwaitCondition([&] { return UsedBytes() <= (model.size() + kMiB) * 3 / 2; });
  const Attributes after = Stat(Mount(), file);
  CHECK(after.data_version == before.data_version);
  CHECK(after.mtime == before.mtime);
  CHECK(after.ctime == before.ctime);
  RequireSame(Read(file, 0, 4 * kMiB), model);
  Write(file, 5, "again");
  Must(Await(file->Sync()));
  RequireSame(Read(Open(Mount(), file->inode()), 0, 4 * kMiB), model.replace(5, 5, "again"));
}

TEST_CASE_METHOD(Cluster, "a block takes any number of tiny writes") {
  meta_options().upkeep.compaction_delay = std::chrono::hours(1);
  StopMeta();
  StartMeta();
  // Each write adds two extents. The full run would pass the hard limit, but for the rewrites.
  const size_t extents = IsFullRun() ? meta::kMaxBlockExtents : meta::kCrowdedBlockExtents;
  std::string model = RandomBytes(extents + 1000, 1);
  const File file = Create("f");
  Write(file, 0, model);
  for (size_t offset = 1; offset < model.size(); offset += 2) {
    ++model[offset];
    Write(file, offset, std::string_view(model).substr(offset, 1));
  }
  Must(Await(file->Sync()));
  Write(file, 0, model.substr(0, 1));
  Must(Await(file->Sync()));
  CHECK(Layout(file).extents.size() < meta::kCrowdedBlockExtents);
  RequireSame(Read(Open(Mount(), file->inode()), 0, kMiB), model);
}

TEST_CASE("usable space is what whole stripes can fill") {
  const auto map_of = [](const std::vector<uint64_t>& gib_by_domain) {
    ClusterMap map;
    for (const uint64_t gib : gib_by_domain) {
      map.devices.push_back(
          {.failure_domain = std::to_string(map.devices.size()), .capacity_bytes = gib * kGiB});
    }
    return map;
  };
  const auto total_of = [&](const std::vector<uint64_t>& gib_by_domain) {
    return UsableSpaceOf(map_of(gib_by_domain)).total_bytes / (kGiB - ReserveBytes(kGiB));
  };
  CHECK(total_of({10, 10, 10, 10, 10, 10}) == 40);
  CHECK(total_of({10, 10, 10, 10, 10, 1000}) == 40);
  CHECK(total_of({1, 10, 10, 10, 10, 10}) == 4);
  CHECK(total_of({5, 5, 10, 10, 10, 10, 1000}) == 40);
  CHECK(total_of({10, 10, 10, 10}) == 20);
  CHECK(total_of({10, 10}) == 0);

  ClusterMap map = map_of({10, 10, 10, 10, 10, 10});
  for (DeviceInfo& device : map.devices) {
    device.used_bytes = kGiB;
    device.host_disk = {.id = 7, .free_bytes = (6 * kGiB) + kHostReserveBytes};
  }
  CHECK(UsableSpaceOf(map).total_bytes == 8 * kGiB);
  CHECK(UsableSpaceOf(map).free_bytes == 4 * kGiB);
  map.devices[0].used_bytes = 10 * kGiB;
  CHECK(UsableSpaceOf(map).free_bytes == 0);
}

}  // namespace
}  // namespace redfs::testing
