// The rules of each change to the flat namespace.
#include "server/meta/file_change.h"

#include <algorithm>

#include "proto/meta_wire.h"
#include "server/meta/chores.h"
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

}  // namespace

Task<absl::Status> FileChange::Apply(const FileDelta& delta) {
  if (delta.size > kMaxFileBytes) co_return ErrnoError(EFBIG);
  if (delta.inline_data.size() > std::min(kMaxInlineBytes, delta.size)) {
    co_return BadDelta("it has too much inline data");
  }
  // Inline data may not stand beside extents, even those past the end.
  const bool may_defer = delta.inline_data.empty();
  const uint64_t trim_from = DivideUp(delta.size, kBlockBytes) + kKeysPerScan;
  if (trim_from < stored_blocks_ && may_defer) {
    stored_blocks_ = trim_from;
    DeferTrim(trim_from, kMaxBlocks);
  }
  for (const Group& group : delta.groups) {
    CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(group.id));
    // Once it is closed, upkeep may have moved its shards, unknown to the writer.
    if (!change->stored || !change->stored->closed) change->group = group;
  }
  uint64_t data_bytes = 0;
  for (const Extent& extent : delta.extents) {
    if (extent.is_hole()) {
      CO_RETURN_IF_ERROR(co_await Punch(extent.offset, extent.end(), may_defer));
      continue;
    }
    if (extent.end() > delta.size) co_return BadDelta("an extent lies past the end of the file");
    data_bytes += extent.length;
    if (data_bytes > kMaxCommitDataBytes) co_return BadDelta("it covers too much data");
    CO_RETURN_IF_ERROR(co_await AddData(extent));
  }
  if (delta.size < file_.size()) {
    CO_RETURN_IF_ERROR(co_await Punch(delta.size, kMaxFileBytes, may_defer));
  }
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
  if (!file_.open_groups().empty()) NoteMove();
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
                      co_await OpenSomeStoredBlocks(file_.trim_from(), file_.trim_to()));
  for (auto& [index, block] : blocks_) Erase(block, 0, kMaxFileBytes);
  NoteMove();
  file_.set_trim_from(next);
  if (next == file_.trim_to()) {
    file_.clear_trim_from();
    file_.clear_trim_to();
  }
  co_return absl::OkStatus();
}

void FileChange::DeferTrim(uint64_t first, uint64_t end) {
  file_.set_trim_from(first);
  file_.set_trim_to(end);
  QueueUntidy(transaction_, inode_, file_, {});  // In case its writer does not live to finish it.
}

Task<absl::StatusOr<uint64_t>> FileChange::Repoint(const std::vector<Extent>& sources,
                                                   const Copy& copy) {
  ExtentMap unchanged;  // As holes, which merge.
  for (const Extent& source : sources) {
    const uint64_t index = source.offset / kBlockBytes;
    CO_RETURN_IF_ERROR((co_await OpenSomeStoredBlocks(index, index + 1)).status());
    const auto block = blocks_.find(index);
    if (block == blocks_.end()) continue;
    for (const Extent& now : block->second.Find(source.offset, source.end())) {
      if (now == source.Clipped(now.offset, now.end())) {
        unchanged.Insert(Extent::Hole(now.offset, now.end()));
      }
    }
  }
  for (const Group& group : copy.groups) {
    CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(group.id));
    if (change->stored || !group.closed) co_return BadDelta("a copy's group is old, or open");
    change->group = group;
  }
  uint64_t bytes = 0;
  for (const Extent& target : copy.extents) {
    for (const Extent& range : unchanged.Find(target.offset, target.end())) {
      const Extent piece = target.Clipped(range.offset, range.end());
      CO_RETURN_IF_ERROR(co_await AddData(piece));
      bytes += piece.length;
    }
  }
  CO_RETURN_IF_ERROR(QueueGarbage(copy.garbage));
  if (bytes > 0) NoteMove();
  co_return bytes;
}

Task<absl::StatusOr<wire::Content>> FileChange::Finish() {
  for (const auto& erased : erased_bytes_) {
    CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(erased.first));
    change->record.set_live_bytes(change->record.live_bytes() - erased.second);
  }
  for (auto& [id, change] : groups_) {
    if (!change.group || change.record.live_bytes() > change.group->length) {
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
    change.record = *record;
  }
  co_return &change;
}

