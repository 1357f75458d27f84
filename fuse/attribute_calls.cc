// Calls on attributes, extended attributes and free space.
#include <linux/limits.h>
#include <linux/xattr.h>

#include <algorithm>
#include <vector>

#include "fuse/calls.h"
#include "fuse/policy_check.h"

namespace redfs::fuse {
namespace {

// How long a write trusts the mode that the kernel was told.
constexpr Duration kModeTrustedFor = std::chrono::seconds(1);

// The second resize that a stat waits for began after it, and so leaves a size that is new enough.
constexpr int kMaxResizeWaits = 2;

// umount and df call statfs, and must not hang with the cluster.
constexpr Duration kMaxSpaceWait = std::chrono::seconds(2);

// Inodes are not a resource of their own, but tools take a count of zero for a full disk.
constexpr uint64_t kReportedInodes = uint64_t{1} << 40;

// A setgid bit without group execution grants nothing, and stays.
uint32_t SetidBits(uint32_t mode) {
  return mode & ((mode & S_IXGRP) != 0 ? S_ISUID | S_ISGID : S_ISUID);
}

bool MayHaveCapabilities(const Open& open) {
  return (open.known.told.mode & (S_IXUSR | S_IXGRP | S_IXOTH)) != 0;
}

void ReplyWithAttributes(Call& call, const InodeView& view, Telling telling) {
  if (call.answered()) return;
  const fuse_entry_param entry = call.mount.inodes.Tell(view, telling);
  call.Reply(fuse_reply_attr, &entry.attr, entry.attr_timeout);
  call.mount.inodes.Forget(call.inode, 1);
}

std::optional<Timestamp> NewTime(const timespec& value, int which, int given, int now) {
  if ((which & now) != 0) return Timestamp::Now();
  if ((which & given) == 0) return std::nullopt;
  return Timestamp{value.tv_sec, static_cast<uint32_t>(value.tv_nsec)};
}

// With no capacity, the caller is asking for the size.
absl::Status ReplyWithXattrBytes(Call& call, const std::string& bytes, size_t capacity) {
  if (capacity == 0) {
    call.Reply(fuse_reply_xattr, bytes.size());
  } else if (bytes.size() > capacity) {
    return ErrnoError(ERANGE);
  } else {
    call.Reply(fuse_reply_buf, bytes.data(), bytes.size());
  }
  return absl::OkStatus();
}

bool CallerIsInGroup(const Call& call, gid_t group) {
  if (call.caller.uid == 0 || call.caller.gid == group) return true;
  if (call.answered()) return false;
  std::vector<gid_t> groups(NGROUPS_MAX);
  groups.resize(std::max(0, fuse_req_getgroups(call.request(), NGROUPS_MAX, groups.data())));
  return std::ranges::count(groups, group) > 0;
}

Outcome ClearModeBits(MountState& mount, const Attributes& attributes, uint32_t bits) {
  const AttributeChange change{.permissions = attributes.mode & ALLPERMS & ~bits};
  const auto changed = co_await mount.files.SetAttributes(attributes.inode, std::nullopt, change);
  if (changed.ok()) co_await mount.coherence.InvalidateInode(attributes.inode, false);
  co_return changed.status();
}

Task<> RefreshSpace(MountState& mount) {
  mount.space.refreshing = true;
  const absl::StatusOr<SpaceUsage> usage = co_await mount.files.GetSpaceUsage();
  if (usage.ok()) mount.space.usage = *usage;
  mount.space.refreshing = false;
  mount.space.refreshed.NotifyAll();
}

}  // namespace

Outcome GetAttributes(Call& call) {
  MountState& mount = call.mount;
  absl::StatusOr<InodeView> view = co_await mount.names.GetAttributes(call.inode);
  KernelInode* known = mount.inodes.Find(call.inode);
  for (int waits = 0;
       waits < kMaxResizeWaits && view.ok() && known != nullptr && Resizes::MayHideSize(*known);
       ++waits) {
    co_await mount.resizes.AwaitTaken(mount.inodes, call.inode, call.caller.pid);
    view = co_await mount.names.GetAttributes(call.inode);
    known = mount.inodes.Find(call.inode);
  }
  if (view.ok() && known != nullptr) {
    const Attributes current = mount.files.WithLocalWrites(view->attributes);
    const bool grew = known->MissesGrowth(current);
    if (grew || known->MissesChange(current)) {
      co_await mount.coherence.Revalidate(call.inode, current.data_version);
      // The kernel ignores a reply that another has overtaken, and would read to the old size.
      if (grew) co_await mount.coherence.RaiseSize(call.inode, current.size);
      view = co_await mount.names.GetAttributes(call.inode);
      known = mount.inodes.Find(call.inode);
      if (grew && known != nullptr) known->size_version = current.data_version;
    }
  }
  // A removed directory or FIFO can still be open, though the cluster has forgotten it.
  if (ErrnoOf(view.status()) == ESTALE && known != nullptr && known->told.mode != 0 &&
      !S_ISREG(known->told.mode)) {
    view = InodeView{.attributes = known->told};
    view->attributes.links = 0;
  }
  if (view.ok()) ReplyWithAttributes(call, *view, Telling::kComparesThem);
  co_return view.status();
}

Outcome SetAttributes(Call& call, struct stat values, int which) {
  std::optional<uint64_t> size;
  AttributeChange change;
  if ((which & FUSE_SET_ATTR_SIZE) != 0) size = values.st_size;
  if ((which & FUSE_SET_ATTR_MODE) != 0) change.permissions = values.st_mode & ALLPERMS;
  if ((which & FUSE_SET_ATTR_UID) != 0) change.uid = values.st_uid;
  if ((which & FUSE_SET_ATTR_GID) != 0) change.gid = values.st_gid;
  change.atime = NewTime(values.st_atim, which, FUSE_SET_ATTR_ATIME, FUSE_SET_ATTR_ATIME_NOW);
  change.mtime = NewTime(values.st_mtim, which, FUSE_SET_ATTR_MTIME, FUSE_SET_ATTR_MTIME_NOW);

  // A request that sets nothing is chown(-1, -1), which the kernel lets anybody send.
  const bool kill_setid = (which & FUSE_SET_ATTR_KILL_SUID) != 0;
  if ((kill_setid || which == 0) && !change.permissions) {
    CO_ASSIGN_OR_RETURN(const InodeView before,
                        co_await call.mount.names.GetAttributes(call.inode));
    const uint32_t mode = before.attributes.mode;
    const bool entitled =
        kill_setid || call.caller.uid == 0 || call.caller.uid == before.attributes.uid;
    if (entitled && SetidBits(mode) != 0 && !S_ISDIR(mode)) {
      change.permissions = mode & ALLPERMS & ~SetidBits(mode);
    }
  }
  KernelInode* truncated = size ? call.mount.inodes.Find(call.inode) : nullptr;
  std::optional<Resizes::Scope> resize;
  if (truncated != nullptr) {
    resize.emplace(call.mount.resizes, *truncated, call.caller.pid);
    ++truncated->lookups;  // The caller may be killed, and the inode forgotten.
    co_await call.mount.coherence.BeginTruncation(*truncated);
  }
  auto view = co_await call.mount.files.SetAttributes(call.inode, size, change);
  if (view.ok()) {
    // The kernel may store this reply after the invalidation for another mount's later change.
    view->attributes_valid_for = {};
    ReplyWithAttributes(call, *view, Telling::kOnlyStoresThem);
  }
  if (truncated != nullptr) {
    resize.reset();
    --truncated->truncations;
    call.mount.inodes.Forget(call.inode, 1);
  }
  co_return view.status();
}

bool MayHavePrivileges(const Open& open, bool kill_setid) {
  if (MayHaveCapabilities(open)) return true;
  return kill_setid && (SetidBits(open.known.told.mode) != 0 ||
                        Loop::Current().now() - open.known.told_at > kModeTrustedFor);
}

Outcome DropPrivileges(MountState& mount, Open& open, bool kill_setid) {
  if (MayHaveCapabilities(open)) {
    const auto capabilities = co_await mount.names.GetXattr(open.inode, XATTR_NAME_CAPS);
    absl::Status status = capabilities.status();
    if (status.ok()) status = co_await mount.names.RemoveXattr(open.inode, XATTR_NAME_CAPS);
    if (!status.ok() && ErrnoOf(status) != ENODATA) co_return status;
  }
  if (!kill_setid) co_return absl::OkStatus();

  CO_ASSIGN_OR_RETURN(const InodeView view, co_await mount.names.GetAttributes(open.inode));
  const uint32_t bits = SetidBits(view.attributes.mode);
  if (bits != 0) CO_RETURN_IF_ERROR(co_await ClearModeBits(mount, view.attributes, bits));
  open.known.told.mode = view.attributes.mode & ~bits;
  open.known.told_at = Clock::now();
  co_return absl::OkStatus();
}

Outcome GetXattr(Call& call, std::string name, size_t capacity) {
  CO_ASSIGN_OR_RETURN(const std::string value,
                      co_await call.mount.names.GetXattr(call.inode, std::move(name)));
  co_return ReplyWithXattrBytes(call, value, capacity);
}

Outcome ListXattrs(Call& call, size_t capacity) {
  CO_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                      co_await call.mount.names.ListXattrs(call.inode));
  std::string list;
  for (const std::string& name : names) {
    if (call.caller.uid == 0 || !name.starts_with(XATTR_TRUSTED_PREFIX)) list += name + '\0';
  }
  co_return ReplyWithXattrBytes(call, list, capacity);
}

