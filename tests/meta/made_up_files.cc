#include "tests/meta/made_up_files.h"

#include <sys/stat.h>

#include <map>

#include "proto/meta_wire.h"
#include "server/meta/keys.h"

namespace redfs::testing {
namespace {

namespace keys = meta::keys;

constexpr uint64_t kFileBytes = 100 * kKiB;
constexpr uint64_t kDevices = 24;
constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;  // Makes numbers that compress as real ids do.

DeviceId DeviceNumbered(uint64_t number) { return DeviceId{(number + 1) * kSpread}; }

wire::Time TimeOf(uint64_t number) {
  wire::Time time;
  time.set_seconds(1'800'000'000 + static_cast<int64_t>(number / 10'000));
  time.set_nanoseconds((number * kSpread >> 32) % 1'000'000'000);
  return time;
}

Group GroupOf(uint64_t file) {
  Group group{.id = {(file / 4096 + 1) * kSpread, file * 8}, .length = kFileBytes, .closed = true};
  const uint64_t first = (file * kSpread >> 32) % kDevices;
  for (uint64_t i = 0; i < group.geometry.width(); ++i) {
    group.devices.push_back(DeviceNumbered((first + i) % kDevices));
  }
  return group;
}

std::string InodeValue(uint64_t number, uint64_t entries, uint32_t subdirectories) {
  wire::InodeRecord record;
  record.set_mode(entries > 0 ? S_IFDIR | 0755 : S_IFREG | 0644);
  record.set_uid(1000);
  record.set_gid(1000);
  record.set_links(entries > 0 ? 2 + subdirectories : 1);
  record.set_entries(entries);
  if (entries > 0) record.set_parent(Raw(kRootInode));
  *record.mutable_atime() = *record.mutable_mtime() = *record.mutable_ctime() = TimeOf(number);
  return record.SerializeAsString();
}

void GenerateIndex(const MadeUpFiles& tree, const MadeUpFiles::Sink& sink) {
  std::map<DeviceId, std::vector<uint64_t>> files_on;
  for (uint64_t file = 0; file < tree.files(); file += tree.layout_period) {
    for (const DeviceId device : GroupOf(file).devices) files_on[device].push_back(file);
  }
  for (const auto& [device, files] : files_on) {
    for (const uint64_t file : files) {
      sink(keys::GroupOnDevice(device, tree.File(file), GroupOf(file).id), "");
    }
  }
}

void GenerateFile(const MadeUpFiles& tree, uint64_t file, const MadeUpFiles::Sink& sink) {
  const InodeId inode = tree.File(file);
  const uint64_t size = file % tree.layout_period == 0 ? kFileBytes : 0;
  wire::FileRecord record;
  record.set_epoch(Raw(kFirstEpoch));
  record.set_version(1);
  record.set_mtime_version(1);
  record.set_size(size);
  record.set_extent_bytes(size);
  *record.mutable_mtime() = TimeOf(file + 1);
  record.mutable_last_commit()->set_origin((file / 4096 + 2) * kSpread);
  record.mutable_last_commit()->set_serial(file);
  sink(keys::File(inode), record.SerializeAsString());
  if (size == 0) return;

  const Group group = GroupOf(file);
  const std::vector<Extent> extents = {{0, size, group.id, 0}};
  sink(keys::Block(inode, 0), ToWire(extents).SerializeAsString());
  wire::GroupRecord stored;
  *stored.mutable_group() = ToWire(group);
  stored.set_live_bytes(size);
  sink(keys::Group(inode, group.id), stored.SerializeAsString());
}

// Of `count` inodes from `first` on, named for their numbers from `number` on.
void GenerateEntries(InodeId directory, InodeId first, uint64_t number, uint64_t count,
                     const MadeUpFiles::Sink& sink) {
  std::map<std::string, uint64_t> inodes;
  for (uint64_t i = 0; i < count; ++i) {
    inodes[keys::Entry(directory, MadeUpFiles::NameOf(number + i))] = Raw(first) + i;
  }
  for (const auto& [key, inode] : inodes) {
    wire::EntryRecord entry;
    entry.set_inode(inode);
    sink(key, entry.SerializeAsString());
  }
}

}  // namespace

void MadeUpFiles::Generate(const Sink& sink) const {
  if (indexed) GenerateIndex(*this, sink);

  const uint64_t first = Raw(File(0));
  const uint64_t end = Raw(File(files()));
  for (uint64_t bucket = 0; bucket < keys::kBuckets; ++bucket) {
    for (uint64_t run = bucket; run * keys::kInodesPerRun < end; run += keys::kBuckets) {
      const uint64_t stop = std::min(end, (run + 1) * keys::kInodesPerRun);
      for (uint64_t id = std::max(first, run * keys::kInodesPerRun); id < stop; ++id) {
        GenerateFile(*this, id - first, sink);
      }
    }
  }

  GenerateEntries(kRootInode, Directory(0), 0, directories, sink);
  for (uint64_t i = 0; i < directories; ++i) {
    const uint64_t file = i * kFilesPerDirectory;
    GenerateEntries(Directory(i), File(file), file, kFilesPerDirectory, sink);
  }

  sink(keys::Inode(kRootInode), InodeValue(0, directories, directories));
  for (uint64_t i = 0; i < directories; ++i) {
    sink(keys::Inode(Directory(i)), InodeValue(i, kFilesPerDirectory, 0));
  }
  for (uint64_t i = 0; i < files(); ++i) sink(keys::Inode(File(i)), InodeValue(i, 0, 0));

  wire::TotalsRecord totals;
  totals.set_last_inode(end - 1);
  totals.set_inodes(end - 1);
  sink(keys::Totals(), totals.SerializeAsString());
}

}  // namespace redfs::testing
