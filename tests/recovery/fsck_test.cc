// Each kind of damage is done to a real cluster, and fsck must name it and the file, and no other.
#include "recovery/fsck.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <set>

#include "base/random.h"
#include "proto/meta_wire.h"
#include "server/meta/keys.h"
#include "server/meta/open_stores.h"
#include "store_client/page_summer.h"
#include "store_client/store_client.h"
#include "tests/client/cluster.h"

namespace redfs::recovery {
namespace {

namespace keys = meta::keys;
using testing::Await;
using testing::AwaitCondition;
using testing::Must;
using testing::RandomBytes;

using Lines = std::set<std::string>;  // Each is "kind path".

constexpr size_t kFileBytes = kMiB + 100'000;

// Changes the stopped server's store, and remembers how to change it back.
class Editor {
 public:
  using Undo = std::map<std::string, std::optional<std::string>>;

  Editor(const MetaOptions& options, Undo& undo)
      : term_(Must(Await(meta::OpenStoresAlone(options)))), undo_(undo) {}
  Editor(const Editor&) = delete;
  Editor& operator=(const Editor&) = delete;
  ~Editor() { Await(term_->Stop()); }

  std::optional<std::string> Get(const std::string& key) {
    const auto found = Must(Await(ScanOnce(store(), keys::Only(key), 1)));
    return found.empty() ? std::nullopt : std::optional(found.front().value);
  }

  void Set(const std::string& key, const std::optional<std::string>& value) {
    undo_.try_emplace(key, Get(key));
    Must(Await(value ? PutOnce(store(), key, *value) : DeleteOnce(store(), {key})));
  }

  template <typename Record>
  void Change(const std::string& key, const std::function<void(Record&)>& change) {
    auto record = Must(meta::ParseRecord<Record>(Get(key).value_or("")));
    change(record);
    Set(key, record.SerializeAsString());
  }

 private:
  meta::KvStore& store() { return term_->stores().names(); }