Task<absl::Status> FileChange::AddData(const Extent& extent) {
  CO_ASSIGN_OR_RETURN(GroupChange* const change, co_await OpenGroup(extent.group));
  if (!change->group || extent.position + extent.length > change->group->length) {
    co_return BadDelta("an extent lies outside its group");
  }
  change->record.set_live_bytes(change->record.live_bytes() + extent.length);
  Cover(*change->record.mutable_blocks(),
        BlockRangeOf(extent.offset / kBlockBytes, DivideUp(extent.end(), kBlockBytes)));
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

Task<absl::Status> FileChange::Punch(uint64_t from, uint64_t to, bool may_defer) {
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
    const uint64_t whole_end = to / kBlockBytes;
    if (may_defer && next < whole_end && file_.trim_from() == 0) {
      DeferTrim(next, whole_end);
      next = whole_end;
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
  }
  QueueDeadShards(transaction_, garbage, freed_);
  return absl::OkStatus();
}

absl::Status FileChange::WriteBlocks() {
  auto& crowded = *file_.mutable_crowded_blocks();
  const auto is_rewritten = [this](uint64_t index) { return blocks_.contains(index); };
  crowded.erase(std::remove_if(crowded.begin(), crowded.end(), is_rewritten), crowded.end());
  for (const auto& [index, block] : blocks_) {
    const std::string key = keys::Block(inode_, index);
    if (block.empty()) {
      transaction_.Delete(key);
      continue;
    }
    const std::vector<Extent> extents = block.All();
    const wire::Extents record = ToWire(extents);
    if (block.size() > kMaxBlockExtents || record.groups_size() > int{kMaxBlockGroups}) {
      return BadDelta("it adds to a crowded block, and does not rewrite it");
    }
    if (block.size() > kCrowdedBlockExtents || record.groups_size() > int{kCrowdedBlockGroups}) {
      crowded.Add(index);
    }
    if (IsFragmented(extents)) {
      QueueUntidy(transaction_, inode_, file_, BlockRangeOf(index, index + 1));
    }
    PutRecord(transaction_, key, record);
  }
  return absl::OkStatus();
}

void FileChange::WriteGroup(GroupId id, GroupChange& change) {
  const Group& group = *change.group;
  wire::GroupRecord& record = change.record;
  TrackShards(transaction_, inode_, id, change.stored ? &*change.stored : nullptr, &group, freed_);
  if (group.closed && record.live_bytes() == 0) {
    TrackShards(transaction_, inode_, id, &group, nullptr, freed_);
    transaction_.Delete(keys::Group(inode_, id));
  } else {
    *record.mutable_group() = ToWire(group);
    PutRecord(transaction_, keys::Group(inode_, id), record);
    if (IsWasteful(record)) QueueUntidy(transaction_, inode_, file_, record.blocks());
    if (group.closed && group.narrow) {
      QueueNarrow(transaction_, inode_, file_, group.geometry.width());
    }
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
  if (file.trim_from() != 0) co_return BadDelta("the truncate or punch before it has not finished");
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

Task<absl::StatusOr<uint64_t>> MoveExtents(Transaction& transaction, InodeId inode,
                                           const std::vector<Extent>& sources, const Copy& copy,
                                           DeviceSet& freed) {
  CO_ASSIGN_OR_RETURN(auto file,
                      co_await GetRecord<wire::FileRecord>(transaction, keys::File(inode)));
  if (!file || file->deleted()) {
    QueueDeadShards(transaction, copy.garbage, freed);
    for (const Group& group : copy.groups) QueueDeadShards(transaction, group.Shards(), freed);
    co_return 0;
  }
  FileChange change(transaction, inode, *std::move(file), freed);
  CO_ASSIGN_OR_RETURN(const uint64_t bytes, co_await change.Repoint(sources, copy));
  CO_RETURN_IF_ERROR((co_await change.Finish()).status());
  co_return bytes;
}

void QueueDeadShards(Transaction& transaction, const std::vector<ShardLocation>& shards,
                     DeviceSet& freed) {
  for (const ShardLocation& shard : shards) {
    transaction.Put(keys::DeadShard(shard), "");
    freed.insert(shard.device);
  }
}

Purge Purge::Of(InodeId inode) {
  return {inode, keys::Blocks(inode, 0, kMaxBlocks), keys::GroupsOf(inode)};
}

Task<absl::StatusOr<Purge>> PurgeSome(Transaction& transaction, Purge purge, DeviceSet& freed) {
  const std::string key = keys::File(purge.inode);
  CO_ASSIGN_OR_RETURN(const auto file, co_await GetRecord<wire::FileRecord>(transaction, key));
  purge.done = !file;
  if (purge.done) co_return purge;
  DropChores(transaction, purge.inode, *file);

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
