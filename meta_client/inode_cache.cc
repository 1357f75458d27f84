#include "meta_client/inode_cache.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/loop.h"
#include "proto/names.h"

namespace redfs::meta_client {
namespace {

constexpr size_t kMaxAbsentNames = 256;   // In one directory.
constexpr size_t kMaxListedNames = 1024;  // Larger directories are listed by the server.
constexpr size_t kMaxShedInodes = 64 * 1024;
constexpr size_t kNameOverheadBytes = 96;

// The kernel starts a timeout a little after we do, and rounds it up to a tick.
constexpr Duration kKernelSlack = std::chrono::milliseconds(50);
constexpr Duration kFruitlessShedPause = std::chrono::milliseconds(100);

}  // namespace

InodeFacts InodeFacts::Of(const wire::Inode& inode) {
  const wire::InodeRecord& record = inode.record();
  return {
      .attributes = {.inode = InodeId{inode.id()},
                     .mode = record.mode(),
                     .uid = record.uid(),
                     .gid = record.gid(),
                     .links = record.links(),
                     .rdev = record.rdev(),
                     .size = S_ISDIR(record.mode()) ? kPageBytes : record.symlink_target().size(),
                     .atime = FromWire(record.atime()),
                     .mtime = FromWire(record.mtime()),
                     .ctime = FromWire(record.ctime())},
      .mtime_version = DataVersion{record.mtime_version()},
      .parent = InodeId{record.parent()},
      .entries = record.entries(),
      .symlink_target = record.symlink_target(),
      .xattr_names = {record.xattr_names().begin(), record.xattr_names().end()},
      .policy = record.policy().SerializeAsString()};
}

InodeCache::Content InodeCache::Content::Of(const wire::FileRecord& file) {
  return {.version = DataVersion{file.version()},
          .mtime_version = DataVersion{file.mtime_version()},
          .size = file.size(),
          .data_bytes = file.extent_bytes() + file.inline_data().size(),
          .mtime = FromWire(file.mtime())};
}

Attributes InodeCache::Merge(const InodeFacts& facts, const Content* content) {
  Attributes attributes = facts.attributes;
  if (content == nullptr) return attributes;
  attributes.size = content->size;
  attributes.data_bytes = content->data_bytes;
  attributes.data_version = content->version;
  if (content->mtime_version > facts.mtime_version) {
    attributes.mtime = content->mtime;
    attributes.ctime = std::max(attributes.ctime, content->mtime);
  }
  return attributes;
}

std::optional<InodeView> InodeCache::View(InodeId inode, Duration trust) {
  Entry* const entry = Find(inode);
  if (entry == nullptr || !entry->facts) return std::nullopt;
  if (S_ISREG(entry->facts->attributes.mode) && !entry->content) return std::nullopt;
  return InodeView{.attributes = Merge(*entry->facts, entry->content ? &*entry->content : nullptr),
                   .attributes_valid_for = Show(*entry, trust)};
}

std::optional<InodeId> InodeCache::Resolve(InodeId directory, const std::string& name) {
  Entry* const entry = Find(directory);
  if (entry == nullptr || entry->directory == nullptr) return std::nullopt;
  entry->used_at = Loop::Current().now();
  const Directory& known = *entry->directory;
  if (const auto found = known.names.find(name); found != known.names.end()) return found->second;
  if (entry->facts &&
      (known.names.size() == entry->facts->entries || known.absent.contains(name))) {
    return InodeId{};
  }
  return std::nullopt;
}

std::optional<DirectoryPage> InodeCache::List(InodeId directory, uint64_t cookie, Duration trust) {
  const Entry* const entry = Find(directory);
  if (entry == nullptr || !entry->facts || entry->directory == nullptr) return std::nullopt;
  const auto& names = entry->directory->names;
  if (names.size() != entry->facts->entries || names.size() > kMaxListedNames) return std::nullopt;
  DirectoryPage page{.parent = entry->facts->parent, .last = true};
  for (const auto& [name, inode] : names) {
    const uint64_t position = NameCookie(name);
    if (position <= cookie) continue;
    std::optional<InodeView> view = View(inode, trust);
    if (!view) return std::nullopt;
    view->name_valid_for = view->attributes_valid_for;
    page.entries.push_back({name, position, *view});
  }
  std::ranges::sort(page.entries, {}, &DirectoryEntry::cookie);
  return page;
}

const InodeFacts* InodeCache::Facts(InodeId inode) const {
  const auto found = entries_.find(inode);
  return found != entries_.end() && found->second.facts ? &*found->second.facts : nullptr;
}

std::optional<std::pair<InodeId, std::string>> InodeCache::NameOf(InodeId inode) const {
  const auto found = entries_.find(inode);
  if (found == entries_.end() || found->second.names.empty()) return std::nullopt;
  return found->second.names.back();
}

std::optional<DataVersion> InodeCache::VersionOf(InodeId inode) const {
  const auto found = entries_.find(inode);
  if (found == entries_.end() || !found->second.content) return std::nullopt;
  return found->second.content->version;
}

const std::string* InodeCache::SmallLayout(InodeId inode) const {
  const auto found = entries_.find(inode);
  if (found == entries_.end() || !found->second.content) return nullptr;
  const std::string& layout = found->second.content->layout;
  return layout.empty() ? nullptr : &layout;
}

void InodeCache::DropSmallLayout(InodeId inode) {
  Entry* const entry = Find(inode);
  if (entry == nullptr || !entry->content) return;
  entry->content->layout = std::string();
  Charge(*entry);
}

// Returns the rights that still hold.
uint32_t InodeCache::Learn(Ticket ticket, const wire::Inode& inode) {
  if (inode.rights() == 0) return 0;
  const InodeId id{inode.id()};
  const uint32_t rights = inode.rights() & ~recent_.Since(ticket, id);
  Entry& entry = Use(id);  // Even with no right left, so that the server's hold is given back.
  if ((rights & wire::RIGHT_RECORD) != 0) {
    entry.facts = InodeFacts::Of(inode);
    if (S_ISDIR(inode.record().mode())) DirectoryOf(id);
  }
  const DataVersion version{inode.content().file().version()};
  if ((rights & wire::RIGHT_CONTENT) != 0 && !recent_.Overtaken(ticket, id, version)) {
    if (!entry.content || entry.content->version < version) {
      entry.content = Content::Of(inode.content().file());
    }
    if (entry.content->version == version && inode.content().has_layout()) {
      entry.content->layout = inode.content().SerializeAsString();
    }
  }
  Charge(entry);
  return rights;
}

void InodeCache::Put(Ticket ticket, const wire::Inode& inode) {
  Learn(ticket, inode);
  KeepWithinBudget();
}

void InodeCache::PutEntry(Ticket ticket, InodeId directory, const std::string& name,
                          const wire::Inode& inode) {
  if ((Learn(ticket, inode) & wire::RIGHT_NAMES) != 0) Link(directory, name, InodeId{inode.id()});
  KeepWithinBudget();
}

void InodeCache::PutAbsence(Ticket ticket, const wire::Inode& directory, const std::string& name) {
  if ((Learn(ticket, directory) & wire::RIGHT_RECORD) != 0) {
    NoteAbsent(InodeId{directory.id()}, name);
  }
  KeepWithinBudget();
}

void InodeCache::PutChange(Ticket ticket, const wire::ChangeReply& reply) {
  std::vector<uint64_t> nameable;
  for (const wire::Inode& inode : reply.changed()) {
    const InodeId id{inode.id()};
    const uint32_t rights = Learn(ticket, inode);
    if ((rights & wire::RIGHT_RECORD) == 0) DropFacts(id);
    if ((rights & wire::RIGHT_NAMES) != 0) nameable.push_back(inode.id());
    recent_.Note(id, wire::RIGHT_RECORD);
  }
  for (const wire::Name& name : reply.removed()) {
    RemoveName(name);
    NoteAbsent(InodeId{name.directory()}, name.name());
  }
  for (const wire::Name& name : reply.added()) {
    const InodeId directory{name.directory()};
    DirectoryOf(directory).absent.erase(name.name());
    if (std::ranges::count(nameable, name.inode()) > 0) {
      Link(directory, name.name(), InodeId{name.inode()});
    }
  }
  KeepWithinBudget();
}

void InodeCache::PutCommit(Ticket ticket, const wire::Inode& inode) {
  const InodeId id{inode.id()};
  const DataVersion version{inode.content().file().version()};
  recent_.NoteCommit(id, version);
  Entry* const entry = Find(id);
  if (entry != nullptr && entry->content && entry->content->version < version) {
    entry->content.reset();
    Charge(*entry);
  }
  Put(ticket, inode);
}

InodeView InodeCache::ViewOfReply(const wire::Inode& inode, InodeId directory,
                                  const std::string& name, Duration trust) {
  const InodeId id{inode.id()};
  // What is cached is right for as long as the lease is, and no older than the reply.
  std::optional<InodeView> view;
  if (trust > Duration::zero()) view = View(id, trust);
  if (!view) {
    const Content content = Content::Of(inode.content().file());
    view = {.attributes = Merge(InodeFacts::Of(inode), inode.has_content() ? &content : nullptr)};
  }
  if (Resolve(directory, name) == id) view->name_valid_for = Show(entries_.at(id), trust);
  return *view;
}

void InodeCache::Revoke(InodeId inode, uint32_t rights) {
  recent_.Note(inode, rights);
  if ((rights & wire::RIGHT_RECORD) != 0) DropFacts(inode);
  Entry* const entry = Find(inode);
  if (entry == nullptr || (rights & wire::RIGHT_CONTENT) == 0) return;
  entry->content.reset();
  Charge(*entry);
}

void InodeCache::RemoveName(const wire::Name& name) {
  recent_.Note(InodeId{name.inode()}, wire::RIGHT_NAMES);
  Unlink(InodeId{name.directory()}, name.name(), InodeId{name.inode()});
}

bool InodeCache::GiveUpUnlinked(InodeId inode) {
  if (const auto pins = pins_.find(inode); pins != pins_.end()) {
    pins->second.unlinked = true;
    return false;
  }
  Erase(inode);
  return true;
}

void InodeCache::Shed() {
  const Instant now = Loop::Current().now();
  std::vector<std::pair<Instant, InodeId>> idle;
  for (const auto& [inode, entry] : entries_) {
    if (entry.kernel_trusts_until + kWakeUpAllowance < now && !pinned(inode)) {
      idle.emplace_back(entry.used_at, inode);
    }
  }
  const size_t wanted = std::min(DivideUp(entries_.size(), 8), kMaxShedInodes);
  if (idle.size() < wanted) {
    shed_not_before_ = now + kFruitlessShedPause;
  } else {
    std::ranges::nth_element(idle, idle.begin() + static_cast<ptrdiff_t>(wanted));
    idle.resize(wanted);
  }
  wire::ReturnRequest request;
  for (const auto& [used_at, inode] : idle) {
    Erase(inode);
    request.add_inodes(Raw(inode));
  }
  if (!idle.empty()) give_back_(request);
}

void InodeCache::Clear() {
  entries_.clear();
  bytes_ = 0;
  recent_.NoteEverything();
}

Instant InodeCache::KernelTrustsUntil(InodeId inode) const {
  const auto found = entries_.find(inode);
  return found != entries_.end() ? found->second.kernel_trusts_until : Instant{};
}

void InodeCache::Unpin(InodeId inode) {
  const auto pins = pins_.find(inode);
  REDFS_CHECK(pins != pins_.end());
  if (--pins->second.count > 0) return;
  const bool unlinked = pins->second.unlinked;
  pins_.erase(pins);
  if (!unlinked) {
    Use(inode);  // The server's hold goes back when this entry is shed.
    return;
  }
  Erase(inode);
  wire::ReturnRequest request;
  request.add_inodes(Raw(inode));
  give_back_(request);
}

std::vector<InodeId> InodeCache::Pinned() const {
  std::vector<InodeId> inodes;
  inodes.reserve(pins_.size());
  for (const auto& [inode, pins] : pins_) inodes.push_back(inode);
  return inodes;
}

InodeCache::Entry* InodeCache::Find(InodeId inode) {
  const auto found = entries_.find(inode);
  return found != entries_.end() ? &found->second : nullptr;
}

InodeCache::Entry& InodeCache::Use(InodeId inode) {
  Entry& entry = entries_[inode];
  entry.used_at = Loop::Current().now();
  if (entry.bytes == 0) Charge(entry);
  return entry;
}

InodeCache::Directory& InodeCache::DirectoryOf(InodeId directory) {
  Entry& entry = Use(directory);
  if (entry.directory == nullptr) entry.directory = std::make_unique<Directory>();
  return *entry.directory;
}

Duration InodeCache::Show(Entry& entry, Duration trust) {
  entry.used_at = Loop::Current().now();
  // What the kernel trusts cannot be shed, so it gets nothing more while the cache is too large.
  if (trust <= kKernelSlack || bytes_ > budget_bytes_) return {};
  entry.kernel_trusts_until = std::max(entry.kernel_trusts_until, entry.used_at + trust);
  kernel_trusts_until_ = std::max(kernel_trusts_until_, entry.kernel_trusts_until);
  return trust - kKernelSlack;
}

void InodeCache::Link(InodeId directory, const std::string& name, InodeId inode) {
  DirectoryOf(directory).names[name] = inode;
  Entry& entry = entries_.at(inode);
  Name link(directory, name);
  if (std::ranges::count(entry.names, link) == 0) entry.names.push_back(std::move(link));
  Charge(entry);
}

void InodeCache::Unlink(InodeId directory, const std::string& name, InodeId inode) {
  if (Resolve(directory, name) == inode) DirectoryOf(directory).names.erase(name);
  if (Entry* const entry = Find(inode)) {
    std::erase(entry->names, Name(directory, name));
    Charge(*entry);
  }
}

void InodeCache::NoteAbsent(InodeId directory, const std::string& name) {
  if (Facts(directory) == nullptr || Resolve(directory, name)) return;
  auto& absent = DirectoryOf(directory).absent;
  if (absent.size() == kMaxAbsentNames) absent.clear();
  absent.insert(name);
  Charge(entries_.at(directory));
}

void InodeCache::DropFacts(InodeId inode) {
  Entry* const entry = Find(inode);
  if (entry == nullptr) return;
  entry->facts.reset();
  if (entry->directory != nullptr) entry->directory->absent.clear();
  Charge(*entry);
}

void InodeCache::Erase(InodeId inode) {
  recent_.Note(inode, kAllRights);
  const auto erased = entries_.extract(inode);
  if (erased.empty()) return;
  bytes_ -= erased.mapped().bytes;
  for (const auto& [directory, name] : erased.mapped().names) Unlink(directory, name, inode);
}

// A name is charged to the inode that it leads to, for both of its copies.
void InodeCache::Charge(Entry& entry) {
  size_t bytes = sizeof(Entry) + kNameOverheadBytes;
  for (const Name& name : entry.names) bytes += 2 * name.second.size() + kNameOverheadBytes;
  if (entry.content) bytes += entry.content->layout.size();
  if (entry.directory != nullptr) bytes += entry.directory->absent.size() * kNameOverheadBytes;
  if (entry.facts) {
    bytes += entry.facts->symlink_target.size() + entry.facts->policy.size();
    for (const std::string& name : entry.facts->xattr_names)
      bytes += name.size() + sizeof(std::string);
  }
  bytes_ += bytes - std::exchange(entry.bytes, bytes);
}

void InodeCache::KeepWithinBudget() {
  // Starting early leaves the kernel's timeouts time to run out.
  if (bytes_ > budget_bytes_ - budget_bytes_ / 8 && Loop::Current().now() >= shed_not_before_)
    Shed();
}

}  // namespace redfs::meta_client