Outcome SetXattr(Call& call, std::string name, std::string value, int flags) {
  MountState& mount = call.mount;
  if (name == kPolicyXattr) CO_RETURN_IF_ERROR(co_await CheckNewPolicy(call, value));
  if (name == XATTR_NAME_POSIX_ACL_ACCESS) {
    // An ACL sets the mode, so the rule of chmod applies.
    CO_ASSIGN_OR_RETURN(const InodeView view, co_await mount.names.GetAttributes(call.inode));
    if ((view.attributes.mode & S_ISGID) != 0 && !CallerIsInGroup(call, view.attributes.gid)) {
      CO_RETURN_IF_ERROR(co_await ClearModeBits(mount, view.attributes, S_ISGID));
    }
  }
  co_return co_await mount.names.SetXattr(call.inode, std::move(name), std::move(value), flags);
}

Outcome RemoveXattr(Call& call, std::string name) {
  return call.mount.names.RemoveXattr(call.inode, std::move(name));
}

Outcome GetSpace(Call& call) {
  LastKnownSpace& space = call.mount.space;
  if (!space.refreshing) call.mount.calls.Spawn(RefreshSpace(call.mount));
  if (space.refreshing) co_await space.refreshed.WaitFor(kMaxSpaceWait);

  struct statvfs result{};
  result.f_bsize = result.f_frsize = kPageBytes;
  result.f_blocks = space.usage.total_bytes / kPageBytes;
  result.f_bfree = result.f_bavail = space.usage.free_bytes / kPageBytes;
  result.f_files = result.f_ffree = kReportedInodes;
  result.f_namemax = NAME_MAX;
  call.Reply(fuse_reply_statfs, &result);
  co_return absl::OkStatus();
}

}  // namespace redfs::fuse
