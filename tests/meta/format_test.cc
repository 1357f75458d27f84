#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "absl/strings/escaping.h"
#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "proto/names.h"
#include "server/meta/keys.h"
#include "server/meta/rocks_store.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

namespace keys = meta::keys;

std::string Hex(const std::string& bytes) { return absl::BytesToHexString(bytes); }

// The hexadecimal digits alone.
std::string Digits(std::string text) {
  std::erase(text, ' ');
  return text;
}

std::map<std::string, std::string> FilesUnder(const std::string& directory) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(directory)) {
    std::ostringstream contents;
    if (entry.is_regular_file()) contents << std::ifstream(entry.path()).rdbuf();
    files[entry.path()] = contents.str();
  }
  return files;
}

std::unique_ptr<meta::KvStore> OpenStoreOf(Rig& rig) {
  rig.StopServer();
  return Must(meta::OpenRocksStore(rig.options().state_directory + "/db", 32 * kMiB));
}

TEST_CASE("keys are as documented") {
  const InodeId inode{0x0102030405};
  const GroupId group{0xa1, 0xa2};
  const DeviceId device{0xd1};
  CHECK(NameCookie("a") == 0xaf63dc4c8601ec8c >> 1);  // FNV-1a's published value.
  CHECK(keys::Identity() == "v");
  CHECK(keys::Totals() == "t");
  CHECK(keys::Node("n1") == "nn1");
  CHECK(Hex(keys::Inode(inode)) == Digits("69 0000000102030405"));
  CHECK(Hex(keys::Entry(inode, "a")) == Digits("65 0000000102030405 57b1ee264300f646 61"));
  CHECK(Hex(keys::Xattr(inode, "a")) == Digits("78 0000000102030405 61"));
  CHECK(Hex(keys::Unlinked(inode)) == Digits("75 0000000102030405"));
  CHECK(Hex(keys::Mount(MountId{0xb1})) == Digits("6d 00000000000000b1"));
  CHECK(Hex(keys::Result(MountId{0xb1}, 0x102)) == Digits("72 00000000000000b1 00000102"));
  CHECK(Hex(keys::File(inode)) == Digits("46 0304 0000000102030405 61"));
  CHECK(Hex(keys::Block(inode, 9)) == Digits("46 0304 0000000102030405 62 0000000000000009"));
  CHECK(Hex(keys::Group(inode, group)) ==
        Digits("46 0304 0000000102030405 67 00000000000000a1 00000000000000a2"));
  CHECK(Hex(keys::GroupOnDevice(device, inode, group)) ==
        Digits("44 00000000000000d1 0000000102030405 00000000000000a1 00000000000000a2"));
  CHECK(Hex(keys::DeadShard({device, {0xa1, 0xa2}})) ==
        Digits("53 00000000000000d1 00000000000000a1 00000000000000a2"));
  CHECK(Hex(keys::DeadShardsOn(DeviceId{0x1ff}).to) == Digits("53 00000000000002"));
}

TEST_CASE("a block's extents are stored as documented") {
  const std::vector<Extent> extents = {{5, 3, {1, 2}, 7}, {10, 4, {1, 2}, 0}};
  CHECK(Hex(ToWire(extents).SerializeAsString()) ==
        Digits("0a0b 090100000000000000 1002  1208 05030007 02040000"));
}

TEST_CASE("a newer format, or another cluster's store, is refused untouched", "[rocksdb]") {
  Rig rig;
  MakeFile(rig.Mount(), kRootInode, "f");
  std::string reason;
  SECTION("a newer format") {
    wire::IdentityRecord identity;
    identity.set_format(2);
    identity.set_cluster(Raw(kCluster));
    Must(Await(meta::PutOnce(*OpenStoreOf(rig), keys::Identity(), identity.SerializeAsString())));
    reason = "format 2";
  }
  SECTION("another cluster") {
    rig.options().cluster = ClusterId{0xc2};
    reason = "belongs to cluster 00000000000000c1";
  }
  SECTION("another program's database") {
    Must(Await(meta::DeleteOnce(*OpenStoreOf(rig), {keys::Identity()})));
    reason = "another program";
  }
  SECTION("a store that has lost a file") {
    rig.StopServer();
    std::filesystem::remove(rig.options().state_directory + "/db/CURRENT");
    reason = "CURRENT";
  }
  rig.StopServer();
  const auto before = FilesUnder(rig.options().state_directory);
  CHECK_THAT(Await(MetaServer::Start(rig.options())).status().ToString(), Catch::Contains(reason));
  CHECK((FilesUnder(rig.options().state_directory) == before));
}

