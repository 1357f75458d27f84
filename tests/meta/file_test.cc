#include <map>
#include <random>
#include <set>

#include "proto/meta_wire.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

using Shards = std::set<ShardLocation>;

Shards ShardsOf(const Group& group) {
  const std::vector<ShardLocation> shards = group.Shards();
  return {shards.begin(), shards.end()};
}

// Sends the heartbeats of a node that has devices 1 to 3.
class Node {
 public:
  explicit Node(Rig& rig) : peer_(rig.Connect()) {
    heartbeat_.set_cluster(Raw(kCluster));
    heartbeat_.set_node("node");
    heartbeat_.set_address("node:1");
    for (const uint64_t device : {1, 2, 3}) heartbeat_.add_devices()->set_id(device);
    Ordered();
  }

  // The deletions that one heartbeat is given.
  Shards Ordered() {
    const auto reply = Must(peer_.Call<wire::HeartbeatReply>(wire::NODE_HEARTBEAT, heartbeat_));
    heartbeat_.clear_deleted();
    Shards shards;
    for (const auto& shard : reply.delete_shards()) shards.insert(FromWire(shard));
    return shards;
  }

  // Deletes all that is queued, and returns it.
  Shards Drain() {
    Shards all;
    for (Shards more = Ordered(); !more.empty(); more = Ordered()) {
      for (const ShardLocation& shard : more) *heartbeat_.add_deleted() = ToWire(shard);
      all.merge(more);
    }
    return all;
  }

  wire::Heartbeat& heartbeat() { return heartbeat_; }
  RawPeer& peer() { return peer_; }

 private:
  RawPeer peer_;
  wire::Heartbeat heartbeat_;
};

LayoutRange WholeLayout(MetaClient& client, InodeId inode) {
  LayoutRange whole;
  while (whole.end < kMaxFileBytes) {
    const LayoutRange range = Must(Await(client.FetchLayout(inode, whole.end, false)));
    REQUIRE(range.offset == whole.end);
    whole.state = range.state;
    whole.end = range.end;
    whole.extents.insert(whole.extents.end(), range.extents.begin(), range.extents.end());
    whole.groups.insert(whole.groups.end(), range.groups.begin(), range.groups.end());
  }
  return whole;
}

// A file as cells, each of which is a hole or names its place in a group.
class FileModel {
 public:
  static constexpr uint64_t kCellBytes = 768 * kKiB;  // Some cells straddle two blocks.
  static constexpr uint64_t kCells = 40;

  FileDelta RandomDelta(std::mt19937_64& random) {
    FileDelta delta{.size =
                        random() % 4 == 0 ? random() % kCells * kCellBytes : kCells * kCellBytes};
    const GroupId id{++groups_made_, 0};
    uint64_t length = 0;
    for (uint64_t cell = random() % 10; cell * kCellBytes < delta.size; cell += random() % 20) {
      const uint64_t end = std::min(cell + 1 + random() % 12, delta.size / kCellBytes);
      const bool hole = random() % 3 == 0;
      delta.extents.push_back(
          {cell * kCellBytes, (end - cell) * kCellBytes, hole ? GroupId{} : id, hole ? 0 : length});
      for (; cell < end; ++cell) {
        cells_.erase(cell);
        if (!hole) cells_[cell] = {id, std::exchange(length, length + kCellBytes)};
      }
    }
    cells_.erase(cells_.lower_bound(delta.size / kCellBytes), cells_.end());
    delta.groups = {groups_[id] = MakeGroup(id.origin, length, /*closed=*/true)};
    return delta;
  }

  Shards TakeFreed() {
    Shards freed;
    std::erase_if(groups_, [&](const auto& group) {
      const bool live = std::ranges::any_of(
          cells_, [&](const auto& cell) { return cell.second.first == group.first; });
      if (!live) freed.merge(ShardsOf(group.second));
      return !live;
    });
    return freed;
  }

  void Check(const LayoutRange& layout) const {
    Cells found;
    uint64_t bytes = 0;
    for (const Extent& extent : layout.extents) {
      bytes += extent.length;
      for (uint64_t at = RoundUp(extent.offset, kCellBytes); at < extent.end(); at += kCellBytes) {
        found[at / kCellBytes] = {extent.group, extent.position + at - extent.offset};
      }
      REQUIRE(std::ranges::count(layout.groups, groups_.at(extent.group)) == 1);
    }
    REQUIRE(found == cells_);
    REQUIRE(bytes == cells_.size() * kCellBytes);
    REQUIRE(layout.state.extent_bytes == bytes);
  }

