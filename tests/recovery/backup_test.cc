#include <sys/stat.h>

#include <random>

#include "recovery/meta_link.h"
#include "recovery/restore.h"
#include "server/meta/backup_shards.h"
#include "tests/client/cluster.h"

namespace redfs::recovery {
namespace {

using testing::Await;
using testing::Must;
using testing::RandomBytes;

// Gives its bytes back in pieces, and fails from `fail_at` on.
struct Memory final : meta::BackupSink, meta::BackupSource {
  explicit Memory(std::string contents = "") : bytes(std::move(contents)) {}

  Task<absl::Status> Write(std::string more) override {
    largest_write = std::max(largest_write, more.size());
    bytes += more;
    co_return absl::OkStatus();
  }

  Task<absl::StatusOr<std::string>> Read() override {
    if (position >= fail_at) co_return absl::UnavailableError("the source has gone");
    std::string piece = bytes.substr(position, 100'003);
    position += piece.size();
    co_return piece;
  }

  std::string bytes;
  size_t position = 0;
  size_t fail_at = SIZE_MAX;
  size_t largest_write = 0;
};

// A cluster whose metadata has `files` extended attributes of 64,000 bytes.
struct BackupScene {
  explicit BackupScene(int files, size_t nodes) : cluster(nodes) {
    MetaClient& names = cluster.fs().names();
    for (int i = 0; i < files; ++i) {
      const auto made = Must(Await(names.Create(kRootInode, std::to_string(i), {.mode = S_IFREG})));
      Must(Await(names.SetXattr(made.attributes.inode, "user.big", RandomBytes(64'000, i), 0)));
    }
    link = Must(Await(MetaLink::Connect(*transport, {options.listen})));
  }
  BackupScene(const BackupScene&) = delete;
  BackupScene& operator=(const BackupScene&) = delete;
  ~BackupScene() { Await(transport->Stop()); }

  std::string BackUp() {
    Memory sink;
    const meta::Stores snapshot = Must(Await(link->OpenSnapshot()));
    Must(Await(meta::WriteBackup(snapshot, sink)));
    CHECK(sink.largest_write < 512 * kKiB);
    return sink.bytes;
  }

  absl::Status Verify(const std::string& bytes) const {
    Memory source(bytes);
    return Await(VerifyBackup(source, options.cluster)).status();
  }

  testing::Cluster cluster;
  MetaOptions& options = cluster.meta_options();
  const std::unique_ptr<Transport> transport = Transport::Tcp(options.transport, nullptr);
  std::optional<MetaLink> link;
};

Task<absl::StatusOr<ClusterMap>> Give(ClusterMap map) { co_return map; }

TEST_CASE("any damage to a backup is noticed") {
  BackupScene s(/*files=*/12, /*nodes=*/0);
  const std::string good = s.BackUp();
  Must(s.Verify(good));
  REQUIRE(good.starts_with(std::string("RedFSbak\0\0\0\1", 12)));

  std::mt19937_64 random(1);
  for (size_t i = 0; i < 200; ++i) {
    const size_t at = i < 60 ? i : i < 80 ? good.size() - 1 - (i - 60) : random() % good.size();
    CAPTURE(at);
    std::string flipped = good;
    flipped[at] ^= static_cast<char>(1 << random() % 8);
    CHECK(!s.Verify(flipped).ok());
    CHECK(absl::IsDataLoss(s.Verify(good.substr(0, at))));
  }
  CHECK(absl::IsDataLoss(s.Verify(good + "x")));

  std::string newer = good;
  newer[11] = 2;
  CHECK(absl::IsFailedPrecondition(s.Verify(newer)));
  Memory source(good);
  CHECK(absl::IsFailedPrecondition(Await(VerifyBackup(source, ClusterId{1})).status()));
}

TEST_CASE("a backup of several parts can be read without any two nodes") {
  BackupScene s(/*files=*/140, /*nodes=*/6);
  const wire::BackupRecord record = Must(Await(s.link->BackUp()));
  REQUIRE(record.parts() == 3);
  const ClusterMap whole = Must(Await(s.link->Map()));
  for (int second = 1; second < 6; ++second) {
    for (int first = 0; first < second; ++first) {
      CAPTURE(first, second);
      ClusterMap map = whole;
      map.devices.erase(map.devices.begin() + second);
      map.devices.erase(map.devices.begin() + first);
      StoreClient store(s.options.transport, [&] { return Give(map); });
      meta::StoredBackups found = Await(meta::FindBackups(store));
      meta::ShardSource source(store, found[record.id()]);
      CHECK(Await(source.ReadSeal()).status() == absl::OkStatus());
      CHECK(Await(VerifyBackup(source, s.options.cluster)).status() == absl::OkStatus());
      Await(store.Stop());
    }
  }
}

TEST_CASE("a restore leaves files alone, and one that is interrupted can only be run again") {
  BackupScene s(/*files=*/12, /*nodes=*/0);
  const std::string backup = s.BackUp();
  s.cluster.Unmount();
  s.cluster.StopMeta();
  NodeDirectory nodes(s.options.transport, [] { return Give({}); });
  const auto restore = [&](size_t fail_at) {
    Memory source(backup);
    source.fail_at = fail_at;
    return Await(Restore(s.options, source, nodes, /*last_inode=*/1ULL << 30));
  };
  CHECK(absl::IsFailedPrecondition(restore(SIZE_MAX).status()));

  s.options.state_directory += "2";
  CHECK(absl::IsUnavailable(restore(backup.size() / 2).status()));
  const absl::Status refused = Await(MetaServer::Start(s.options)).status();
  CHECK_THAT(std::string(refused.message()), Catch::Contains("did not finish"));
  CHECK(Must(restore(SIZE_MAX)).inodes == 13);
  Await(nodes.Stop());

  s.cluster.StartMeta();
  MetaClient& names = s.cluster.fs().names();
  for (int i = 0; i < 12; ++i) {
    const InodeId inode = Must(Await(names.Lookup(kRootInode, std::to_string(i)))).attributes.inode;
    testing::RequireSame(Must(Await(names.GetXattr(inode, "user.big"))), RandomBytes(64'000, i));
  }
  const auto made = Must(Await(names.Create(kRootInode, "new", {.mode = S_IFREG})));
  CHECK(Raw(made.attributes.inode) > 1ULL << 30);
}

}  // namespace
}  // namespace redfs::recovery
