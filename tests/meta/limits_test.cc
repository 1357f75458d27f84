// What happens at the limits of time and memory.
#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "server/meta/file_table.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

TEST_CASE("calls fail after io_timeout, or when the mount stops") {
  Rig rig;
  MetaClient& impatient = rig.Mount({.io_timeout = std::chrono::milliseconds(50)});
  MetaClient& patient = rig.Mount();
  rig.StopServer();
  Pending waiting(patient.Lookup(kRootInode, "f"));
  CHECK(Errno(impatient.Lookup(kRootInode, "f")) == EIO);
  CHECK_FALSE(waiting.done());
  Await(patient.Stop());
  CHECK(ErrnoOf(waiting.Get().status()) == EIO);
  CHECK(Errno(patient.GetAttributes(kRootInode)) == EIO);
  CHECK(absl::IsUnavailable(
      Await(MetaClient::Start({.servers = {rig.options().listen}}, rig.options().transport))
          .status()));
}

// Grants and renews leases, and answers nothing else until it is mended.
class HungServer final : public Service {
 public:
  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    if (request.method == wire::META_ATTACH) {
      wire::AttachReply reply;
      reply.set_lease_ms(60'000);
      co_return Reply{.message = reply.SerializeAsString()};
    }
    if (request.method != wire::META_RENEW) co_await mended.Wait();
    co_return Reply();
  }

  Condition mended;
};

TEST_CASE("a server whose disk has hung holds up neither a call nor an unmount for ever") {
  TestLoop();
  HungServer server;
  const TransportOptions secret{.key = ClusterKey::Generate()};
  const auto transport = Transport::Tcp(secret, nullptr);
  const Address address = Must(transport->Listen({"127.0.0.1", 0}, server));
  const MetaClientOptions options{{address}, std::chrono::milliseconds(100)};
  const auto caller = Must(Await(MetaClient::Start(options, secret)));
  const auto idle = Must(Await(MetaClient::Start(options, secret)));
  CHECK(ErrnoOf(Pending(caller->Unlink(kRootInode, "f")).Get()) == EIO);
  Await(idle->Stop());
  Await(caller->Stop());
  server.mended.NotifyAll();
  Await(transport->Stop());
}

TEST_CASE("a change that has timed out is not made later") {
  Rig rig(std::chrono::minutes(5));
  MetaClient& mount = rig.Mount({.io_timeout = std::chrono::seconds(1)});
  MetaClient& patient = rig.Mount();
  rig.Connect().Attach(MountId{1}, 1);
  rig.Restart();  // Changes now wait for the third mount.
  Pending late(mount.Create(kRootInode, "late", {.mode = S_IFREG}));
  CHECK(ErrnoOf(late.Get().status()) == EIO);
  AwaitCondition([&] { return Errno(mount.Lookup(kRootInode, "late")) == ENOENT; });
  rig.Connect().Attach(MountId{1}, 2);
  MakeFile(patient, kRootInode, "next");
  CHECK(Errno(patient.Lookup(kRootInode, "late")) == ENOENT);
}

TEST_CASE("at its cap the server grants nothing, and gets back all that mounts can spare") {
  constexpr uint64_t kCap = 64 * 1024;  // For 32 MiB.
  constexpr uint64_t kFirstUnused = 1000;
  Rig rig(std::chrono::seconds(2));
  rig.options().memory_bytes = 32 * kMiB;
  rig.Restart();
  MetaClient& mount = rig.Mount();
  const InodeId early = MakeFile(mount, kRootInode, "early");

  wire::AttachRequest claims;
  wire::ReturnRequest down_to_the_threshold;
  for (uint64_t i = 0; i < kCap; ++i) {
    claims.add_pins(kFirstUnused + i);
    if (i <= kCap / 8) down_to_the_threshold.add_inodes(kFirstUnused + i);
  }
  RawPeer hoarder = rig.Connect();
  hoarder.Attach(MountId{1}, 1, claims);
  const auto crowded = [&] {
    return Must(hoarder.Call<wire::RenewReply>(wire::META_RENEW, wire::Empty())).shed();
  };
  CHECK(crowded());

  const InodeId late = MakeFile(mount, kRootInode, "late");
  Must(Await(mount.SetAttributes(early, {.permissions = 0600})));
  RoundTrips trips;
  CHECK(Stat(mount, early).mode == (S_IFREG | 0600));
  CHECK(Stat(mount, late).size == 0);
  CHECK(trips.Take() == 2);

  Must(hoarder.Call<wire::Empty>(wire::META_RETURN, down_to_the_threshold));
  AwaitCondition([&] { return !crowded(); });
}

TEST_CASE("a commit that leaves a block in too many pieces changes nothing") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  FileDelta delta = WholeFile(1, kBlockBytes);
  Write(mount, file, delta);
  delta.groups.clear();
  delta.extents.clear();
  for (uint64_t i = 0; i < meta::kMaxBlockExtents; ++i) {
    delta.extents.push_back(Extent::Hole((2 * i) + 1, (2 * i) + 2));
  }
  const Epoch epoch = Must(Await(mount.AcquireDelegation(file))).epoch;
  CHECK(absl::IsInvalidArgument(Await(mount.Commit(file, epoch, delta)).status()));
  CHECK(Must(Await(mount.FetchLayout(file, 0, true))).extents.size() == 1);
}

constexpr uint64_t kLargeBlocks = 1024;

TEST_CASE("a large truncate is made in steps") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  Write(mount, file, WholeFile(1, kLargeBlocks * kBlockBytes));
  const FileDelta truncate{.size = 5, .extents = {Extent::Hole(5, kMaxFileBytes)}};
  const std::vector<Extent> rest = WholeFile(1, 5).extents;

  SECTION("before its commit returns") {
    const uint64_t before = Counter::ValueOf("meta_write_transactions_total");
    const FileState state = Write(mount, file, truncate);
    CHECK(Counter::ValueOf("meta_write_transactions_total") - before >= kLargeBlocks / 256);
    CHECK(state.extent_bytes == 5);
    CHECK(state.version == DataVersion{2});
  }
  SECTION("which no reader sees, and which the next writer finishes after a crash") {
    Await(mount.Stop());
    rig.StopServer();
    wire::CommitRequest request = ToWire(truncate);
    request.set_inode(Raw(file));
    request.set_epoch(Raw(kFirstEpoch));
    meta::DeviceSet freed;
    {
      const OpenedStores stores(rig.options());
      meta::KvStore* const store = &stores->FilesOf(file);
      const auto first =
          Await(meta::Transact(*store, meta::CommitFile, MountId{1}, request, freed));
      REQUIRE(Must(first).file().extent_bytes() > 5);
    }
    rig.StartServer();
  }
  MetaClient& next = rig.Mount();
  CHECK(Stat(next, file).size == 5);
  CHECK(Must(Await(next.FetchLayout(file, 0, true))).extents == rest);
  CHECK(Write(next, file, {.size = kLargeBlocks * kBlockBytes}).extent_bytes == 5);
  CHECK(Must(Await(next.FetchLayout(file, 0, true))).extents == rest);
}

}  // namespace
}  // namespace redfs::testing
