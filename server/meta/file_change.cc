// The rules of each change to the flat namespace.
#include <algorithm>
#include <map>

#include "proto/meta_wire.h"
#include "server/meta/file_table.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

constexpr size_t kKeysPerScan = 256;

// Writers aim for kMaxDeltaDataBytes, and may pass it by the writes that they have in flight.
constexpr uint64_t kMaxCommitDataBytes = 2 * kMaxDeltaDataBytes;

absl::Status BadDelta(std::string_view reason) {
  return absl::InvalidArgumentError(fmt::format("a commit was refused: {}", reason));
}

// Keeps the index from devices to groups, and the queue of dead shards, in step with one group.
// A null pointer stands for a group that is not stored.
void TrackShards(Transaction& transaction, InodeId inode, GroupId id, const Group* before,
                 const Group* after, DeviceSet& freed) {
  const auto shards_of = [](const Group* group) {
    return group != nullptr ? group->Shards() : std::vector<ShardLocation>();
  };
  const std::vector<ShardLocation> old_shards = shards_of(before);
  const std::vector<ShardLocation> new_shards = shards_of(after);
  const auto uses = [](const std::vector<ShardLocation>& shards, DeviceId device) {
    return std::ranges::count(shards, device, &ShardLocation::device) > 0;
  };
  for (const ShardLocation& shard : old_shards) {
    if (std::ranges::count(new_shards, shard) > 0) continue;
    transaction.Put(keys::DeadShard(shard), "");
    freed.insert(shard.device);
    if (!uses(new_shards, shard.device)) {
      transaction.Delete(keys::GroupOnDevice(shard.device, inode, id));
    }
  }
  for (const ShardLocation& shard : new_shards) {
    if (!uses(old_shards, shard.device)) {
      transaction.Put(keys::GroupOnDevice(shard.device, inode, id), "");
    }
  }
}

// One transaction's working copy of the blocks and groups that it touches.
class FileChange {
 public:
  FileChange(Transaction& transaction, InodeId inode, wire::FileRecord file, DeviceSet& freed)
      : transaction_(transaction),
        inode_(inode),
        file_(std::move(file)),
        stored_blocks_(file_.extent_bytes() == 0 ? 0 : DivideUp(file_.size(), kBlockBytes)),
        freed_(freed) {}

  Task<absl::Status> Apply(const FileDelta& delta);
  Task<absl::Status> CloseOpenGroups();
  Task<absl::Status> Trim();
  Task<absl::StatusOr<wire::Content>> Finish();

 private:
  struct GroupChange {
    std::optional<Group> stored;
    std::optional<Group> group;
    uint64_t live_bytes = 0;
  };

  Task<absl::StatusOr<GroupChange*>> OpenGroup(GroupId id);
  Task<absl::Status> AddData(const Extent& extent);
  Task<absl::Status> Punch(uint64_t from, uint64_t to);
  Task<absl::StatusOr<uint64_t>> OpenSomeStoredBlocks(uint64_t first, uint64_t end);
  void OpenBlock(uint64_t index, const std::vector<Extent>& extents);
  void Erase(ExtentMap& block, uint64_t from, uint64_t to);
  absl::Status QueueGarbage(const std::vector<ShardLocation>& garbage);
  absl::Status WriteBlocks();
  void WriteGroup(GroupId id, const GroupChange& change);
  void AddSmallLayout(wire::Content& content);

  Transaction& transaction_;
  const InodeId inode_;
  wire::FileRecord file_;
  uint64_t stored_blocks_;  // Those from this index on are absent, or left to Trim().
  DeviceSet& freed_;
  std::map<uint64_t, ExtentMap> blocks_;
  std::map<GroupId, GroupChange> groups_;
  std::map<GroupId, uint64_t> erased_bytes_;
};

