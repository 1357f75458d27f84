#include <linux/posix_acl.h>
#include <sys/xattr.h>

#include <cstdio>
#include <map>
#include <random>
#include <set>

#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

// The tree as a plain structure. Each change returns the errno that it should have.
class TreeModel {
 public:
  struct Node {
    bool is_directory = false;
    uint32_t permissions = 0;
    std::map<std::string, InodeId> entries;
  };

  std::map<InodeId, Node> nodes = {{kRootInode, {true, 0755, {}}}};

  InodeId Find(InodeId directory, const std::string& name) const {
    const auto& entries = nodes.at(directory).entries;
    return entries.contains(name) ? entries.at(name) : InodeId{};
  }

  uint32_t Links(InodeId inode) const {
    uint32_t links = nodes.at(inode).is_directory ? 2 : 0;
    for (const auto& [id, node] : nodes) {
      for (const auto& [name, child] : node.entries) {
        links += nodes.at(inode).is_directory ? id == inode && nodes.at(child).is_directory
                                              : child == inode;
      }
    }
    return links;
  }

  int Remove(InodeId directory, const std::string& name, bool is_directory) {
    const InodeId inode = Find(directory, name);
    if (inode == InodeId{}) return ENOENT;
    if (nodes.at(inode).is_directory != is_directory) return is_directory ? ENOTDIR : EISDIR;
    if (!nodes.at(inode).entries.empty()) return ENOTEMPTY;
    nodes.at(directory).entries.erase(name);
    if (is_directory || Links(inode) == 0) nodes.erase(inode);
    return 0;
  }

  int Rename(const RenameRequest& rename) {
    const InodeId from = Find(rename.from_directory, rename.from_name);
    const InodeId to = Find(rename.to_directory, rename.to_name);
    const bool exchange = rename.flags == RENAME_EXCHANGE;
    if (from == InodeId{} || (exchange && to == InodeId{})) return ENOENT;
    if (rename.flags == RENAME_NOREPLACE && to != InodeId{}) return EEXIST;
    if (from == to) return 0;
    if (Contains(from, rename.to_directory)) return EINVAL;
    if (to != InodeId{} && Contains(to, rename.from_directory))
      return exchange ? EINVAL : ENOTEMPTY;
    if (exchange) {
      nodes.at(rename.from_directory).entries[rename.from_name] = to;
    } else {
      const bool is_directory = nodes.at(from).is_directory;
      if (to != InodeId{}) {
        if (const int error = Remove(rename.to_directory, rename.to_name, is_directory))
          return error;
      }
      nodes.at(rename.from_directory).entries.erase(rename.from_name);
    }
    nodes.at(rename.to_directory).entries[rename.to_name] = from;
    return 0;
  }

 private:
  bool Contains(InodeId top, InodeId inode) const {
    return top == inode || std::ranges::any_of(nodes.at(top).entries, [&](const auto& entry) {
             return Contains(entry.second, inode);
           });
  }
};

class TreeExerciser {
 public:
  explicit TreeExerciser(uint64_t seed) : random_(seed) {}

  void Change(MetaClient& client) {
    const InodeId directory = Pick(true);
    const std::string name = PickName();
    const bool taken = model_.Find(directory, name) != InodeId{};
    const bool is_directory = random_() % 3 == 0;
    switch (random_() % 7) {
      case 0:
      case 1: {
        const NewInode inode{.mode = (is_directory ? S_IFDIR : S_IFREG) | 0777U, .umask = 022};
        const auto made = Await(client.Create(directory, name, inode));
        REQUIRE(ErrnoOf(made.status()) == (taken ? EEXIST : 0));
        if (taken) break;
        REQUIRE(model_.nodes.insert({made->attributes.inode, {is_directory, 0755, {}}}).second);
        model_.nodes.at(directory).entries[name] = made->attributes.inode;
        break;
      }
      case 2: {
        const InodeId inode = Pick(false);
        const int expected = taken ? EEXIST : model_.nodes.at(inode).is_directory ? EPERM : 0;
        REQUIRE(Errno(client.Link(inode, directory, name)) == expected);
        if (expected == 0) model_.nodes.at(directory).entries[name] = inode;
        break;
      }
      case 3: {
        const int error = is_directory ? Errno(client.RemoveDirectory(directory, name))
                                       : Errno(client.Unlink(directory, name));
        REQUIRE(error == model_.Remove(directory, name, is_directory));
        break;
      }
      case 4: {
        const InodeId inode = Pick(false);
        const uint32_t permissions = model_.nodes.at(inode).permissions = random_() % 01000;
        Must(Await(client.SetAttributes(inode, {.permissions = permissions})));
        break;
      }
      default: {
        const RenameRequest rename{directory, name, Pick(true), PickName(),
                                   static_cast<uint32_t>(random_() % 3)};
        REQUIRE(Errno(client.Rename(rename)) == model_.Rename(rename));
      }
    }
  }

