// The guard, against data nodes that the test plays itself.
#include <filesystem>
#include <fstream>

#include "proto/meta_wire.h"
#include "proto/recovery.pb.h"
#include "server/store/witness_file.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

namespace fs = std::filesystem;
using Reason = wire::HoldRecord::Reason;

// It never reports a deletion as done, so the orders keep coming for as long as they are allowed.
class Node {
 public:
  Node(Rig& rig, uint64_t device) : rig_(rig) {
    heartbeat.set_cluster(Raw(kCluster));
    heartbeat.set_node(fmt::format("node{}", device));
    heartbeat.set_address("127.0.0.1:1");
    heartbeat.set_witness("");
    heartbeat.add_devices()->set_id(device);
  }

  // Returns how many deletions are ordered.
  int Beat() {
    if (!peer_ || peer_->closed()) peer_ = rig_.Connect();
    auto reply = peer_->Call<wire::HeartbeatReply>(wire::NODE_HEARTBEAT, heartbeat);
    if (absl::IsUnavailable(reply.status())) return Beat();
    heartbeat.set_witness(Must(reply).witness());
    return reply->delete_shards_size();
  }

  void AwaitNewMark() {
    const std::string before = heartbeat.witness();
    AwaitCondition([&] { return Beat(), heartbeat.witness() != before; });
  }

  wire::Heartbeat heartbeat;

 private:
  Rig& rig_;
  std::optional<RawPeer> peer_;
};

// A cluster of one node, which has a deletion queued.
struct Scene {
  Scene() {
    node.Beat();
    MetaClient& client = rig.Mount();
    const InodeId file = MakeFile(client, kRootInode, "file");
    Write(client, file, WholeFile(1, kMiB));
    Write(client, file, WholeFile(2, kMiB));
    Await(client.Stop());
    REQUIRE(node.Beat() == 1);
  }

  std::optional<Reason> Hold() {
    const auto status =
        Must(rig.Connect().Call<wire::RecoveryStatus>(wire::META_RECOVERY_STATUS, wire::Empty()));
    return status.has_hold() ? std::optional(status.hold().reason()) : std::nullopt;
  }

  InodeId Change(const std::string& name) {
    MetaClient& client = rig.Mount();
    const InodeId inode = MakeDirectory(client, kRootInode, name);
    Await(client.Stop());
    return inode;
  }

  void Copy() { fs::copy(rig.options().state_directory, copy.path(), fs::copy_options::recursive); }

  void StartOnCopy() {
    rig.StopServer();
    rig.options().state_directory = copy.path();
    rig.StartServer();
  }

  TempDirectory copy;
  Rig rig;
  Node node{rig, 1};
};

TEST_CASE("restarts of the same metadata hold nothing, even for a node that missed some") {
  Scene s;
  for (int i = 0; i < 3; ++i) s.rig.Restart();
  CHECK(s.node.Beat() == 1);
  CHECK(!s.Hold());
}

TEST_CASE("old metadata orders no deletion until it is confirmed") {
  Scene s;
  const bool taken_while_running = GENERATE(false, true);
  CAPTURE(taken_while_running);
  if (!taken_while_running) s.rig.StopServer();
  s.Copy();
  if (!taken_while_running) s.rig.StartServer();
  s.node.Beat();
  const InodeId lost = s.Change("lost");
  s.node.AwaitNewMark();
  s.StartOnCopy();

  // However far the copy gets on its own, it never catches up.
  s.rig.Restart();
  Node newcomer(s.rig, 9);
  for (int i = 0; i < 3; ++i) {
    s.Change(fmt::format("meanwhile{}", i));
    newcomer.AwaitNewMark();
  }
  CHECK(!s.Hold());

  CHECK(s.node.Beat() == 0);
  CHECK(s.Hold() == wire::HoldRecord::OLD);
  CHECK(Raw(s.Change("new")) > Raw(lost) + 1000);
  CHECK(absl::IsFailedPrecondition(
      s.rig.Connect().Call<wire::BackupRecord>(wire::META_BACK_UP, wire::Empty()).status()));

  s.rig.Restart();  // By now the node's witness is the copy's own.
  newcomer.Beat();
  CHECK(s.node.Beat() == 0);
  CHECK(s.Hold() == wire::HoldRecord::OLD);

  Must(s.rig.Connect().Call<wire::Empty>(wire::META_CONFIRM, wire::Empty()));
  CHECK(s.node.Beat() == 1);
  s.rig.Restart();
  newcomer.Beat();
  CHECK(s.node.Beat() == 1);
}