Task<absl::Status> FileChange::Apply(const FileDelta& delta) {
  if (delta.size > kMaxFileBytes) co_return ErrnoError(EFBIG);
  if (delta.inline_data.size() > std::min(kMaxInlineBytes, delta.size)) {
    co_return BadDelta("it has too much inline data");
  }
  // Inline data may not stand beside extents, even those past the end.
  const uint64_t trim_from = DivideUp(delta.size, kBlockBytes) + kKeysPerScan;
  if (trim_from < stored_blocks_ && delta.inline_data.empty()) {
    stored_blocks_ = trim_from;
    file_.set_trim_from(trim_from);
  }
  for (const Group& group : delta.groups) {
    CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(group.id));
    change->group = group;
    if (change->stored && change->stored->closed) change->group->closed = true;
  }
  uint64_t data_bytes = 0;
  for (const Extent& extent : delta.extents) {
    if (extent.is_hole()) {
      CO_RETURN_IF_ERROR(co_await Punch(extent.offset, extent.end()));
      continue;
    }
    if (extent.end() > delta.size) co_return BadDelta("an extent lies past the end of the file");
    data_bytes += extent.length;
    if (data_bytes > kMaxCommitDataBytes) co_return BadDelta("it covers too much data");
    CO_RETURN_IF_ERROR(co_await AddData(extent));
  }
  if (delta.size < file_.size()) CO_RETURN_IF_ERROR(co_await Punch(delta.size, kMaxFileBytes));
  if (!delta.inline_data.empty() && file_.extent_bytes() > 0) {
    co_return BadDelta("it leaves both inline data and extents");
  }
  CO_RETURN_IF_ERROR(QueueGarbage(delta.garbage));

  file_.set_size(delta.size);
  file_.set_inline_data(delta.inline_data);
  file_.set_version(file_.version() + 1);
  if (delta.mtime) {
    *file_.mutable_mtime() = ToWire(*delta.mtime);
    file_.set_mtime_version(file_.version());
  }
  co_return absl::OkStatus();
}

Task<absl::Status> FileChange::CloseOpenGroups() {
  if (!file_.open_groups().empty()) file_.set_version(file_.version() + 1);
  for (const wire::WideId& open : file_.open_groups()) {
    const auto id = IdFromWire<GroupId>(open);
    CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(id));
    if (change->group) change->group->closed = true;
  }
  co_return absl::OkStatus();
}

Task<absl::Status> FileChange::Trim() {
  stored_blocks_ = kMaxBlocks;
  CO_ASSIGN_OR_RETURN(const uint64_t next,
                      co_await OpenSomeStoredBlocks(file_.trim_from(), kMaxBlocks));
  for (auto& [index, block] : blocks_) Erase(block, 0, kMaxFileBytes);
  file_.set_trim_from(next == kMaxBlocks ? 0 : next);
  co_return absl::OkStatus();
}

Task<absl::StatusOr<wire::Content>> FileChange::Finish() {
  for (const auto& erased : erased_bytes_) {
    CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(erased.first));
    change->live_bytes -= erased.second;
  }
  for (const auto& [id, change] : groups_) {
    if (!change.group || change.live_bytes > change.group->length) {
      co_return BadDelta("extents name more than a group holds");
    }
    WriteGroup(id, change);
  }
  CO_RETURN_IF_ERROR(WriteBlocks());
  PutRecord(transaction_, keys::File(inode_), file_);
  wire::Content content;
  AddSmallLayout(content);
  *content.mutable_file() = std::move(file_);
  co_return content;
}

Task<absl::StatusOr<FileChange::GroupChange*>> FileChange::OpenGroup(GroupId id) {
  const auto opened = groups_.try_emplace(id);
  GroupChange& change = opened.first->second;
  if (!opened.second) co_return &change;
  CO_ASSIGN_OR_RETURN(const auto record,
                      co_await GetRecord<wire::GroupRecord>(transaction_, keys::Group(inode_, id)));
  if (record) {
    CO_ASSIGN_OR_RETURN(change.stored, FromWire(record->group()));
    change.group = change.stored;
    change.live_bytes = record->live_bytes();
  }
  co_return &change;
}

Task<absl::Status> FileChange::AddData(const Extent& extent) {
  CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(extent.group));
  if (!change->group || extent.position + extent.length > change->group->length) {
    co_return BadDelta("an extent lies outside its group");
  }
  change->live_bytes += extent.length;
  file_.set_extent_bytes(file_.extent_bytes() + extent.length);
  for (uint64_t index = extent.offset / kBlockBytes; index * kBlockBytes < extent.end(); ++index) {
    CO_RETURN_IF_ERROR((co_await OpenSomeStoredBlocks(index, index + 1)).status());
    const Extent piece = extent.Clipped(index * kBlockBytes, (index + 1) * kBlockBytes);
    ExtentMap& block = blocks_[index];
    Erase(block, piece.offset, piece.end());
    block.Insert(piece);
  }
  co_return absl::OkStatus();
}