  const std::unique_ptr<meta::Term> term_;
  Undo& undo_;
};

//   /outer/inner/file   one closed group, and an extended attribute
//   /log                one open group, all of it in a redo
//   /other              one closed group, which no test harms
//
// Deletions are held throughout, which keeps upkeep from mending anything.
class Scene {
 public:
  Scene() {
    outer = Make(kRootInode, "outer", S_IFDIR);
    inner = Make(outer, "inner", S_IFDIR);
    file = Make(inner, "file", S_IFREG);
    Must(Await(cluster.fs().names().SetXattr(file, "user.tag", "value", 0)));
    group = Fill(file, RandomBytes(kFileBytes, 1));
    Fill(Make(kRootInode, "other", S_IFREG), RandomBytes(50'000, 2));
    RefreshMap();
    MakeLog();
    cluster.Unmount();
    Edit([](Editor& editor) { editor.Set(keys::Hold(), ""); });
    undo_.clear();
  }
  Scene(const Scene&) = delete;
  Scene& operator=(const Scene&) = delete;
  ~Scene() { Await(store_.Stop()); }

  // Undoes the last edit first.
  void Edit(const std::function<void(Editor&)>& edit) {
    cluster.StopMeta();
    {
      Editor editor(cluster.meta_options(), undo_);
      for (const auto& [key, value] : Editor::Undo(undo_)) editor.Set(key, value);
      undo_.clear();
      edit(editor);
    }
    cluster.StartMeta();
  }

  // Leaves out the hold.
  Lines Check(bool read_data = false) {
    Lines lines;
    const MetaOptions& options = cluster.meta_options();
    summary = Must(
        Await(Fsck({{options.listen}, options.transport, read_data}, [&](const Problem& problem) {
          UNSCOPED_INFO(problem.detail);
          lines.insert(fmt::format("{} {}", NameOf(problem.kind), problem.path));
        })));
    REQUIRE(lines.erase("deletions_held ") == 1);
    return lines;
  }

  void PutShard(InodeId inode, const ShardLocation& location, const std::string& bytes) {
    Must(Await(store_.ConnectTo(location.device)));
    PageSummer summer(location.shard, 0);
    summer.Add(bytes);
    Must(Await(store_.Append({.inode = inode}, {.location = location,
                                                .bytes = {Buffer::CopyOf(bytes)},
                                                .checksums = summer.checksums()})));
  }

  absl::StatusOr<std::string> ReadColumn(uint32_t column, uint64_t offset, uint64_t size) {
    std::string bytes(size, '\0');
    ShardRead read;
    read.Add(offset, bytes);
    RETURN_IF_ERROR(Await(store_.Read(group.Column(column), read)));
    return bytes;
  }

  std::string GetColumn(uint32_t column) {
    return Must(ReadColumn(column, 0, group.ColumnBytes(column)));
  }

  // Has the file's group name new shards with these contents. An empty one does not exist.
  void ReplaceColumns(const std::map<uint32_t, std::string>& columns) {
    Group changed = group;
    for (const auto& [column, bytes] : columns) {
      changed.rebuilt[column] = {RandomId(), 0};
      if (!bytes.empty()) PutShard(file, changed.Column(column), bytes);
    }
    SetGroup(file, changed);
  }

  // The same for the replicas of the log's redo.
  void ReplaceRedo(const std::vector<std::string>& replicas) {
    Group changed = log_group;
    changed.redo->shard = {RandomId(), 0};
    for (size_t i = 0; i < replicas.size(); ++i) {
      if (replicas[i].empty()) continue;
      PutShard(log, {changed.redo->replicas[i], changed.redo->shard}, replicas[i]);
    }
    SetGroup(log, changed);
  }

  void RefreshMap() { map_ = Must(Await(cluster.fs().names().FetchClusterMap())); }

  size_t NodeOf(uint32_t column) const {
    const auto device = std::ranges::find(map_.devices, group.devices[column], &DeviceInfo::id);
    return device->node.back() - '0';
  }

  testing::Cluster cluster;
  InodeId outer{};
  InodeId inner{};
  InodeId file{};
  InodeId log{};
  Group group;
  Group log_group;
  const std::string log_bytes = RandomBytes(10'000, 3);
  FsckSummary summary;  // Of the last check.

 private:
  InodeId Make(InodeId directory, const char* name, uint32_t type) {
    const NewInode inode{.mode = type | 0755};
    return Must(Await(cluster.fs().names().Create(directory, name, inode))).attributes.inode;
  }

  Group Fill(InodeId inode, const std::string& bytes) {
    const testing::File handle = testing::Cluster::Open(cluster.fs(), inode);
    testing::Write(handle, 0, bytes);
    Must(Await(handle->Flush()));
    return cluster.Layout(handle).groups.at(0);
  }

  // By hand, since a mount would finish the tail.
  void MakeLog() {
    log = Make(kRootInode, "log", S_IFREG);
    const Redo redo{{7, 64}, {group.devices.begin(), group.devices.begin() + 3}};
    log_group = {.id = {7, 32}, .devices = group.devices, .length = log_bytes.size(), .redo = redo};
    for (const DeviceId device : redo.replicas) PutShard(log, {device, redo.shard}, log_bytes);
    MetaClient& names = cluster.fs().names();
    const Epoch epoch = Must(Await(names.AcquireDelegation(log))).epoch;
    Must(Await(names.Commit(log, epoch,
                            {.size = log_bytes.size(),
                             .extents = {{0, log_bytes.size(), log_group.id, 0}},
                             .groups = {log_group}})));
    names.ReleaseDelegation(log);
  }

  void SetGroup(InodeId inode, const Group& changed) {
    Edit([&](Editor& editor) {
      editor.Change<wire::GroupRecord>(keys::Group(inode, changed.id), [&](auto& record) {
        *record.mutable_group() = ToWire(changed);
      });
    });
  }

  Task<absl::StatusOr<ClusterMap>> Map() const { co_return map_; }

  Editor::Undo undo_;
  ClusterMap map_;
  StoreClient store_{cluster.meta_options().transport, [this] { return Map(); }};
};

std::string EntryTo(InodeId inode) {
  wire::EntryRecord entry;
  entry.set_inode(Raw(inode));
  return entry.SerializeAsString();
}

struct Damage {
  const char* what;
  std::function<void(Editor&)> edit;
  Lines expected;
};

void RequireFound(Scene& scene, const std::vector<Damage>& damages) {
  for (const Damage& damage : damages) {
    INFO(damage.what);
    scene.Edit(damage.edit);
    CHECK(scene.Check() == damage.expected);
  }
  scene.Edit([](Editor&) {});
  CHECK(scene.Check(/*read_data=*/true).empty());
}

TEST_CASE("fsck finds each kind of damage to names") {
  Scene s;
  const auto inode = [](InodeId id, const std::function<void(wire::InodeRecord&)>& change) {
    return [=](Editor& editor) { editor.Change(keys::Inode(id), change); };
  };
  const auto set = [](const std::string& key, const std::optional<std::string>& value) {
    return [=](Editor& editor) { editor.Set(key, value); };
  };
  const std::string entry = keys::Entry(s.inner, "file");
  const std::string detached = fmt::format("<inode {}>", Raw(s.outer));
  RequireFound(s, {{"an entry whose inode has gone",
                    set(keys::Entry(s.outer, "ghost"), EntryTo(InodeId{999})),
                    {"bad_entry /outer/ghost", "entry_count /outer"}},
                   {"an entry under the wrong cookie",
                    [&](Editor& editor) {
                      editor.Set(entry, std::nullopt);
                      editor.Set(entry + "2", EntryTo(s.file));
                    },
                    {"bad_entry /outer/inner/file2"}},
                   {"an entry that cannot be parsed",
                    set(entry, "\xff"),
                    {"damaged_record /outer/inner", "unreachable "}},
                   {"an inode that cannot be parsed",
                    set(keys::Inode(s.file), "\xff"),
                    {"damaged_record /outer/inner/file"}},
                   {"a file's link count",
                    inode(s.file, [](auto& record) { record.set_links(2); }),
                    {"link_count /outer/inner/file"}},
                   {"a directory's link count",
                    inode(s.outer, [](auto& record) { record.set_links(2); }),
                    {"link_count /outer"}},
                   {"a named file that is queued for deletion",
                    set(keys::Unlinked(s.file), ""),
                    {"link_count /outer/inner/file"}},
                   {"a count of entries",
                    inode(s.inner, [](auto& record) { record.set_entries(0); }),
                    {"entry_count /outer/inner"}},
                   {"a wrong parent",
                    inode(s.inner, [](auto& record) { record.set_parent(Raw(kRootInode)); }),
                    {"bad_parent /outer/inner", "link_count /", "link_count /outer"}},
                   {"a directory with two names",
                    set(keys::Entry(s.outer, "inner2"), EntryTo(s.inner)),
                    {"bad_parent /outer/inner", "entry_count /outer"}},
                   {"a directory with no name",
                    set(keys::Entry(kRootInode, "outer"), std::nullopt),
                    {"entry_count /", "unreachable ", "unreachable " + detached + "/inner"}},
                   {"a loop of directories whose counts all agree",
                    [&](Editor& editor) {
                      editor.Set(keys::Entry(kRootInode, "outer"), std::nullopt);
                      editor.Set(keys::Entry(s.inner, "outer"), EntryTo(s.outer));
                      const auto count = [](int more) {
                        return [=](wire::InodeRecord& record) {
                          record.set_links(record.links() + more);
                          record.set_entries(record.entries() + more);
                        };
                      };
                      inode(kRootInode, count(-1))(editor);
                      inode(s.inner, count(1))(editor);
                      inode(s.outer,
                            [&](auto& record) { record.set_parent(Raw(s.inner)); })(editor);
                    },
                    {"unreachable " + detached + "/inner/outer",
                     fmt::format("unreachable <inode {}>/outer/inner", Raw(s.inner))}},
                   {"a lost extended attribute",
                    set(keys::Xattr(s.file, "user.tag"), std::nullopt),
                    {"bad_xattrs /outer/inner/file"}},
                   {"an unlisted extended attribute",
                    set(keys::Xattr(s.log, "user.tag"), "x"),
                    {"bad_xattrs /log"}},
                   {"totals that would hand out a number again",
                    [](Editor& editor) {
                      editor.Change<wire::TotalsRecord>(
                          keys::Totals(), [](auto& totals) { totals.set_last_inode(2); });
                    },
                    {"bad_totals "}}});
}

TEST_CASE("fsck finds each kind of damage to layouts") {
  Scene s;
  const auto file = [](InodeId id, const std::function<void(wire::FileRecord&)>& change) {
    return [=](Editor& editor) { editor.Change(keys::File(id), change); };
  };
  const auto set = [](const std::string& key, const std::optional<std::string>& value) {
    return [=](Editor& editor) { editor.Set(key, value); };
  };
  const std::string group = keys::Group(s.file, s.group.id);
  const std::string path = " /outer/inner/file";
  RequireFound(
      s,
      {{"a layout of no inode", set(keys::File(InodeId{999}), ""), {"stray_layout "}},
       {"a layout of a directory", set(keys::File(s.outer), ""), {"stray_layout /outer"}},
       {"a lost size", set(keys::File(s.file), std::nullopt), {"damaged_record" + path}},
       {"a block that cannot be parsed",
        set(keys::Block(s.file, 0), "\xff"),
        {"damaged_record" + path}},
       {"a lost block",
        set(keys::Block(s.file, 0), std::nullopt),
        {"bad_extent" + path, "live_bytes" + path}},
       {"an extent past the end of the file",
        file(s.file, [](auto& record) { record.set_size(kFileBytes - 1); }),
        {"bad_extent" + path}},
       {"an extent past the end of its group",
        set(keys::Block(s.file, 0),
            ToWire(std::vector<Extent>{{0, kFileBytes, s.group.id, 1}}).SerializeAsString()),
        {"bad_extent" + path}},
       {"inline data beside extents",
        file(s.file, [](auto& record) { record.set_inline_data("x"); }),
        {"bad_extent" + path}},
       {"a lost group", set(group, std::nullopt), {"missing_group" + path, "device_index" + path}},
       {"a count of live bytes",
        [&](Editor& editor) {
          editor.Change<wire::GroupRecord>(group, [](auto& record) { record.set_live_bytes(1); });
        },
        {"live_bytes" + path}},
       {"an open group that is not listed",
        file(s.log, [](auto& record) { record.clear_open_groups(); }),
        {"open_groups /log"}},
       {"a closed group that is listed as open",
        file(s.file, [&](auto& record) { *record.add_open_groups() = ToWire(s.group.id); }),
        {"open_groups" + path}},
       {"a gap in the device index",
        set(keys::GroupOnDevice(s.group.devices[2], s.file, s.group.id), std::nullopt),
        {"device_index" + path}},
       {"a surplus in the device index",
        set(keys::GroupOnDevice(DeviceId{5}, s.file, s.group.id), ""),
        {"device_index" + path}},
       {"a shard in use that is queued for deletion",
        set(keys::DeadShard(s.group.Column(1)), ""),
        {"doomed_shard" + path}}});
}

TEST_CASE("fsck finds each kind of damage to shards, and counts orphans") {
  Scene s;
  const std::string path = " /outer/inner/file";
  REQUIRE(s.Check(/*read_data=*/true).empty());
  CHECK(s.summary.verified_bytes == s.summary.named.bytes);
  CHECK(s.summary.named.shards == 6 + 6 + 3);
  CHECK(s.summary.orphans.shards == 0);

  s.PutShard(s.file, {s.group.devices[0], {99, 0}}, RandomBytes(12'345, 4));
  CHECK(s.Check().empty());
  CHECK(s.summary.orphans.shards == 1);
  CHECK(s.summary.orphans.bytes == 12'345);

  s.ReplaceColumns({{0, ""}, {5, ""}});
  CHECK(s.Check() == Lines{"missing_shard" + path});
  CHECK(s.summary.degraded_files == 1);
  CHECK(s.summary.damaged_files == 0);

  std::string bytes = s.GetColumn(1);
  s.ReplaceColumns({{1, bytes.substr(0, bytes.size() - 1)}});
  CHECK(s.Check() == Lines{"short_shard" + path});

  s.ReplaceColumns({{0, ""}, {1, bytes.substr(0, kPageBytes)}, {4, ""}});
  CHECK(s.Check() == Lines{"missing_shard" + path, "short_shard" + path, "unreadable" + path});
  CHECK(s.summary.damaged_files == 1);

  s.ReplaceColumns({{1, bytes + "more, which was never committed"}});
  CHECK(s.Check(/*read_data=*/true).empty());

  bytes = s.GetColumn(5);
  bytes.back() ^= 1;  // In the short stripe.
  s.ReplaceColumns({{5, bytes}});
  CHECK(s.Check().empty());
  CHECK(s.Check(/*read_data=*/true) == Lines{"bad_parity" + path});

  s.ReplaceRedo({s.log_bytes, "", ""});
  CHECK(s.Check() == Lines{"missing_shard /log"});
  s.ReplaceRedo({"", "", ""});
  CHECK(s.Check() == Lines{"missing_shard /log", "unreadable /log"});
  s.ReplaceRedo({s.log_bytes, s.log_bytes, RandomBytes(s.log_bytes.size(), 5)});
  CHECK(s.Check(/*read_data=*/true) == Lines{"bad_parity /log"});
}

TEST_CASE("fsck finds flipped bytes, dead nodes, shared domains and failed devices") {
  Scene s;
  const std::string path = " /outer/inner/file";
  const size_t node = s.NodeOf(4);  // No read of the file would touch this column.
  const std::string page = s.GetColumn(4).substr(0, kPageBytes);
  s.cluster.StopNode(node);
  CHECK(s.Check() == Lines{"node_down ", "unreachable_shard" + path, "unreachable_shard /other"});

  const auto start = [&](const std::string& domain) {
    s.cluster.StartNode(node, domain);
    AwaitCondition([&] { return !s.Check().contains("node_down "); });
  };
  start(fmt::format("node{}", s.NodeOf(5)));
  CHECK(s.Check() == Lines{"shared_domain" + path, "shared_domain /other"});

  s.cluster.StopNode(node);
  {
    std::fstream device(s.cluster.DevicePath(node),
                        std::ios::in | std::ios::out | std::ios::binary);
    std::string read(kPageBytes, '\0');
    while (read != page) REQUIRE(device.read(read.data(), kPageBytes));
    device.seekp(-1, std::ios::cur).put(static_cast<char>(page.back() ^ 1));
  }
  start("");
  CHECK(s.Check().empty());
  CHECK(s.Check(/*read_data=*/true) == Lines{"corrupt_shard" + path});

  std::filesystem::resize_file(s.cluster.DevicePath(node), kMiB);
  s.RefreshMap();
  uint64_t reads = 0;
  AwaitCondition([&] {
    for (int i = 0; i < 16; ++i) {
      CHECK(!s.ReadColumn(4, reads++ % 64 * kPageBytes, kPageBytes).ok());
    }
    return s.Check().contains("device_failed ");
  });
}

}  // namespace
}  // namespace redfs::recovery
