// Calls that list a directory.
#include <algorithm>
#include <vector>

#include "fuse/calls.h"

namespace redfs::fuse {
namespace {

constexpr uint64_t kAfterDot = 1;
constexpr uint64_t kAfterDotDot = 2;

// One reply to READDIR or READDIRPLUS.
class Batch {
 public:
  Batch(Call& call, size_t capacity, bool with_attributes)
      : call_(call), bytes_(capacity, '\0'), with_attributes_(with_attributes) {}

  // Both return false if there is no room.
  bool AddName(const std::string& name, uint64_t cookie, InodeId inode, uint32_t mode) {
    fuse_entry_param entry{};
    entry.attr.st_ino = Raw(inode);
    entry.attr.st_mode = mode;
    return Add(name, cookie, entry);
  }

  bool AddEntry(const std::string& name, uint64_t cookie, const InodeView& view) {
    const Attributes& attributes = view.attributes;
    if (!with_attributes_) return AddName(name, cookie, attributes.inode, attributes.mode);
    // The kernel must not be taken to know attributes that did not fit.
    const size_t size =
        fuse_add_direntry_plus(call_.request(), nullptr, 0, name.c_str(), nullptr, 0);
    if (size > bytes_.size() - used_) return false;
    told_.push_back(attributes.inode);
    return Add(name, cookie, call_.mount.inodes.Tell(view));
  }

  void Send() {
    if (call_.Reply(fuse_reply_buf, bytes_.data(), used_)) return;
    for (const InodeId inode : told_) call_.mount.inodes.Forget(inode, 1);
  }

 private:
  bool Add(const std::string& name, uint64_t cookie, const fuse_entry_param& entry) {
    char* end = bytes_.data() + used_;
    const size_t room = bytes_.size() - used_;
    const size_t size =
        with_attributes_
            ? fuse_add_direntry_plus(call_.request(), end, room, name.c_str(), &entry, cookie)
            : fuse_add_direntry(call_.request(), end, room, name.c_str(), &entry.attr, cookie);
    if (size > room) return false;
    used_ += size;
    return true;
  }

  Call& call_;
  std::string bytes_;
  size_t used_ = 0;
  bool with_attributes_;
  std::vector<InodeId> told_;
};

// The index of the entry that comes after `cookie`, if the listing can say what does.
std::optional<size_t> Resume(const std::optional<Listing>& listing, uint64_t cookie) {
  if (!listing || cookie == 0) return std::nullopt;
  if (std::max(cookie, kAfterDotDot) == listing->follows) return 0;
  const std::vector<DirectoryEntry>& entries = listing->page.entries;
  const size_t next =
      std::ranges::find(entries, cookie, &DirectoryEntry::cookie) - entries.begin() + 1;
  if (next < entries.size() || (next == entries.size() && listing->page.last)) return next;
  return std::nullopt;
}

Task<absl::StatusOr<Listing>> FetchListing(MountState& mount, InodeId directory, uint64_t cookie) {
  Listing listing{.follows = std::max(cookie, kAfterDotDot), .changes = mount.inodes.changes()};
  CO_ASSIGN_OR_RETURN(listing.page, co_await mount.names.ReadDirectory(directory, cookie));
  listing.fetched_at = Loop::Current().now();
  // A commit in the background would outdate these attributes, and counts as no change.
  for (DirectoryEntry& entry : listing.page.entries) {
    const Attributes& committed = entry.view.attributes;
    const Attributes current = mount.files.WithLocalWrites(committed);
    if (current.size != committed.size || current.mtime != committed.mtime) {
      entry.view.attributes_valid_for = {};
    }
  }
  co_return listing;
}

Task<> FetchNext(MountState& mount, InodeId directory, std::shared_ptr<NextListing> next) {
  absl::StatusOr<Listing> listing = co_await FetchListing(mount, directory, next->follows);
  next->outcome = std::move(listing);
  next->arrived.NotifyAll();
}

// Makes the page after `cookie` the open's listing. Returns whether it was fetched for this call.
Task<absl::StatusOr<bool>> TurnPage(MountState& mount, Open& open, uint64_t cookie) {
  const std::shared_ptr<NextListing> next = std::exchange(open.next_listing, nullptr);
  const bool foreseen = next != nullptr && next->follows == cookie;
  while (foreseen && !next->outcome) co_await next->arrived.Wait();
  const bool fresh = !foreseen || !next->outcome->ok();
  if (fresh) {
    CO_ASSIGN_OR_RETURN(open.listing, co_await FetchListing(mount, open.inode, cookie));
  } else {
    open.listing = **std::move(next->outcome);
  }
  // Many programs read only a first page, to see whether there is anything in it.
  const DirectoryPage& page = open.listing->page;
  if (cookie > kAfterDotDot && !page.last && !page.entries.empty()) {
    open.next_listing = std::make_shared<NextListing>();
    open.next_listing->follows = page.entries.back().cookie;
    mount.calls.Spawn(FetchNext(mount, open.inode, open.next_listing));
  }
  co_return fresh;
}

}  // namespace

Outcome OpenDirectory(Call& call) {
  const OpenId id = call.mount.AddOpen(call.inode)->id;
  fuse_file_info info{};
  info.fh = Raw(id);
  if (!call.Reply(fuse_reply_open, &info)) call.mount.opens.erase(id);
  co_return absl::OkStatus();
}

Outcome ReadDirectory(Call& call, OpenRef open, size_t capacity, uint64_t cookie,
                      bool with_attributes) {
  MountState& mount = call.mount;
  const std::optional<size_t> resumed = Resume(open->listing, cookie);
  bool fresh = false;
  if (!resumed) {
    CO_ASSIGN_OR_RETURN(fresh, co_await TurnPage(mount, *open, cookie));
    if (call.answered()) co_return absl::OkStatus();
  }
  const Listing& listing = *open->listing;
  const Duration age = Loop::Current().now() - listing.fetched_at;
  const bool unchanged = listing.changes == mount.inodes.changes();

  Batch batch(call, capacity, with_attributes);
  if (cookie < kAfterDot) batch.AddName(".", kAfterDot, call.inode, S_IFDIR);
  if (cookie < kAfterDotDot) batch.AddName("..", kAfterDotDot, listing.page.parent, S_IFDIR);
  for (const DirectoryEntry& entry : std::span(listing.page.entries).subspan(resumed.value_or(0))) {
    InodeView view = entry.view;
    view.attributes_valid_for -= age;
    view.name_valid_for -= age;
    // Attributes that have been kept since an earlier call could undo newer ones in the kernel.
    const bool current = fresh || (unchanged && std::min(view.attributes_valid_for,
                                                         view.name_valid_for) > Duration{});
    const bool added = current ? batch.AddEntry(entry.name, entry.cookie, view)
                               : batch.AddName(entry.name, entry.cookie, view.attributes.inode,
                                               view.attributes.mode);
    if (!added) break;
  }
  batch.Send();
  co_return absl::OkStatus();
}

}  // namespace redfs::fuse