Task<absl::Status> FileChange::Punch(uint64_t from, uint64_t to) {
  const uint64_t first = from / kBlockBytes;
  const uint64_t end = DivideUp(to, kBlockBytes);
  // In steps, so that the extents of a large file are never all in memory.
  uint64_t next = first;
  while (next < end) {
    const uint64_t step_first = next;
    CO_ASSIGN_OR_RETURN(next, co_await OpenSomeStoredBlocks(step_first, end));
    const auto stop = blocks_.lower_bound(next);
    for (auto block = blocks_.lower_bound(step_first); block != stop; ++block) {
      Erase(block->second, from, to);
    }
  }
  co_return absl::OkStatus();
}

// Opens the stored blocks in [first, n) for some n up to `end`, and returns n.
Task<absl::StatusOr<uint64_t>> FileChange::OpenSomeStoredBlocks(uint64_t first, uint64_t end) {
  const uint64_t stored_end = std::min(end, stored_blocks_);
  if (first >= stored_end) co_return end;
  if (first + 1 == stored_end) {
    if (blocks_.contains(first)) co_return end;
    CO_ASSIGN_OR_RETURN(const auto extents, co_await ReadBlock(transaction_, inode_, first));
    OpenBlock(first, extents);
    co_return end;
  }
  const KeyRange range = keys::Blocks(inode_, first, stored_end);
  CO_ASSIGN_OR_RETURN(const auto page, co_await transaction_.Scan(range, kKeysPerScan));
  for (const KeyValue& block : page) {
    const uint64_t index = keys::IndexOfBlock(block.key);
    if (blocks_.contains(index)) continue;
    CO_ASSIGN_OR_RETURN(const std::vector<Extent> extents, ParseBlock(block.value));
    OpenBlock(index, extents);
  }
  if (page.size() < kKeysPerScan) co_return end;
  co_return keys::IndexOfBlock(page.back().key) + 1;
}

void FileChange::OpenBlock(uint64_t index, const std::vector<Extent>& extents) {
  ExtentMap& block = blocks_[index];
  for (const Extent& extent : extents) block.Insert(extent);
}

void FileChange::Erase(ExtentMap& block, uint64_t from, uint64_t to) {
  for (const Extent& extent : block.Find(from, to)) {
    erased_bytes_[extent.group] += extent.length;
    file_.set_extent_bytes(file_.extent_bytes() - extent.length);
  }
  block.Erase(from, to);
}

absl::Status FileChange::QueueGarbage(const std::vector<ShardLocation>& garbage) {
  if (garbage.empty()) return absl::OkStatus();
  std::set<ShardLocation> named;
  for (const auto& [id, change] : groups_) {
    if (!change.group) continue;
    const std::vector<ShardLocation> shards = change.group->Shards();
    named.insert(shards.begin(), shards.end());
  }
  for (const ShardLocation& shard : garbage) {
    if (named.contains(shard)) return BadDelta("a group names a shard that is listed as garbage");
    transaction_.Put(keys::DeadShard(shard), "");
    freed_.insert(shard.device);
  }
  return absl::OkStatus();
}

absl::Status FileChange::WriteBlocks() {
  for (const auto& [index, block] : blocks_) {
    const std::string key = keys::Block(inode_, index);
    if (block.empty()) {
      transaction_.Delete(key);
      continue;
    }
    const wire::Extents record = ToWire(block.All());
    if (block.size() > kMaxBlockExtents || record.groups_size() > int{kMaxBlockGroups}) {
      return ErrnoError(EFBIG, "4 MiB of the file are in too many pieces; copy it to a new file");
    }
    PutRecord(transaction_, key, record);
  }
  return absl::OkStatus();
}

void FileChange::WriteGroup(GroupId id, const GroupChange& change) {
  const Group& group = *change.group;
  TrackShards(transaction_, inode_, id, change.stored ? &*change.stored : nullptr, &group, freed_);
  if (group.closed && change.live_bytes == 0) {
    TrackShards(transaction_, inode_, id, &group, nullptr, freed_);
    transaction_.Delete(keys::Group(inode_, id));
  } else {
    wire::GroupRecord record;
    *record.mutable_group() = ToWire(group);
    record.set_live_bytes(change.live_bytes);
    PutRecord(transaction_, keys::Group(inode_, id), record);
  }

  auto& open = *file_.mutable_open_groups();
  const auto listed = std::find_if(open.begin(), open.end(), [id](const wire::WideId& other) {
    return IdFromWire<GroupId>(other) == id;
  });
  if (group.closed && listed != open.end()) open.erase(listed);
  if (!group.closed && listed == open.end()) *open.Add() = ToWire(id);
}