 private:
  using Cells = std::map<uint64_t, std::pair<GroupId, uint64_t>>;

  Cells cells_;
  std::map<GroupId, Group> groups_;
  uint64_t groups_made_ = 0;
};

TEST_CASE("random deltas from two mounts match a model, and free exactly the dead groups") {
  std::mt19937_64 random(PickSeed());
  Rig rig;
  Node node(rig);
  const std::vector<MetaClient*> mounts = {&rig.Mount(), &rig.Mount()};
  const InodeId file = MakeFile(*mounts[0], kRootInode, "f");
  FileModel model;
  DataVersion version{};
  for (int step = 0; step < 200; ++step) {
    const FileDelta delta = model.RandomDelta(random);
    const FileState state = Write(*mounts[random() % 2], file, delta);
    REQUIRE(std::exchange(version, state.version) < state.version);
    REQUIRE(node.Drain() == model.TakeFreed());
    for (MetaClient* const mount : mounts) {
      REQUIRE(Stat(*mount, file).size == delta.size);
      REQUIRE(Stat(*mount, file).data_version == version);
      model.Check(WholeLayout(*mount, file));
    }
  }
}

TEST_CASE("a huge sparse file is read in ranges, truncated and deleted") {
  Rig rig;
  Node node(rig);
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  FileDelta delta{.size = kMaxFileBytes};
  Shards all;
  for (uint64_t i = 1; i <= 600; ++i) {
    delta.groups.push_back(MakeGroup(i, 10, /*closed=*/true));
    delta.extents.push_back({i << 50, 10, delta.groups.back().id, 0});
    all.merge(ShardsOf(delta.groups.back()));
  }
  Write(mount, file, delta);
  CHECK(Must(Await(mount.FetchLayout(file, 0, false))).end < kMaxFileBytes);
  CHECK(WholeLayout(mount, file).extents == delta.extents);

  const uint64_t size = (uint64_t{300} << 50) + 4;
  CHECK(Write(mount, file, {.size = size, .extents = {Extent::Hole(size, kMaxFileBytes)}})
            .extent_bytes == 299 * 10 + 4);
  Shards freed = node.Drain();
  CHECK(freed.size() == 300 * 3);

  Must(Await(mount.Unlink(kRootInode, "f")));
  AwaitCondition([&] { return rig.Status().pending_file_deletions == 0; });
  freed.merge(node.Drain());
  CHECK(freed == all);
  CHECK(Errno(mount.FetchLayout(file, 0, false)) == ESTALE);
}

TEST_CASE("a bad delta or a stale epoch changes nothing") {
  Rig rig;
  Node node(rig);
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  const FileState before = Write(mount, file, WholeFile(1, 100));
  Epoch epoch = Must(Await(mount.AcquireDelegation(file))).epoch;

  FileDelta delta = WholeFile(2, 100);
  SECTION("an unknown group") { delta.groups.clear(); }
  SECTION("a malformed group") { delta.groups[0].devices.pop_back(); }
  SECTION("an extent past its group") { delta.extents[0].position = 1; }
  SECTION("an extent past the file") { delta.size = 99; }
  SECTION("overlapping extents") { delta.extents.push_back(Extent::Hole(50, 60)); }
  SECTION("inline data beside extents") { delta.inline_data = "x"; }
  SECTION("too much inline data") { delta = {.size = 5000, .inline_data = std::string(5000, 'x')}; }
  SECTION("live garbage") { delta.garbage = {delta.groups[0].Column(0)}; }
  SECTION("too large a size") { delta.size = kMaxFileBytes + 1; }
  SECTION("a stale epoch") {
    mount.ReleaseDelegation(file);
    CHECK(Must(Await(rig.Mount().AcquireDelegation(file))).epoch > epoch);
  }
  CHECK_FALSE(Await(mount.Commit(file, epoch, delta)).ok());
  const LayoutRange after = Must(Await(mount.FetchLayout(file, 0, true)));
  CHECK(after.state.version == before.version);
  CHECK(after.extents == WholeFile(1, 100).extents);
  CHECK(node.Drain().empty());
}