  void Check(MetaClient& client) {
    const InodeId directory = Pick(true);
    if (random_() % 4 == 0) {
      std::map<std::string, InodeId> listed;
      for (const DirectoryEntry& entry : ListAll(client, directory)) {
        listed[entry.name] = entry.view.attributes.inode;
        CheckAttributes(entry.view.attributes);
      }
      REQUIRE(listed == model_.nodes.at(directory).entries);
    }
    const std::string name = PickName();
    const auto found = Await(client.Lookup(directory, name));
    REQUIRE(ErrnoOf(found.status()) == (model_.Find(directory, name) == InodeId{} ? ENOENT : 0));
    if (found.ok()) REQUIRE(found->attributes.inode == model_.Find(directory, name));
    CheckAttributes(Stat(client, Pick(false)));
  }

  size_t inodes() const { return model_.nodes.size(); }

 private:
  void CheckAttributes(const Attributes& attributes) const {
    const TreeModel::Node& node = model_.nodes.at(attributes.inode);
    REQUIRE(attributes.mode == ((node.is_directory ? S_IFDIR : S_IFREG) | node.permissions));
    REQUIRE(attributes.links == model_.Links(attributes.inode));
  }

  // Prefers old inodes, so that names collide.
  InodeId Pick(bool directory) {
    std::vector<InodeId> candidates;
    for (const auto& [id, node] : model_.nodes) {
      if (node.is_directory || !directory) candidates.push_back(id);
    }
    return candidates[std::min(random_() % candidates.size(), random_() % candidates.size())];
  }

  std::string PickName() { return std::string(1, static_cast<char>('a' + random_() % 4)); }

  std::mt19937_64 random_;
  TreeModel model_;
};

// An ACL that also gives user 7 `named` rights, behind `mask`.
std::string Acl(uint16_t owner, uint16_t named, uint16_t group, uint16_t mask, uint16_t other) {
  const uint16_t words[] = {2,
                            0,  //
                            ACL_USER_OBJ,
                            owner,
                            0xffff,
                            0xffff,  //
                            ACL_USER,
                            named,
                            7,
                            0,  //
                            ACL_GROUP_OBJ,
                            group,
                            0xffff,
                            0xffff,  //
                            ACL_MASK,
                            mask,
                            0xffff,
                            0xffff,  //
                            ACL_OTHER,
                            other,
                            0xffff,
                            0xffff};
  return {reinterpret_cast<const char*>(words), sizeof words};
}

constexpr const char* kAccessAcl = "system.posix_acl_access";
constexpr const char* kDefaultAcl = "system.posix_acl_default";

TEST_CASE("random changes through three mounts match a model, across restarts") {
  const uint64_t seed = PickSeed();
  Rig rig;
  const std::vector<MetaClient*> mounts = {&rig.Mount(), &rig.Mount(),
                                           &rig.Mount({.cache_bytes = 4 * kKiB})};
  TreeExerciser exerciser(seed);
  std::mt19937_64 random(seed);
  size_t writer = 0;
  for (int step = 1; step <= 900; ++step) {
    if (random() % 8 == 0) writer = random() % mounts.size();
    exerciser.Change(*mounts[writer]);
    for (MetaClient* const mount : mounts) exerciser.Check(*mount);
    if (step % 300 == 0) rig.Restart();
  }
  AwaitCondition([&] { return rig.Status().pending_file_deletions == 0; });
  CHECK(rig.Status().inodes == exerciser.inodes());
}