void FileChange::AddSmallLayout(wire::Content& content) {
  std::vector<Extent> extents;
  if (file_.extent_bytes() > 0) {
    const auto block = blocks_.find(0);
    if (file_.size() > kBlockBytes || block == blocks_.end()) return;
    if (block->second.size() > kMaxSmallLayoutExtents) return;
    extents = block->second.All();
  }
  wire::Layout layout;
  layout.set_end(kMaxFileBytes);
  *layout.mutable_extents() = ToWire(extents);
  for (const wire::WideId& id : layout.extents().groups()) {
    const auto change = groups_.find(IdFromWire<GroupId>(id));
    if (change == groups_.end()) return;
    *layout.add_groups() = ToWire(*change->second.group);
  }
  *content.mutable_layout() = std::move(layout);
}

}  // namespace

Task<absl::StatusOr<wire::Content>> CommitFile(Transaction& transaction, MountId mount,
                                               const wire::CommitRequest& request,
                                               DeviceSet& freed) {
  const InodeId inode{request.inode()};
  CO_ASSIGN_OR_RETURN(wire::FileRecord file, co_await ReadFile(transaction, inode));
  wire::WideId& last_commit = *file.mutable_last_commit();
  if (last_commit.origin() == Raw(mount) && last_commit.serial() >= request.sequence()) {
    co_return co_await ReadContent(transaction, inode);
  }
  if (file.epoch() != request.epoch()) co_return DelegationLostError();
  if (file.trim_from() != 0) co_return BadDelta("the truncate before it has not finished");
  last_commit.set_origin(Raw(mount));
  last_commit.set_serial(request.sequence());

  CO_ASSIGN_OR_RETURN(const FileDelta delta, FromWire(request));
  FileChange change(transaction, inode, std::move(file), freed);
  CO_RETURN_IF_ERROR(co_await change.Apply(delta));
  co_return co_await change.Finish();
}

Task<absl::StatusOr<wire::Content>> RaiseEpoch(Transaction& transaction, InodeId inode,
                                               DeviceSet& freed) {
  CO_ASSIGN_OR_RETURN(wire::FileRecord file, co_await ReadFile(transaction, inode));
  file.set_epoch(file.epoch() + 1);
  FileChange change(transaction, inode, std::move(file), freed);
  CO_RETURN_IF_ERROR(co_await change.CloseOpenGroups());
  co_return co_await change.Finish();
}

Task<absl::StatusOr<wire::Content>> TrimSome(Transaction& transaction, InodeId inode,
                                             DeviceSet& freed) {
  CO_ASSIGN_OR_RETURN(wire::FileRecord file, co_await ReadFile(transaction, inode));
  if (file.trim_from() == 0) co_return co_await ReadContent(transaction, inode);
  FileChange change(transaction, inode, std::move(file), freed);
  CO_RETURN_IF_ERROR(co_await change.Trim());
  co_return co_await change.Finish();
}

Purge Purge::Of(InodeId inode) {
  return {inode, keys::Blocks(inode, 0, kMaxBlocks), keys::GroupsOf(inode)};
}

Task<absl::StatusOr<Purge>> PurgeSome(Transaction& transaction, Purge purge, DeviceSet& freed) {
  const std::string key = keys::File(purge.inode);
  CO_ASSIGN_OR_RETURN(const std::optional<std::string> file, co_await transaction.Get(key));
  purge.done = !file;
  if (purge.done) co_return purge;

  CO_ASSIGN_OR_RETURN(const auto blocks, co_await transaction.Scan(purge.blocks, kKeysPerScan));
  for (const KeyValue& block : blocks) {
    transaction.Delete(block.key);
    purge.blocks.SkipPast(block.key);
  }
  CO_ASSIGN_OR_RETURN(const auto groups, co_await transaction.Scan(purge.groups, kKeysPerScan));
  for (const KeyValue& stored : groups) {
    CO_ASSIGN_OR_RETURN(const auto record, ParseRecord<wire::GroupRecord>(stored.value));
    CO_ASSIGN_OR_RETURN(const Group group, FromWire(record.group()));
    TrackShards(transaction, purge.inode, group.id, &group, nullptr, freed);
    transaction.Delete(stored.key);
    purge.groups.SkipPast(stored.key);
  }

  purge.done = blocks.size() < kKeysPerScan && groups.size() < kKeysPerScan;
  if (purge.done) {
    transaction.Delete(key);
  } else {
    wire::FileRecord tombstone;
    tombstone.set_deleted(true);
    PutRecord(transaction, key, tombstone);
  }
  co_return purge;
}

}  // namespace redfs::meta