TEST_CASE("a dropped redo and garbage are deleted, and a new epoch closes open groups") {
  Rig rig;
  Node node(rig);
  MetaClient& a = rig.Mount();
  const InodeId file = MakeFile(a, kRootInode, "f");
  Group group = MakeGroup(1, 100, /*closed=*/false);
  group.redo = {{7, 0}, {DeviceId{1}, DeviceId{2}}};
  const Group unused = MakeGroup(2, 0, /*closed=*/false);
  Write(a, file, {.size = 100, .extents = {{0, 100, group.id, 0}}, .groups = {group, unused}});
  CHECK(node.Drain().empty());

  group.redo->shard = {8, 0};
  const ShardLocation garbage{DeviceId{3}, {9, 0}};
  const FileState state = Write(a, file, {.size = 100, .groups = {group}, .garbage = {garbage}});
  CHECK(node.Drain() == Shards{{DeviceId{1}, {7, 0}}, {DeviceId{2}, {7, 0}}, garbage});

  CHECK(Must(Await(rig.Mount().AcquireDelegation(file))).state.stamp() > state.stamp());
  group.closed = true;
  CHECK(WholeLayout(a, file).groups == std::vector{group});
  CHECK(node.Drain() == ShardsOf(unused));
}

TEST_CASE("deletions are ordered until they are reported, across a restart") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const Shards shards = ShardsOf(MakeGroup(1, 100, true));
  {
    Node node(rig);
    Write(mount, MakeFile(mount, kRootInode, "f"), WholeFile(1, 100));
    Must(Await(mount.Unlink(kRootInode, "f")));
  }
  rig.Restart();
  AwaitCondition([&] { return rig.Status().pending_shard_deletions == shards.size(); });
  rig.Restart();
  Node node(rig);
  CHECK(node.Ordered() == shards);

  SECTION("by a node that deletes them") { CHECK(node.Drain() == shards); }
  SECTION("or until their devices are gone") {
    node.heartbeat().clear_devices();
    node.Ordered();
  }
  AwaitCondition([&] { return rig.Status().pending_shard_deletions == 0; });
}

TEST_CASE("an open file outlives an unlink by another mount, and a restart") {
  Rig rig;
  Node node(rig);
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  const InodeId open = MakeFile(a, kRootInode, "open");
  Write(a, open, WholeFile(1, 100));
  Must(Await(a.Pin(open)));
  const auto unlink_and_reap_another = [&] {
    MakeFile(a, kRootInode, "closed");
    Must(Await(b.Unlink(kRootInode, "closed")));
    AwaitCondition([&] { return rig.Status().inodes == 2; });
  };

  Must(Await(b.Unlink(kRootInode, "open")));
  unlink_and_reap_another();
  rig.Restart();
  unlink_and_reap_another();
  CHECK(Stat(a, open).links == 0);
  CHECK(Must(Await(a.FetchLayout(open, 0, true))).state.size == 100);
  CHECK(rig.Status().pending_shard_deletions == 0);

  a.Unpin(open);
  AwaitCondition([&] { return rig.Status().pending_shard_deletions == 3; });
  CHECK(Errno(a.Pin(open)) == ESTALE);
}

TEST_CASE("the cluster map follows heartbeats, and survives a restart") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const auto devices = [&] { return Must(Await(mount.FetchClusterMap())).devices; };
  Node first(rig);
  REQUIRE(devices().size() == 3);
  CHECK(devices()[0].up);

  rig.Restart();
  REQUIRE(devices().size() == 3);
  CHECK(devices()[0].address == "node:1");
  CHECK(devices()[0].up);
  AwaitCondition([&] { return !devices()[0].up; });

  Node second(rig);
  second.heartbeat().mutable_devices()->RemoveLast();
  second.Ordered();
  REQUIRE(devices().size() == 2);
  CHECK(devices()[0].up);

  wire::Heartbeat other = second.heartbeat();
  other.set_address("namesake:1");
  CHECK(
      absl::IsAlreadyExists(rig.Connect().Call<wire::Empty>(wire::NODE_HEARTBEAT, other).status()));
  other.set_cluster(Raw(kCluster) + 1);
  CHECK(absl::IsFailedPrecondition(
      rig.Connect().Call<wire::Empty>(wire::NODE_HEARTBEAT, other).status()));

  second.peer().Close();
  rig.Status();  // A round trip on a new connection, by which time the server has seen the close.
  CHECK_FALSE(devices()[0].up);
}

}  // namespace
}  // namespace redfs::testing