TEST_CASE("a deleted file and a mount that has left leave no key behind") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const InodeId kept = MakeFile(mount, kRootInode, "kept");
  Write(mount, kept, WholeFile(1, 100));
  const InodeId deleted = MakeFile(mount, kRootInode, "deleted");
  Write(mount, deleted, WholeFile(2, 3 * kBlockBytes));
  Must(Await(mount.SetXattr(deleted, "user.k", "v", 0)));
  Must(Await(mount.Unlink(kRootInode, "deleted")));
  Await(mount.Stop());
  AwaitCondition([&] {
    const ClusterStatus status = rig.Status();
    return status.pending_file_deletions + status.pending_shard_deletions == 0;
  });

  std::vector<std::string> found;
  rig.StopServer();
  const OpenedStores stores(rig.options());
  for (meta::KvStore* const store : stores->all()) {
    for (const auto& pair : Must(Await(meta::ScanOnce(*store, {"", "\xff"}, 100)))) {
      found.push_back(pair.key);
    }
  }
  std::erase_if(found, [](const std::string& key) {  // The server's own bookkeeping.
    return key == keys::Backup() || key == keys::Scrub() || key.starts_with(keys::AllRuns().from);
  });
  std::ranges::sort(found);
  const GroupId group{1, 0};
  CHECK(found == std::vector{keys::GroupOnDevice(DeviceId{1}, kept, group),
                             keys::GroupOnDevice(DeviceId{2}, kept, group),
                             keys::GroupOnDevice(DeviceId{3}, kept, group), keys::File(kept),
                             keys::Block(kept, 0), keys::Group(kept, group),
                             keys::Entry(kRootInode, "kept"), keys::Inode(kRootInode),
                             keys::Inode(kept), keys::Totals(), keys::Identity()});
}

TEST_CASE("recovery from a power cut keeps a prefix of the transactions", "[rocksdb]") {
  constexpr size_t kRecordBytes = 16 * kKiB;  // Two fill a block of RocksDB's log.
  constexpr size_t kRecordOverhead = 24;
  const TempDirectory directory;
  const std::string live = directory.path() + "/live";
  const std::string cut = directory.path() + "/cut";
  TestLoop();
  const auto store = Must(meta::OpenRocksStore(live, 32 * kMiB));
  for (const char* key : {"a", "b", "c"}) {
    Must(Await(meta::PutOnce(*store, key, std::string(kRecordBytes - kRecordOverhead, 'v'))));
  }
  std::filesystem::copy(live, cut);
  std::string log;
  for (const auto& entry : std::filesystem::directory_iterator(cut)) {
    if (entry.path().extension() == ".log") log = entry.path();
  }
  CHECK(std::filesystem::file_size(log) > 4 * kRecordBytes);

  size_t survivors = 3;
  SECTION("all of them, if nothing was lost") {}
  SECTION("none after a record that was lost") {
    std::fstream(log).seekp(kRecordBytes) << std::string(kRecordBytes, '\0');
    survivors = 1;
  }
  for (int start = 0; start < 2; ++start) {
    const auto recovered = Must(meta::OpenRocksStore(cut, 32 * kMiB));
    CHECK(Must(Await(meta::ScanOnce(*recovered, {"a", "z"}, 10))).size() == survivors + start);
    Must(Await(meta::PutOnce(*recovered, "later", "x")));
  }
}

TEST_CASE("a read waits for the sync of what it has seen, and for no other", "[rocksdb]") {
  const TempDirectory directory;
  TestLoop();
  const auto store = Must(meta::OpenRocksStore(directory.path(), 32 * kMiB));
  Must(Await(meta::PutOnce(*store, "gone", "x")));
  const uint64_t syncs = Counter::ValueOf("meta_syncs_total");
  Pending put(meta::PutOnce(*store, "new", "x"));
  Pending erase(meta::DeleteOnce(*store, {"gone"}));
  Pending sees_put(meta::ScanOnce(*store, {"n", "o"}, 10));
  Pending sees_erase(meta::ScanOnce(*store, {"g", "h"}, 10));
  Pending unrelated(meta::ScanOnce(*store, {"a", "b"}, 10));
  CHECK(unrelated.done());
  CHECK_FALSE(sees_put.done());
  CHECK_FALSE(sees_erase.done());
  CHECK(Must(sees_put.Get()).size() == 1);
  CHECK(Must(sees_erase.Get()).empty());
  Must(put.Get());
  Must(erase.Get());
  CHECK(Counter::ValueOf("meta_syncs_total") == syncs + 1);
}

}  // namespace
}  // namespace redfs::testing
