#include <filesystem>
#include <thread>

#include "proto/meta_wire.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

constexpr MountId kRawMount{0x77};

// For a holder that cannot renew while it waits for a few syncs.
constexpr Duration kLeaseForSyncs = std::chrono::seconds(2);

wire::ChangeRequest CreateRequest(uint64_t sequence, const std::string& name) {
  wire::ChangeRequest request;
  request.set_sequence(sequence);
  request.mutable_create()->set_directory(Raw(kRootInode));
  request.mutable_create()->set_name(name);
  request.mutable_create()->set_mode(S_IFREG | 0644);
  request.mutable_create()->set_delegate(true);
  return request;
}

InodeId CreateRaw(RawPeer& peer, uint64_t sequence, const std::string& name) {
  const auto request = CreateRequest(sequence, name);
  return InodeId{Must(peer.Call<wire::ChangeReply>(wire::META_CHANGE, request)).subject()};
}

wire::AttachRequest ClaimOf(InodeId file) {
  wire::AttachRequest claims;
  *claims.add_delegations() = ToWire(file, kFirstEpoch);
  return claims;
}

// Freezes the server and every mount for longer than a lease.
void Freeze(Duration lease) { std::this_thread::sleep_for(lease + lease / 4); }

// Restarts the server on a port that the mounts do not know, and returns the one that they do.
Address MoveServer(Rig& rig) {
  Address home = rig.options().listen;
  rig.options().listen.port = 0;
  rig.Restart();
  return home;
}

TEST_CASE("a delegation passes from mount to mount") {
  Rig rig;
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  const InodeId file = MakeFile(a, kRootInode, "f");
  std::vector<InodeId> recalled;
  a.OnDelegationRecalled([&](InodeId inode) { recalled.push_back(inode); });
  const Delegation first = Must(Await(a.AcquireDelegation(file)));

  Pending wanted(b.AcquireDelegation(file));
  AwaitCondition([&] { return !recalled.empty(); });
  Must(Await(a.Commit(file, first.epoch, WholeFile(1, 100))));
  CHECK_FALSE(wanted.done());
  a.ReleaseDelegation(file);
  const Delegation second = Must(wanted.Get());
  CHECK(second.epoch > first.epoch);
  CHECK(second.mount != first.mount);
  CHECK(second.state.size == 100);
  CHECK(recalled == std::vector{file});

  b.ReleaseDelegation(file);
  CHECK(Must(Await(a.AcquireDelegation(file))).epoch > second.epoch);
}

// Adds one byte at a time, and gives the file up only when it is recalled.
Task<absl::Status> Append(MetaClient& mount, InodeId file, int bytes) {
  bool recalled = false;
  mount.OnDelegationRecalled([&recalled](InodeId) { recalled = true; });
  while (bytes > 0) {
    CO_ASSIGN_OR_RETURN(Delegation held, co_await mount.AcquireDelegation(file));
    for (recalled = false; !recalled && bytes > 0; --bytes) {
      const FileDelta delta{.size = held.state.size + 1};
      CO_ASSIGN_OR_RETURN(held.state, co_await mount.Commit(file, held.epoch, delta));
    }
    mount.ReleaseDelegation(file);
  }
  mount.OnDelegationRecalled(nullptr);
  co_return absl::OkStatus();
}

TEST_CASE("rival appenders lose nothing, even across restarts") {
  Rig rig;
  MetaClient& observer = rig.Mount();
  const InodeId file = MakeFile(observer, kRootInode, "f");
  const std::vector<MetaClient*> mounts = {&rig.Mount(), &rig.Mount(), &rig.Mount()};
  std::vector<Task<absl::Status>> appenders;
  appenders.reserve(mounts.size());
  for (MetaClient* const mount : mounts) appenders.push_back(Append(*mount, file, 150));
  Pending all(AllOf(std::move(appenders)));
  for (const uint64_t size : {50, 150, 300}) {
    AwaitCondition([&] { return all.done() || Stat(observer, file).size >= size; });
    rig.Restart();
  }
  Must(all.Get());
  CHECK(Stat(observer, file).size == 450);
  CHECK(Stat(observer, file).data_version == DataVersion{450});
}

