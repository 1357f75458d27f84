#include "server/meta/keys.h"

#include "base/check.h"
#include "proto/names.h"

namespace redfs::meta::keys {
namespace {

constexpr size_t kTagBytes = 1;
constexpr size_t kWordBytes = 8;

template <typename Number>
std::string BigEndian(Number number) {
  const auto value = static_cast<uint64_t>(number);
  std::string bytes(sizeof number, '\0');
  for (size_t i = 0; i < sizeof number; ++i) {
    bytes[i] = static_cast<char>(value >> (8 * (sizeof number - 1 - i)));
  }
  return bytes;
}

template <typename Tag>
std::string BigEndian(WideId<Tag> id) {
  return BigEndian(id.origin) + BigEndian(id.serial);
}

uint64_t WordAt(std::string_view key, size_t offset) {
  REDFS_CHECK(offset + kWordBytes <= key.size());
  uint64_t value = 0;
  for (const char byte : key.substr(offset, kWordBytes)) {
    value = value << 8 | static_cast<uint8_t>(byte);
  }
  return value;
}

// REQUIRES: the prefix has a byte other than 0xff, as every tag is.
KeyRange WithPrefix(const std::string& prefix) {
  std::string after = prefix.substr(0, prefix.find_last_not_of('\xff') + 1);
  ++after.back();
  return {prefix, after};
}

std::string FilePrefix(InodeId inode) {
  return "F" + BigEndian(BucketOf(inode)) + BigEndian(inode);
}

}  // namespace

KeyRange Everything() { return {"", "\xff"}; }
KeyRange Only(const std::string& key) { return {key, key + '\0'}; }

std::optional<InodeId> InodeOf(std::string_view key) {
  if (key.size() < kTagBytes + kWordBytes) return std::nullopt;
  if (std::string_view("eiux").find(key.front()) == std::string_view::npos) return FileOf(key);
  return InodeId{WordAt(key, kTagBytes)};
}

std::string Identity() { return "v"; }
std::string Totals() { return "t"; }
std::string Inode(InodeId inode) { return "i" + BigEndian(inode); }
KeyRange AllInodes() { return WithPrefix("i"); }
std::string Xattr(InodeId inode, std::string_view name) {
  return ("x" + BigEndian(inode)).append(name);
}
KeyRange AllXattrs() { return WithPrefix("x"); }

std::string Entry(InodeId directory, std::string_view name) {
  return ("e" + BigEndian(directory) + BigEndian(NameCookie(name))).append(name);
}
KeyRange EntriesAfter(InodeId directory, uint64_t cookie) {
  const std::string prefix = "e" + BigEndian(directory);
  return {WithPrefix(prefix + BigEndian(cookie)).to, WithPrefix(prefix).to};
}
KeyRange AllEntries() { return WithPrefix("e"); }
std::string_view NameOfEntry(std::string_view key) {
  return key.substr(kTagBytes + 2 * kWordBytes);
}

std::string Unlinked(InodeId inode) { return "u" + BigEndian(inode); }
KeyRange AllUnlinked() { return WithPrefix("u"); }
InodeId InodeOfUnlinked(std::string_view key) { return InodeId{WordAt(key, kTagBytes)}; }

std::string Mount(MountId mount) { return "m" + BigEndian(mount); }
KeyRange AllMounts() { return WithPrefix("m"); }
MountId IdOfMount(std::string_view key) { return MountId{WordAt(key, kTagBytes)}; }

std::string Result(MountId mount, uint32_t slot) {
  return "r" + BigEndian(mount) + BigEndian(slot);
}
KeyRange ResultsOf(MountId mount) { return WithPrefix("r" + BigEndian(mount)); }
KeyRange AllResults() { return WithPrefix("r"); }

std::string Run(uint64_t run) { return "w" + BigEndian(run); }
KeyRange AllRuns() { return WithPrefix("w"); }
std::string Hold() { return "h"; }
std::string Backup() { return "b"; }

std::string Node(std::string_view name) { return std::string("n").append(name); }
KeyRange AllNodes() { return WithPrefix("n"); }

std::string Drain(std::string_view name) { return std::string("d").append(name); }
KeyRange AllDrains() { return WithPrefix("d"); }

std::string Scrub() { return "s"; }
std::string Balance() { return "l"; }

uint16_t BucketOf(InodeId inode) { return Raw(inode) / kInodesPerRun % kBuckets; }

std::optional<InodeId> FileOf(std::string_view key) {
  size_t offset = 0;
  if (key.starts_with('F')) offset = kTagBytes + sizeof(uint16_t);
  if (key.starts_with('D') || key.starts_with('X')) offset = kTagBytes + kWordBytes;
  if (key.starts_with('Q')) offset = kTagBytes + sizeof(uint8_t);
  if (offset == 0 || key.size() < offset + kWordBytes) return std::nullopt;
  return InodeId{WordAt(key, offset)};
}

std::string File(InodeId inode) { return FilePrefix(inode) + "a"; }
KeyRange AllFiles() { return WithPrefix("F"); }

std::string Block(InodeId inode, uint64_t index) {
  return FilePrefix(inode) + "b" + BigEndian(index);
}
KeyRange Blocks(InodeId inode, uint64_t first, uint64_t end) {
  return {Block(inode, first), Block(inode, end)};
}
uint64_t IndexOfBlock(std::string_view key) { return WordAt(key, key.size() - kWordBytes); }

std::string Group(InodeId inode, GroupId group) {
  return FilePrefix(inode) + "g" + BigEndian(group);
}
KeyRange GroupsOf(InodeId inode) { return WithPrefix(FilePrefix(inode) + "g"); }

std::string GroupOnDevice(DeviceId device, InodeId inode, GroupId group) {
  return "D" + BigEndian(device) + BigEndian(inode) + BigEndian(group);
}
KeyRange GroupsOnDevice(DeviceId device) { return WithPrefix("D" + BigEndian(device)); }
KeyRange AllGroupsOnDevices() { return WithPrefix("D"); }
IndexedGroup OfGroupOnDevice(std::string_view key) {
  const auto word = [key](size_t index) { return WordAt(key, kTagBytes + index * kWordBytes); };
  return {DeviceId{word(0)}, InodeId{word(1)}, {word(2), word(3)}};
}

std::string DamagedShard(InodeId inode, GroupId group, const ShardLocation& location) {
  return "X" + BigEndian(location.device) + BigEndian(inode) + BigEndian(group) +
         BigEndian(location.shard);
}
KeyRange AllDamagedShards() { return WithPrefix("X"); }
KeyRange DamagedShardsOn(DeviceId device) { return WithPrefix("X" + BigEndian(device)); }
ShardLocation LocationOfDamagedShard(std::string_view key) {
  return {DeviceId{WordAt(key, kTagBytes)},
          {WordAt(key, key.size() - 2 * kWordBytes), WordAt(key, key.size() - kWordBytes)}};
}

std::string Chore(uint8_t queue, InodeId inode) {
  return "Q" + BigEndian(queue) + BigEndian(inode);
}
KeyRange Chores(uint8_t queue) { return WithPrefix("Q" + BigEndian(queue)); }

std::string DeadShard(const ShardLocation& location) {
  return "S" + BigEndian(location.device) + BigEndian(location.shard);
}
KeyRange DeadShardsOn(DeviceId device) { return WithPrefix("S" + BigEndian(device)); }
KeyRange AllDeadShards() { return WithPrefix("S"); }
ShardLocation LocationOfDeadShard(std::string_view key) {
  return {DeviceId{WordAt(key, kTagBytes)},
          {WordAt(key, kTagBytes + kWordBytes), WordAt(key, kTagBytes + 2 * kWordBytes)}};
}

}  // namespace redfs::meta::keys
