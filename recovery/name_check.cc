#include "recovery/name_check.h"

#include <sys/stat.h>

#include <functional>
#include <ranges>

#include "absl/container/flat_hash_set.h"
#include "proto/names.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"

namespace redfs::recovery {
namespace {

namespace keys = meta::keys;
using meta::KeyValue;

constexpr size_t kCachedDirectories = 256 * 1024;

uint64_t HashOfXattr(InodeId inode, std::string_view name) {
  return std::hash<std::string>()(keys::Xattr(inode, name));
}

}  // namespace

// All that is known of one inode.
struct NameCheck::Tally {
  std::optional<Fact> record;
  uint64_t names = 0;
  uint64_t directory = 0;  // That holds one of its names.
  uint64_t recorded_entries = 0;
  uint64_t entries = 0;
  uint64_t subdirectories = 0;
  uint64_t xattr_balance = 0;
  bool damaged = false;
  bool unlinked = false;
  bool has_layout = false;

  void Add(const Fact& fact) {
    if (fact.kind == Fact::kName) directory = fact.other;
    if (fact.kind == Fact::kRecord) record = fact;
    if (fact.kind == Fact::kEntryCount) recorded_entries = fact.amount;
    if (fact.kind == Fact::kXattrs) xattr_balance += fact.amount;
    names += fact.kind == Fact::kName;
    entries += fact.kind == Fact::kEntry;
    subdirectories += fact.kind == Fact::kSubdirectory;
    damaged |= fact.kind == Fact::kDamaged;
    unlinked |= fact.kind == Fact::kUnlinked;
    has_layout |= fact.kind == Fact::kLayout;
  }
};

Task<absl::Status> NameCheck::Read(meta::KvStore& snapshot) {
  const std::vector<std::pair<meta::KeyRange, std::function<void(const KeyValue&)>>> tables = {
      {keys::AllEntries(), [this](const KeyValue& pair) { AddEntry(pair); }},
      {keys::AllInodes(), [this](const KeyValue& pair) { AddInode(pair); }},
      {keys::AllXattrs(), [this](const KeyValue& pair) { AddKeyOnly(pair, Fact::kXattrs); }},
      {keys::AllUnlinked(), [this](const KeyValue& pair) { AddKeyOnly(pair, Fact::kUnlinked); }},
      {keys::Only(keys::Totals()),
       [this](const KeyValue& pair) {
         if (!totals_.emplace().ParseFromString(pair.value)) totals_.reset();
       }},
  };
  for (const auto& table : tables) {
    CO_RETURN_IF_ERROR(co_await ForEachPair(snapshot, table.first, table.second));
  }
  co_return absl::OkStatus();
}

void NameCheck::AddEntry(const KeyValue& pair) {
  const InodeId directory = keys::InodeOf(pair.key).value_or(kNoInode);
  facts_.Add({directory, Fact::kEntry});
  wire::EntryRecord entry;
  if (pair.key.size() <= keys::Entry(directory, "").size() || !entry.ParseFromString(pair.value)) {
    findings_.Add(directory, ProblemKind::kDamagedRecord, "one of its entries cannot be parsed");
    return;
  }
  const InodeId inode{entry.inode()};
  const std::string_view name = keys::NameOfEntry(pair.key);
  facts_.Add({inode, Fact::kName, name.size(), Raw(directory), names_.Append(name)});
  if (!CheckName(name).ok() || pair.key != keys::Entry(directory, name)) {
    findings_.Add(inode, ProblemKind::kBadEntry, "no lookup can find this name");
  }
}

void NameCheck::AddInode(const KeyValue& pair) {
  const InodeId inode = keys::InodeOf(pair.key).value_or(kNoInode);
  ++inodes_;
  highest_inode_ = std::max(highest_inode_, inode);
  wire::InodeRecord record;
  if (pair.key != keys::Inode(inode) || !record.ParseFromString(pair.value) ||
      (record.mode() & S_IFMT) == 0) {
    facts_.Add({inode, Fact::kDamaged});
    return;
  }
  facts_.Add({inode, Fact::kRecord, record.links(), record.parent(), record.mode()});
  if (record.entries() != 0) facts_.Add({inode, Fact::kEntryCount, record.entries()});
  for (const std::string& name : record.xattr_names()) {
    facts_.Add({inode, Fact::kXattrs, -HashOfXattr(inode, name)});
  }
  if (S_ISDIR(record.mode()) && record.links() > 0 && inode != kRootInode) {
    facts_.Add({InodeId{record.parent()}, Fact::kSubdirectory});
  }
}

void NameCheck::AddKeyOnly(const KeyValue& pair, Fact::Kind kind) {
  facts_.Add(
      {keys::InodeOf(pair.key).value_or(kNoInode), kind, std::hash<std::string>()(pair.key)});
}

absl::Status NameCheck::Check() {
  RETURN_IF_ERROR(facts_.Sort());
  for (uint64_t next = 0; next < facts_.size();) {
    const InodeId inode = facts_[next].inode;
    Tally tally;
    for (; next < facts_.size() && facts_[next].inode == inode; ++next) tally.Add(facts_[next]);
    if (tally.damaged) {
      findings_.Add(inode, ProblemKind::kDamagedRecord, "its inode's record cannot be parsed");
    } else if (tally.record) {
      CheckPresent(inode, tally);
    } else {
      CheckAbsent(inode, tally);
    }
  }
  if (!has_root_)
    findings_.Add(kRootInode, ProblemKind::kUnreachable, "there is no root directory");
  if (!totals_) {
    findings_.Add(kNoInode, ProblemKind::kBadTotals, "the count of inodes is lost");
  } else if (totals_->inodes() != inodes_ || totals_->last_inode() < Raw(highest_inode_)) {
    findings_.Add(
        kNoInode, ProblemKind::kBadTotals,
        fmt::format("there are {} inodes up to number {}, but the totals say {} up to {}", inodes_,
                    Raw(highest_inode_), totals_->inodes(), totals_->last_inode()));
  }
  return facts_.status();
}

void NameCheck::CheckAbsent(InodeId inode, const Tally& tally) {
  if (tally.names > 0) findings_.Add(inode, ProblemKind::kBadEntry, "its inode does not exist");
  if (tally.entries > 0) {
    findings_.Add(inode, ProblemKind::kEntryCount,
                  fmt::format("it does not exist, but holds {} entries", tally.entries));
  }
  if (tally.xattr_balance != 0) {
    findings_.Add(inode, ProblemKind::kBadXattrs, "it does not exist, but has extended attributes");
  }
  if (tally.has_layout && !tally.unlinked) {
    findings_.Add(inode, ProblemKind::kStrayLayout, "it does not exist, but has a layout");
  }
}

void NameCheck::CheckPresent(InodeId inode, const Tally& tally) {
  const uint64_t links = tally.record->amount;
  const uint64_t mode = tally.record->detail;
  const bool named = tally.names > 0 || inode == kRootInode;
  if (named && tally.unlinked) {
    findings_.Add(inode, ProblemKind::kLinkCount, "it has a name, but is queued for deletion");
  }
  if (!named && !tally.unlinked) {
    findings_.Add(inode, ProblemKind::kUnreachable,
                  "it has no name, and is not queued for deletion");
  }
  const uint64_t due_links = S_ISDIR(mode) && named ? 2 + tally.subdirectories : tally.names;
  if (links != due_links && (named || tally.unlinked)) {
    findings_.Add(inode, ProblemKind::kLinkCount,
                  fmt::format("it has {} links, but its record says {}", due_links, links));
  }
  if (tally.entries != tally.recorded_entries) {
    findings_.Add(inode, ProblemKind::kEntryCount,
                  fmt::format("it holds {} entries, but its record says {}", tally.entries,
                              tally.recorded_entries));
  }
  if (tally.xattr_balance != 0) {
    findings_.Add(inode, ProblemKind::kBadXattrs,
                  "the extended attributes that it lists are not those that are stored");
  }
  if (tally.has_layout && !S_ISREG(mode)) {
    findings_.Add(inode, ProblemKind::kStrayLayout, "it is no regular file, but has a layout");
  }
  if (S_ISDIR(mode) && named) CheckDirectory(inode, tally);
}

void NameCheck::CheckDirectory(InodeId inode, const Tally& tally) {
  const bool is_root = inode == kRootInode;
  has_root_ |= is_root;
  const uint64_t parent = is_root ? Raw(kRootInode) : tally.directory;
  if (tally.names + is_root > 1) {
    findings_.Add(inode, ProblemKind::kBadParent, "it is a directory with more than one name");
  } else if (tally.record->other != parent) {
    findings_.Add(
        inode, ProblemKind::kBadParent,
        fmt::format("it is in directory {}, but its record says {}", parent, tally.record->other));
  }
  if (!ReachesRoot(InodeId{parent})) {
    findings_.Add(inode, ProblemKind::kUnreachable, "no path from the root leads to it");
  }
}

std::optional<NameCheck::Fact> NameCheck::NameOf(InodeId inode) {
  const uint64_t index = facts_.LowerBound({inode, Fact::kName});
  if (index == facts_.size()) return std::nullopt;
  const Fact fact = facts_[index];
  if (fact.inode != inode || fact.kind != Fact::kName) return std::nullopt;
  return fact;
}

bool NameCheck::ReachesRoot(InodeId directory) {
  absl::flat_hash_set<InodeId> passed;
  while (directory != kRootInode && !reaches_root_.contains(directory) &&
         passed.insert(directory).second) {
    if (const std::optional<Fact> name = NameOf(directory)) directory = InodeId{name->other};
  }
  const auto known = reaches_root_.find(directory);
  const bool reaches = directory == kRootInode || (known != reaches_root_.end() && known->second);
  if (reaches_root_.size() > kCachedDirectories) reaches_root_.clear();
  for (const InodeId inode : passed) reaches_root_[inode] = reaches;
  return reaches;
}

absl::StatusOr<std::string> NameCheck::PathOf(InodeId inode) {
  if (inode == kRootInode) return "/";
  std::vector<std::string> names;
  absl::flat_hash_set<InodeId> passed;
  while (inode != kRootInode && passed.insert(inode).second) {
    const std::optional<Fact> name = NameOf(inode);
    if (!name) break;
    names.push_back(names_.Read(name->detail, name->amount));
    inode = InodeId{name->other};
  }
  RETURN_IF_ERROR(facts_.status());
  RETURN_IF_ERROR(names_.status());
  std::string path;
  if (inode != kRootInode && !names.empty()) path = fmt::format("<inode {}>", Raw(inode));
  for (const std::string& name : std::views::reverse(names)) path.append("/").append(name);
  return path;
}

}  // namespace redfs::recovery