TEST_CASE("a mount keeps its own cache right through random changes") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  TreeExerciser exerciser(PickSeed());
  for (int step = 0; step < 600; ++step) {
    exerciser.Change(mount);
    exerciser.Check(mount);
  }
}

TEST_CASE("bad names and bad inodes are refused") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const NewInode file{.mode = S_IFREG | 0644};
  const InodeId longest = MakeFile(mount, kRootInode, std::string(255, 'n'));
  CHECK(Errno(mount.Create(kRootInode, std::string(256, 'n'), file)) == ENAMETOOLONG);
  CHECK(Errno(mount.Lookup(kRootInode, std::string(256, 'n'))) == ENAMETOOLONG);
  for (const char* name : {"", ".", "..", "a/b"}) {
    CHECK(Errno(mount.Create(kRootInode, name, file)) == EINVAL);
  }
  CHECK(Errno(mount.Create(kRootInode, "typeless", {.mode = 0644})) == EINVAL);
  CHECK(Errno(mount.Create(longest, "child", file)) == ENOTDIR);
  CHECK(Errno(mount.Lookup(longest, "child")) == ENOTDIR);
  CHECK(Errno(mount.GetAttributes(InodeId{999})) == ESTALE);
  CHECK(Errno(mount.FetchLayout(InodeId{999}, 0, false)) == ESTALE);
  CHECK(Errno(mount.AcquireDelegation(kRootInode)) == EINVAL);
  CHECK(Errno(mount.Rename({kRootInode, "a", kRootInode, "b", RENAME_WHITEOUT})) == EINVAL);

  const InodeId removed = MakeDirectory(mount, kRootInode, "removed");
  Must(Await(mount.Pin(removed)));
  Must(Await(mount.RemoveDirectory(kRootInode, "removed")));
  CHECK(Errno(mount.Create(removed, "child", file)) == ENOENT);
}

TEST_CASE("symbolic links, special files and setgid directories") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const NewInode shared{.mode = S_IFDIR | S_ISGID | 0775, .gid = 50};
  const InodeId directory = Must(Await(mount.Create(kRootInode, "d", shared))).attributes.inode;
  const auto create = [&](const std::string& name, const NewInode& inode) {
    return Stat(rig.Mount(), Must(Await(mount.Create(directory, name, inode))).attributes.inode);
  };

  const Attributes link = create("l", {.mode = S_IFLNK, .umask = 077, .symlink_target = "\xff/x"});
  CHECK(link.mode == (S_IFLNK | 0777));
  CHECK(link.size == 3);
  CHECK(Must(Await(rig.Mount().ReadLink(link.inode))) == "\xff/x");
  const NewInode too_long{.mode = S_IFLNK, .symlink_target = std::string(4096, 'x')};
  CHECK(Errno(mount.Create(directory, "m", too_long)) == ENAMETOOLONG);

  const Attributes device = create("c", {.mode = S_IFCHR | 0600, .gid = 9, .rdev = 0x103});
  CHECK(device.mode == (S_IFCHR | 0600));
  CHECK(device.rdev == 0x103);
  CHECK(device.gid == 50);
  CHECK(create("s", {.mode = S_IFDIR | 0700}).mode == (S_IFDIR | S_ISGID | 0700));
}

TEST_CASE("extended attributes") {
  Rig rig;
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  const InodeId file = MakeFile(a, kRootInode, "f");
  CHECK(Errno(b.GetXattr(file, "user.k")) == ENODATA);
  CHECK(Errno(a.SetXattr(file, "user.k", "v", XATTR_REPLACE)) == ENODATA);
  Must(Await(a.SetXattr(file, "user.k", "v", XATTR_CREATE)));
  CHECK(Errno(a.SetXattr(file, "user.k", "w", XATTR_CREATE)) == EEXIST);
  CHECK(Errno(a.SetXattr(file, "user.k", std::string(65537, 'w'), 0)) == E2BIG);
  CHECK(Errno(a.SetXattr(file, std::string(256, 'k'), "w", 0)) == ERANGE);
  CHECK(Must(Await(b.GetXattr(file, "user.k"))) == "v");
  CHECK(Must(Await(b.ListXattrs(file))) == std::vector<std::string>{"user.k"});
  Must(Await(a.RemoveXattr(file, "user.k")));
  CHECK(Errno(a.RemoveXattr(file, "user.k")) == ENODATA);
  CHECK(Must(Await(b.ListXattrs(file))).empty());
}

