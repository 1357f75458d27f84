// What a mount knows about names, attributes and small layouts, under the rights that the server
// has granted it. The lease is the caller's to check.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "meta_client/meta_client.h"
#include "meta_client/recent_changes.h"
#include "proto/meta.pb.h"

namespace redfs::meta_client {

// What the hierarchical namespace says about an inode.
struct InodeFacts {
  Attributes attributes;  // A regular file's size and times lack what its content adds.
  DataVersion mtime_version{};
  InodeId parent{};
  uint64_t entries = 0;
  std::string symlink_target;
  std::vector<std::string> xattr_names;
  std::string policy;  // A serialized wire::Policy, which is mostly empty.

  static InodeFacts Of(const wire::Inode& inode);
};

class InodeCache {
 public:
  // `give_back` tells the server, at once, of inodes that the cache no longer has rights to.
  InodeCache(uint64_t budget_bytes, std::function<void(const wire::ReturnRequest&)> give_back)
      : budget_bytes_(budget_bytes), give_back_(std::move(give_back)) {}

  // Reading. `trust` is how long the kernel may keep what these return.

  std::optional<InodeView> View(InodeId inode, Duration trust);
  // InodeId{} if the directory is known to lack the name.
  std::optional<InodeId> Resolve(InodeId directory, const std::string& name);
  // The rest of a small directory, if all of it is here.
  std::optional<DirectoryPage> List(InodeId directory, uint64_t cookie, Duration trust);
  const InodeFacts* Facts(InodeId inode) const;
  std::optional<std::pair<InodeId, std::string>> NameOf(InodeId inode) const;
  // A serialized wire::Content with the file's whole layout.
  const std::string* SmallLayout(InodeId inode) const;
  std::optional<DataVersion> VersionOf(InodeId inode) const;
  void DropSmallLayout(InodeId inode);

  // Whether this many small files would fill at most half of the budget.
  bool HasRoomFor(uint64_t files) const { return files <= budget_bytes_ / 2 / kKiB; }

  // Learning from replies. What was recalled or changed after the ticket was taken is left out.

  RecentChanges& recent() { return recent_; }
  void Put(Ticket ticket, const wire::Inode& inode);
  void PutEntry(Ticket ticket, InodeId directory, const std::string& name,
                const wire::Inode& inode);
  void PutAbsence(Ticket ticket, const wire::Inode& directory, const std::string& name);
  void PutChange(Ticket ticket, const wire::ChangeReply& reply);
  void PutCommit(Ticket ticket, const wire::Inode& inode);
  // The view of a reply that has just been put; `name` led to it, unless `directory` is InodeId{}.
  InodeView ViewOfReply(const wire::Inode& inode, InodeId directory, const std::string& name,
                        Duration trust);

  // Forgetting.

  void Revoke(InodeId inode, uint32_t rights);
  void RemoveName(const wire::Name& name);
  // Returns false if the inode is pinned; it is then given back with its last pin.
  bool GiveUpUnlinked(InodeId inode);
  // Gives back the least recently used eighth, as far as they are neither pinned nor in the kernel.
  void Shed();
  // Keeps only the pins.
  void Clear();

  // Until when the kernel may trust what it was shown; Instant{} if it was never shown anything.
  Instant KernelTrustsUntil(InodeId inode) const;
  Instant kernel_trusts_until() const { return kernel_trusts_until_; }

  // Pins keep the mount's hold on an inode, which is what keeps it in being.

  void Pin(InodeId inode) { ++pins_[inode].count; }
  void Unpin(InodeId inode);
  // Has Shed() give back a hold that may have come with no right.
  void NoteHeld(InodeId inode) { Use(inode); }
  bool pinned(InodeId inode) const { return pins_.contains(inode); }
  std::vector<InodeId> Pinned() const;

 private:
  struct Content {
    DataVersion version{};
    DataVersion mtime_version{};
    uint64_t size = 0;
    uint64_t data_bytes = 0;
    Timestamp mtime;
    std::string layout;

    static Content Of(const wire::FileRecord& file);
  };

  // Every name here is right, so they are all there are once they number InodeFacts::entries.
  struct Directory {
    absl::flat_hash_map<std::string, InodeId> names;
    absl::flat_hash_set<std::string> absent;  // Empty unless the directory's facts are cached.
  };

  using Name = std::pair<InodeId, std::string>;

  struct Entry {
    std::optional<InodeFacts> facts;
    std::optional<Content> content;
    std::unique_ptr<Directory> directory;
    std::vector<Name> names;  // That lead here.
    Instant used_at;
    Instant kernel_trusts_until;
    size_t bytes = 0;
  };

  struct Pins {
    uint32_t count = 0;
    bool unlinked = false;
  };

  static Attributes Merge(const InodeFacts& facts, const Content* content);

  Entry* Find(InodeId inode);
  Entry& Use(InodeId inode);
  Directory& DirectoryOf(InodeId directory);
  uint32_t Learn(Ticket ticket, const wire::Inode& inode);
  Duration Show(Entry& entry, Duration trust);
  void Link(InodeId directory, const std::string& name, InodeId inode);
  void Unlink(InodeId directory, const std::string& name, InodeId inode);
  void NoteAbsent(InodeId directory, const std::string& name);
  void DropFacts(InodeId inode);
  void Erase(InodeId inode);
  void Charge(Entry& entry);
  void KeepWithinBudget();

  const uint64_t budget_bytes_;
  const std::function<void(const wire::ReturnRequest&)> give_back_;
  uint64_t bytes_ = 0;
  absl::node_hash_map<InodeId, Entry> entries_;
  absl::flat_hash_map<InodeId, Pins> pins_;
  RecentChanges recent_;
  Instant kernel_trusts_until_;
  Instant shed_not_before_;
};

}  // namespace redfs::meta_client
