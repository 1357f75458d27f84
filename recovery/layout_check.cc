#include "recovery/layout_check.h"

#include <map>

#include "proto/meta_wire.h"
#include "recovery/shard_census.h"
#include "server/meta/file_table.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"

namespace redfs::recovery {
namespace {

namespace keys = meta::keys;
using meta::KeyValue;

constexpr uint64_t kInGroup = 1;
constexpr uint64_t kInIndex = 2;

}  // namespace

Task<absl::Status> LayoutCheck::Read(meta::KvStore& snapshot) {
  auto files =
      ForEachPair(snapshot, keys::AllFiles(), [this](const KeyValue& pair) { AddFileKey(pair); });
  CO_RETURN_IF_ERROR(co_await files);
  EndFile();
  auto index = ForEachPair(snapshot, keys::AllGroupsOnDevices(),
                           [this](const KeyValue& pair) { AddIndexKey(pair.key); });
  co_return co_await index;
}

// A file's record comes first, then its blocks, and then its groups.
void LayoutCheck::AddFileKey(const KeyValue& pair) {
  const InodeId inode = keys::InodeOf(pair.key).value_or(kNoInode);
  if (!file_ || file_->inode != inode) {
    EndFile();
    file_ = File{.inode = inode};
    listener_.on_file(inode);
  }
  if (pair.key == keys::File(inode)) {
    AddRecord(pair.value);
  } else if (Contains(keys::GroupsOf(inode), pair.key)) {
    AddGroup(pair);
  } else if (Contains(keys::Blocks(inode, 0, meta::kMaxBlocks), pair.key)) {
    AddBlock(keys::IndexOfBlock(pair.key), pair.value);
  } else {
    NoteDamaged("a key");
  }
}

void LayoutCheck::AddRecord(const std::string& value) {
  wire::FileRecord& record = file_->record.emplace();
  if (!record.ParseFromString(value)) return NoteDamaged("the size and version");
  for (const wire::WideId& id : record.open_groups()) {
    file_->unseen_open_groups.insert(IdFromWire<GroupId>(id));
  }
  const uint64_t room = record.extent_bytes() > 0 ? 0 : std::min(record.size(), kMaxInlineBytes);
  if (record.inline_data().size() > room) {
    findings_.Add(file_->inode, ProblemKind::kBadExtent,
                  "its inline data is too long, or stands beside extents");
  }
}

void LayoutCheck::AddBlock(uint64_t index, const std::string& value) {
  const absl::StatusOr<std::vector<Extent>> extents = meta::ParseBlock(value);
  if (!extents.ok()) return NoteDamaged(fmt::format("block {}", index));
  if (!file_->whole()) return;
  const wire::FileRecord& record = *file_->record;
  const bool being_trimmed = record.trim_from() != 0 && index >= record.trim_from();
  const uint64_t end =
      std::min((index + 1) * kBlockBytes, being_trimmed ? UINT64_MAX : record.size());
  std::map<GroupId, Fact> named;
  for (const Extent& extent : *extents) {
    if (extent.offset < index * kBlockBytes || extent.end() > end) {
      findings_.Add(file_->inode, ProblemKind::kBadExtent,
                    fmt::format("the extent at {} lies outside its block or past the file's end",
                                extent.offset));
    }
    file_->extent_bytes += extent.length;
    Fact& fact = named.try_emplace(extent.group, Fact{file_->inode, extent.group, Fact::kNamed})
                     .first->second;
    fact.amount += extent.length;
    fact.reach = std::max(fact.reach, extent.position + extent.length);
  }
  for (const auto& entry : named) facts_.Add(entry.second);
}

void LayoutCheck::AddGroup(const KeyValue& pair) {
  const InodeId inode = file_->inode;
  const std::optional<StoredGroup> stored = ParseGroup(pair.value);
  if (!stored || pair.key != keys::Group(inode, stored->group.id)) return NoteDamaged("a group");
  const auto& [group, live_bytes] = *stored;
  listener_.on_group(inode, group, live_bytes);
  for (const ShardLocation& shard : group.Shards()) {
    facts_.Add({inode, group.id, Fact::kDevice, shard.device, kInGroup});
  }
  if (!file_->whole()) return facts_.Add({inode, group.id, Fact::kExempt});
  facts_.Add({inode, group.id, Fact::kStored, {}, live_bytes, group.length});
  if (!group.closed && file_->unseen_open_groups.erase(group.id) == 0) {
    findings_.Add(inode, ProblemKind::kOpenGroups,
                  fmt::format("group {} is open, but not listed as such", ToString(group.id)));
  }
}

void LayoutCheck::AddIndexKey(const std::string& key) {
  if (key.size() != keys::GroupOnDevice({}, {}, {}).size()) {
    return findings_.Add(kNoInode, ProblemKind::kDeviceIndex, "one of its keys is malformed");
  }
  const keys::IndexedGroup entry = keys::OfGroupOnDevice(key);
  facts_.Add({entry.inode, entry.group, Fact::kDevice, entry.device, kInIndex});
}

void LayoutCheck::NoteDamaged(std::string_view what) {
  file_->damaged = true;
  findings_.Add(file_->inode, ProblemKind::kDamagedRecord,
                fmt::format("{} of its layout cannot be parsed", what));
}

void LayoutCheck::EndFile() {
  const std::optional<File> file = std::exchange(file_, std::nullopt);
  if (!file || file->damaged) return;
  if (!file->record) {
    return findings_.Add(file->inode, ProblemKind::kDamagedRecord,
                         "it has blocks or groups, but no size");
  }
  if (!file->whole()) return;
  if (file->extent_bytes != file->record->extent_bytes()) {
    findings_.Add(file->inode, ProblemKind::kBadExtent,
                  fmt::format("its extents cover {} bytes, but its record says {}",
                              file->extent_bytes, file->record->extent_bytes()));
  }
  for (const GroupId id : file->unseen_open_groups) {
    findings_.Add(file->inode, ProblemKind::kOpenGroups,
                  fmt::format("group {} is listed as open, but is not", ToString(id)));
  }
}

absl::Status LayoutCheck::Check() {
  RETURN_IF_ERROR(facts_.Sort());
  for (uint64_t next = 0; next < facts_.size();) next = CheckGroup(next);
  return facts_.status();
}

// Returns the index of the next group's first fact.
uint64_t LayoutCheck::CheckGroup(uint64_t first) {
  const Fact head = facts_[first];
  std::map<DeviceId, uint64_t> devices;
  std::optional<Fact> stored;
  Fact named;
  bool exempt = false;
  uint64_t next = first;
  for (; next < facts_.size(); ++next) {
    const Fact fact = facts_[next];
    if (fact.inode != head.inode || fact.group != head.group) break;
    if (fact.kind == Fact::kDevice) devices[fact.device] |= fact.amount;
    if (fact.kind == Fact::kStored) stored = fact;
    if (fact.kind == Fact::kExempt) exempt = true;
    if (fact.kind == Fact::kNamed) {
      named.amount += fact.amount;
      named.reach = std::max(named.reach, fact.reach);
    }
  }
  const auto report = [&](ProblemKind kind, std::string_view what) {
    findings_.Add(head.inode, kind, fmt::format("group {} {}", ToString(head.group), what));
  };
  for (const auto& [device, seen] : devices) {
    if (seen == (kInGroup | kInIndex)) continue;
    report(ProblemKind::kDeviceIndex,
           fmt::format("is {} the index of device {}",
                       seen == kInGroup ? "missing from" : "wrongly in", ToString(device)));
  }
  if (exempt) return next;
  if (!stored) {
    if (named.amount > 0) report(ProblemKind::kMissingGroup, "has extents, but does not exist");
    return next;
  }
  if (named.reach > stored->reach) report(ProblemKind::kBadExtent, "ends before an extent does");
  if (named.amount != stored->amount) {
    report(ProblemKind::kLiveBytes,
           fmt::format("has {} live bytes, but its record says {}", named.amount, stored->amount));
  }
  return next;
}

}  // namespace redfs::recovery