TEST_CASE("ACLs and modes stay in step, and default ACLs are inherited") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const InodeId file = MakeFile(mount, kRootInode, "f");
  Must(Await(mount.SetXattr(file, kAccessAcl, Acl(6, 7, 4, 5, 0), 0)));
  CHECK(Stat(mount, file).mode == (S_IFREG | 0650));
  Must(Await(mount.SetAttributes(file, {.permissions = 0421})));
  CHECK(Must(Await(mount.GetXattr(file, kAccessAcl))) == Acl(4, 7, 4, 2, 1));
  CHECK(Errno(mount.SetXattr(file, kAccessAcl, "junk", 0)) == EINVAL);
  CHECK(Errno(mount.SetXattr(file, kDefaultAcl, Acl(7, 7, 7, 7, 7), 0)) == EACCES);

  const InodeId directory = MakeDirectory(mount, kRootInode, "d");
  Must(Await(mount.SetXattr(directory, kDefaultAcl, Acl(7, 7, 5, 7, 5), 0)));
  const NewInode masked{.mode = S_IFREG | 0666, .umask = 077};
  const Attributes child = Must(Await(mount.Create(directory, "f", masked))).attributes;
  CHECK(child.mode == (S_IFREG | 0664));
  CHECK(Must(Await(mount.GetXattr(child.inode, kAccessAcl))) == Acl(6, 7, 5, 6, 4));
  CHECK(Errno(mount.GetXattr(child.inode, kDefaultAcl)) == ENODATA);
  const InodeId subdirectory = MakeDirectory(mount, directory, "d");
  CHECK(Must(Await(mount.GetXattr(subdirectory, kDefaultAcl))) == Acl(7, 7, 5, 7, 5));
}

TEST_CASE("the later of a write and a change of times sets the mtime") {
  Rig rig;
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  const InodeId file = MakeFile(a, kRootInode, "f");
  Write(a, file, WholeFile(1, 100));
  const Timestamp old{-5, 999'999'999};
  Must(Await(b.SetAttributes(file, {.mtime = old})));
  CHECK(Stat(a, file).mtime == old);

  FileDelta moved = WholeFile(2, 100);
  moved.mtime.reset();
  Write(a, file, moved);
  CHECK(Stat(b, file).mtime == old);

  const FileDelta written = WholeFile(3, 100);
  Write(a, file, written);
  CHECK(Stat(b, file).mtime == *written.mtime);
  CHECK(Stat(b, file).ctime == *written.mtime);
}

TEST_CASE("a listing shows each lasting entry once, whatever changes between its pages") {
  Rig rig;
  MetaClient& writer = rig.Mount();
  MetaClient& reader = rig.Mount();
  std::vector<Pending<absl::StatusOr<InodeView>>> creates;
  creates.reserve(1100);
  for (int i = 0; i < 1100; ++i) {
    creates.emplace_back(writer.Create(kRootInode, std::to_string(i), {.mode = S_IFREG}));
  }
  for (auto& create : creates) Must(create.Get());

  std::multiset<std::string> seen;
  uint64_t cookie = 0;
  for (bool last = false; !last;) {
    const DirectoryPage page = Must(Await(reader.ReadDirectory(kRootInode, cookie)));
    for (const DirectoryEntry& entry : page.entries) {
      REQUIRE(std::exchange(cookie, entry.cookie) < entry.cookie);
      seen.insert(entry.name);
    }
    last = page.last;
    if (last) break;
    Must(Await(writer.Unlink(kRootInode, page.entries.back().name)));
    MakeFile(writer, kRootInode, "new" + std::to_string(cookie));
  }
  for (int i = 0; i < 1100; ++i) REQUIRE(seen.count(std::to_string(i)) == 1);
}

}  // namespace
}  // namespace redfs::testing
