// Every key in the store, as docs/formats.md gives them. Numbers are big-endian, so that keys sort
// as the numbers do. The first byte is lower case in the hierarchical namespace's store, and upper
// case in the flat one's, except that Run() is in every store.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "proto/group.h"
#include "proto/ids.h"
#include "server/meta/kv_store.h"

namespace redfs::meta::keys {

KeyRange Everything();
KeyRange Only(const std::string& key);

// The inode that a key is about, if any. For an entry, that is its directory.
std::optional<InodeId> InodeOf(std::string_view key);

// The hierarchical namespace.

std::string Identity();
std::string Totals();
std::string Inode(InodeId inode);
KeyRange AllInodes();
std::string Xattr(InodeId inode, std::string_view name);
KeyRange AllXattrs();

std::string Entry(InodeId directory, std::string_view name);
KeyRange EntriesAfter(InodeId directory, uint64_t cookie);
KeyRange AllEntries();
std::string_view NameOfEntry(std::string_view key);

std::string Unlinked(InodeId inode);
KeyRange AllUnlinked();
InodeId InodeOfUnlinked(std::string_view key);

std::string Mount(MountId mount);
KeyRange AllMounts();
MountId IdOfMount(std::string_view key);

std::string Result(MountId mount, uint32_t slot);
KeyRange ResultsOf(MountId mount);
KeyRange AllResults();

std::string Node(std::string_view name);
KeyRange AllNodes();

// A node that is being drained. The value is its name.
std::string Drain(std::string_view name);
KeyRange AllDrains();

std::string Scrub();
std::string Balance();

std::string Run(uint64_t run);
KeyRange AllRuns();
std::string Hold();
std::string Backup();

// The flat namespace. A file's keys share its bucket, and so its database.

inline constexpr uint64_t kBuckets = 1024;
inline constexpr uint64_t kInodesPerRun = 256;  // Files that are made together stay together.

uint16_t BucketOf(InodeId inode);
// The file with whose records a key of the flat namespace has to be stored, if any.
std::optional<InodeId> FileOf(std::string_view key);

std::string File(InodeId inode);
KeyRange AllFiles();

std::string Block(InodeId inode, uint64_t index);
KeyRange Blocks(InodeId inode, uint64_t first, uint64_t end);
uint64_t IndexOfBlock(std::string_view key);

std::string Group(InodeId inode, GroupId group);
KeyRange GroupsOf(InodeId inode);

std::string GroupOnDevice(DeviceId device, InodeId inode, GroupId group);
KeyRange GroupsOnDevice(DeviceId device);
KeyRange AllGroupsOnDevices();
struct IndexedGroup {
  DeviceId device{};
  InodeId inode{};
  GroupId group;

  friend auto operator<=>(const IndexedGroup&, const IndexedGroup&) = default;
};
IndexedGroup OfGroupOnDevice(std::string_view key);

// A shard of the group that is known to be missing, short or corrupt. The key begins as one of the
// index does, so OfGroupOnDevice() reads it too.
std::string DamagedShard(InodeId inode, GroupId group, const ShardLocation& location);
KeyRange DamagedShardsOn(DeviceId device);
KeyRange AllDamagedShards();
ShardLocation LocationOfDamagedShard(std::string_view key);

// See chores.h.
std::string Chore(uint8_t queue, InodeId inode);
KeyRange Chores(uint8_t queue);

std::string DeadShard(const ShardLocation& location);
KeyRange DeadShardsOn(DeviceId device);
KeyRange AllDeadShards();
ShardLocation LocationOfDeadShard(std::string_view key);

}  // namespace redfs::meta::keys