TEST_CASE("a node that missed the lost history gets no orders before the others have spoken") {
  Scene s;
  Node other(s.rig, 2);
  other.Beat();
  s.Copy();
  s.rig.Restart();
  other.Beat();
  s.StartOnCopy();
  const Instant started = Clock::now();
  const int orders = s.node.Beat();
  if (Clock::now() - started < std::chrono::seconds(3)) CHECK(orders == 0);
  CHECK(other.Beat() == 0);
  CHECK(s.node.Beat() == 0);
}

TEST_CASE("empty metadata is held, and so is the right one after it") {
  Scene s;
  const std::string right = s.rig.options().state_directory;
  s.StartOnCopy();
  s.node.Beat();
  CHECK(s.Hold() == wire::HoldRecord::FOREIGN);

  // Files may have been written under the other.
  s.rig.options().state_directory = right;
  s.rig.Restart();
  CHECK(s.node.Beat() == 0);
  CHECK(s.Hold() == wire::HoldRecord::FOREIGN);
}

TEST_CASE("a node that remembers nothing starts a hold only if it has shards") {
  Scene s;
  s.node.heartbeat.set_witness("");
  CHECK(s.node.Beat() == 1);
  s.node.heartbeat.set_witness("");
  s.node.heartbeat.mutable_devices(0)->set_shards(1);
  CHECK(s.node.Beat() == 0);
  CHECK(s.Hold() == wire::HoldRecord::FOREIGN);
}

TEST_CASE("a mount from a lost history cannot attach") {
  Scene s;
  s.Copy();
  s.rig.Restart();
  wire::AttachRequest request;
  request.set_store(s.rig.Connect().Attach(MountId{5}, 1).store());
  s.rig.Restart();
  CHECK(!s.rig.Connect().Attach(MountId{5}, 2, request).fenced());

  s.StartOnCopy();
  request.set_mount(5);
  request.set_attempt(3);
  CHECK(absl::IsFailedPrecondition(
      s.rig.Connect().Call<wire::AttachReply>(wire::META_ATTACH, request).status()));
}

TEST_CASE("a writer cannot commit on top of commits that old metadata has lost") {
  Scene s;
  MetaClient& client = s.rig.Mount();
  const InodeId file = MakeFile(client, kRootInode, "log");
  const Epoch epoch = Must(Await(client.AcquireDelegation(file))).epoch;
  s.Copy();
  Must(Await(client.Commit(file, epoch, WholeFile(3, kMiB))));
  s.StartOnCopy();

  FileDelta more = WholeFile(4, kMiB);
  more.extents.front().offset = kMiB;
  more.size = 2 * kMiB;
  CHECK(Await(client.Commit(file, epoch, more)).status().message() ==
        DelegationLostError().message());
  client.ReleaseDelegation(file);
  CHECK(Stat(client, file).size == 0);
}

TEST_CASE("a witness file keeps its bytes, forgets damaged ones, and refuses a newer format") {
  TestLoop();
  const TempDirectory directory;
  const auto reopen = [&](const std::string& next) -> absl::StatusOr<std::string> {
    store::WitnessFile file;
    RETURN_IF_ERROR(file.Open(directory.path()));
    wire::Heartbeat report;
    file.AddTo(report);
    REQUIRE(report.has_witness());
    file.Set(next);
    Await(file.Stop());
    return report.witness();
  };
  const auto poke = [&](int offset, char byte) {
    std::fstream(directory.path() + "/WITNESS", std::ios::in | std::ios::out)
        .seekp(offset)
        .put(byte);
  };
  CHECK(Must(reopen("the first")).empty());
  CHECK(Must(reopen("next")) == "the first");
  CHECK(Must(reopen("")) == "next");
  poke(17, '!');
  CHECK(Must(reopen("again")).empty());
  poke(11, 2);
  CHECK(absl::IsFailedPrecondition(reopen("lost").status()));
  poke(11, 1);
  CHECK(Must(reopen("")) == "again");
}

}  // namespace
}  // namespace redfs::testing