TEST_CASE("a change and a commit that are repeated after a restart take effect once") {
  Rig rig;
  RawPeer before = rig.Connect();
  before.Attach(kRawMount, 1);
  const InodeId file = CreateRaw(before, 1, "f");
  wire::CommitRequest commit = ToWire(WholeFile(1, 100));
  commit.set_inode(Raw(file));
  commit.set_epoch(Raw(kFirstEpoch));
  commit.set_sequence(1);
  Must(before.Call<wire::Inode>(wire::META_COMMIT, commit));

  rig.Restart();
  RawPeer after = rig.Connect();
  CHECK(after.Attach(kRawMount, 2, ClaimOf(file)).lost_delegations().empty());
  CHECK(CreateRaw(after, 1, "f") == file);
  CHECK(Must(after.Call<wire::Inode>(wire::META_COMMIT, commit)).content().file().version() == 1);
  CHECK(ErrnoOf(after.Call<wire::Empty>(wire::META_CHANGE, CreateRequest(2, "f")).status()) ==
        EEXIST);
}

TEST_CASE("creates that are in flight during a restart all succeed, once") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  std::vector<Pending<absl::StatusOr<InodeView>>> creates;
  creates.reserve(60);
  for (int i = 0; i < 60; ++i) {
    creates.emplace_back(mount.Create(kRootInode, std::to_string(i), {.mode = S_IFREG}));
    Await(Yield());
    if (i % 20 < 19) continue;
    rig.Restart();
    Stat(mount, kRootInode);
  }
  for (auto& create : creates) Must(create.Get());
  CHECK(rig.Status().inodes == 61);
}

TEST_CASE("a silent holder is fenced only when a rival wants its file") {
  Rig rig(kLeaseForSyncs);
  RawPeer silent = rig.Connect();
  silent.Attach(kRawMount, 1);
  const InodeId file = CreateRaw(silent, 1, "f");
  const Instant expires_after = Clock::now() + kLeaseForSyncs;
  Must(silent.Call<wire::Empty>(wire::META_RENEW, wire::Empty()));
  silent.Close();

  // This waits out the lease, since the silent mount may have the directory cached.
  MetaClient& rival = rig.Mount();
  MakeFile(rival, kRootInode, "g");
  CHECK(Clock::now() >= expires_after);
  CHECK(rig.Status().mounts == 2);

  SECTION("with no rival it loses nothing") {
    const wire::AttachReply reply = rig.Connect().Attach(kRawMount, 2, ClaimOf(file));
    CHECK_FALSE(reply.fenced());
    CHECK(reply.lost_delegations().empty());
  }
  SECTION("with one, data nodes are told, and a restart does not undo it") {
    CHECK(Must(Await(rival.AcquireDelegation(file))).epoch > kFirstEpoch);
    rig.Restart();
    wire::Heartbeat heartbeat;
    heartbeat.set_cluster(Raw(kCluster));
    heartbeat.set_node("node");
    const auto reply =
        Must(rig.Connect().Call<wire::HeartbeatReply>(wire::NODE_HEARTBEAT, heartbeat));
    REQUIRE(reply.fenced_mounts_size() == 1);
    CHECK(reply.fenced_mounts(0) == Raw(kRawMount));
    CHECK(rig.Connect().Attach(kRawMount, 2, ClaimOf(file)).fenced());
  }
  SECTION("if it misses a grace period, it cannot reclaim what has passed on") {
    rig.Restart();
    Write(rival, file, WholeFile(1, 100));
    Await(rival.Stop());
    CHECK(rig.Connect().Attach(kRawMount, 2, ClaimOf(file)).lost_delegations_size() == 1);
  }
}

TEST_CASE("a mount that stays away for its io_timeout is fenced") {
  Rig rig(kShortLease);
  wire::AttachRequest impatient;
  impatient.set_io_timeout_ms(1);
  rig.Connect().Attach(kRawMount, 1, impatient);
  AwaitCondition([&] { return rig.Status().mounts == 0; });
}

TEST_CASE("a pause with no rival loses nothing but the cache") {
  Rig rig(kShortLease);
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  const Epoch epoch = Must(Await(mount.AcquireDelegation(file))).epoch;
  Must(Await(mount.SetLock(file, {.type = LockType::kExclusive}, LockWaitId{})));
  Freeze(kShortLease);
  RoundTrips trips;
  Stat(mount, file);
  CHECK(trips.Take() > 0);
  Must(Await(mount.Commit(file, epoch, WholeFile(1, 100))));
  CHECK_FALSE(mount.LostLock(file));
}

TEST_CASE("a stall of the server fences nobody, though rivals wait") {
  Rig rig(kLeaseForSyncs);
  MetaClient& holder = rig.Mount();
  MetaClient& rival = rig.Mount();
  const InodeId file = MakeFile(holder, kRootInode, "f");
  const Epoch epoch = Must(Await(holder.AcquireDelegation(file))).epoch;
  const FileLock lock{.type = LockType::kExclusive};
  Must(Await(holder.SetLock(file, lock, LockWaitId{})));
  Pending locked(rival.SetLock(file, lock, LockWaitId{1}));
  Pending delegated(rival.AcquireDelegation(file));
  Must(Await(rival.FetchClusterMap()));  // By now the server has both requests.
  Freeze(kLeaseForSyncs);
  Must(Await(holder.Commit(file, epoch, WholeFile(1, 100))));
  CHECK_FALSE(holder.LostLock(file));
  holder.ReleaseDelegation(file);
  Must(Await(holder.SetLock(file, {.type = LockType::kUnlock}, LockWaitId{})));
  Must(locked.Get());
  CHECK(Must(delegated.Get()).state.size == 100);
}

TEST_CASE("a fenced mount learns what it lost, and carries on under a new id") {
  Rig rig(kShortLease);
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  const Delegation held = Must(Await(mount.AcquireDelegation(file)));
  const FileLock lock{.type = LockType::kExclusive};
  Must(Await(mount.SetLock(file, lock, LockWaitId{})));
  bool told = false;
  mount.OnDelegationRecalled([&](InodeId) { told = true; });

  const Address home = MoveServer(rig);
  MetaClient& rival = rig.Mount();
  Must(Await(rival.SetLock(file, lock, LockWaitId{})));
  Write(rival, file, WholeFile(1, 7));
  Await(rival.Stop());
  rig.options().listen = home;
  rig.Restart();

  CHECK(Errno(mount.Commit(file, held.epoch, WholeFile(2, 100))) == EIO);
  AwaitCondition([&] { return told; });
  CHECK(Stat(mount, file).size == 7);
  mount.ReleaseDelegation(file);
  CHECK(Must(Await(mount.AcquireDelegation(file))).mount != held.mount);

  CHECK(mount.LostLock(file));
  CHECK(Errno(mount.SetLock(file, lock, LockWaitId{})) == EIO);
  Must(Await(mount.SetLock(file, {.type = LockType::kUnlock}, LockWaitId{})));
  CHECK_FALSE(mount.LostLock(file));
  Must(Await(mount.SetLock(file, lock, LockWaitId{})));
}

TEST_CASE("a write that waited while its lock passed to a rival is refused") {
  Rig rig(kShortLease);
  MetaClient& mount = rig.Mount();
  const InodeId file =
      Must(Await(mount.Create(kRootInode, "f", {.mode = S_IFREG}))).attributes.inode;
  const FileLock lock{.type = LockType::kExclusive};
  Must(Await(mount.SetLock(file, lock, LockWaitId{})));

  const Address home = MoveServer(rig);
  Pending write(mount.AcquireDelegation(file));
  MetaClient& rival = rig.Mount();
  Must(Await(rival.SetLock(file, lock, LockWaitId{})));
  Await(rival.Stop());
  rig.options().listen = home;
  rig.Restart();
  CHECK(ErrnoOf(write.Get().status()) == EIO);
  Must(Await(mount.AcquireDelegation(file)));
}

// Says that every unlinked file is open.
class KeepsFilesOpen final : public Service {
 public:
  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    CO_ASSIGN_OR_RETURN(const auto recall, ParseMessage<wire::RecallRequest>(request.message));
    wire::RecallReply reply;
    *reply.mutable_still_open() = recall.unlinked();
    asked |= !recall.unlinked().empty();
    co_return Reply{.message = reply.SerializeAsString()};
  }

  bool asked = false;
};

TEST_CASE("an unlinked file that is open outlives a pause, whoever else comes and goes") {
  KeepsFilesOpen recalls;
  Rig rig(kLeaseForSyncs);
  RawPeer holder = rig.Connect(&recalls);
  holder.Attach(kRawMount, 1);
  const InodeId file = CreateRaw(holder, 1, "temporary");
  wire::ChangeRequest unlink;
  unlink.set_sequence(2);
  unlink.mutable_remove()->set_directory(Raw(kRootInode));
  unlink.mutable_remove()->set_name("temporary");
  Must(holder.Call<wire::ChangeReply>(wire::META_CHANGE, unlink));
  wire::InodeRequest stat;
  stat.set_inode(Raw(file));
  AwaitCondition([&] {
    Must(holder.Call<wire::Empty>(wire::META_RENEW, wire::Empty()));
    return recalls.asked;
  });
  for (int i = 0; i < 2; ++i) Must(holder.Call<wire::Inode>(wire::META_GET_INODE, stat));
  holder.Close();

  // A new mount has the server look at the file again, before one that is unlinked later.
  MetaClient& other = rig.Mount();
  const InodeId later = MakeFile(other, kRootInode, "later");
  Must(Await(other.Unlink(kRootInode, "later")));
  AwaitCondition([&] { return Errno(other.FetchLayout(later, 0, true)) == ESTALE; });
  CHECK(rig.Connect().Attach(kRawMount, 2, ClaimOf(file)).lost_delegations().empty());
}

TEST_CASE("metadata that has gone back to a copy does not keep a mount asking for ever",
          "[rocksdb]") {
  const TempDirectory copy;
  Rig rig;
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  Write(mount, file, WholeFile(1, 100));
  // Taken in the same run of the server, or the mount would be refused outright.
  std::filesystem::copy(rig.options().state_directory + "/db", copy.path() + "/db");
  Write(mount, file, WholeFile(2, 200));
  rig.options().state_directory = copy.path();
  rig.Restart();
  CHECK(Must(Pending(mount.FetchLayout(file, 0, true)).Get()).state.size == 100);
}

TEST_CASE("after a restart, changes wait until every mount is back") {
  Rig rig(std::chrono::minutes(5));
  MetaClient& mount = rig.Mount();
  rig.Connect().Attach(kRawMount, 1);
  rig.Restart();
  Pending create(mount.Create(kRootInode, "f", {.mode = S_IFREG}));
  for (int i = 0; i < 5; ++i) CHECK(Errno(mount.Lookup(kRootInode, std::to_string(i))) == ENOENT);
  CHECK(rig.Status().inodes == 1);
  rig.Connect().Attach(kRawMount, 2);
  Must(create.Get());
}

TEST_CASE("a restart does not wait for a mount whose lease had expired") {
  Rig rig(kShortLease);
  RawPeer silent = rig.Connect();
  silent.Attach(kRawMount, 1);
  AwaitCondition([&] { return silent.closed(); });
  rig.options().lease = std::chrono::minutes(1);
  rig.Restart();

  // Nothing is granted during a grace period.
  MetaClient& mount = rig.Mount();
  RoundTrips trips;
  Stat(mount, kRootInode);
  Stat(mount, kRootInode);
  CHECK(trips.Take() == 1);
  CHECK_FALSE(rig.Connect().Attach(kRawMount, 2).fenced());
}

TEST_CASE("a mount does not take an empty store for the one that it knew") {
  const TempDirectory empty;
  Rig rig;
  MetaClient& mount = rig.Mount({.io_timeout = std::chrono::seconds(1)});
  rig.options().state_directory = empty.path();
  rig.options().database.clear();
  rig.options().file_databases.clear();
  rig.Restart();
  const absl::Status status = Await(mount.Lookup(kRootInode, "f")).status();
  CHECK(ErrnoOf(status) == EIO);
  CHECK_THAT(status.ToString(), Catch::Contains("has been replaced"));
}

}  // namespace
}  // namespace redfs::testing
