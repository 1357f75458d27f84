// Calls that find, make, move and remove names.
#include "fuse/calls.h"

namespace redfs::fuse {
namespace {

absl::Status ReplyWithEntry(Call& call, const absl::StatusOr<InodeView>& view) {
  if (!view.ok() || call.answered()) return view.status();
  const fuse_entry_param entry = call.mount.inodes.Tell(*view);
  if (!call.Reply(fuse_reply_entry, &entry)) call.mount.inodes.Forget(view->attributes.inode, 1);
  return absl::OkStatus();
}

}  // namespace

// A missing name is an error, which the kernel does not cache: another mount may create it.
Outcome Lookup(Call& call, std::string name) {
  co_return ReplyWithEntry(call, co_await call.mount.names.Lookup(call.inode, std::move(name)));
}

NewInode NewInodeFor(const Call& call, uint32_t mode) {
  return {.mode = mode, .umask = call.caller.umask, .uid = call.caller.uid, .gid = call.caller.gid};
}

Outcome MakeInode(Call& call, std::string name, uint32_t mode, uint64_t device,
                  std::string target) {
  NewInode inode = NewInodeFor(call, mode);
  inode.rdev = device;
  inode.symlink_target = std::move(target);
  co_return ReplyWithEntry(
      call, co_await call.mount.names.Create(call.inode, std::move(name), std::move(inode)));
}

Outcome Link(Call& call, InodeId directory, std::string name) {
  auto view = co_await call.mount.names.Link(call.inode, directory, std::move(name));
  // The kernel may store this reply after the invalidation for another mount's later change.
  if (view.ok()) view->attributes_valid_for = {};
  co_return ReplyWithEntry(call, view);
}

Outcome Unlink(Call& call, std::string name) {
  return call.mount.names.Unlink(call.inode, std::move(name));
}

Outcome RemoveDirectory(Call& call, std::string name) {
  return call.mount.names.RemoveDirectory(call.inode, std::move(name));
}

Outcome Rename(Call& call, std::string name, InodeId to_directory, std::string to_name,
               uint32_t flags) {
  if ((flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE)) != 0) co_return ErrnoError(EINVAL);
  RenameRequest request{call.inode, std::move(name), to_directory, std::move(to_name), flags};
  co_return co_await call.mount.files.Rename(std::move(request));
}

Outcome ReadLink(Call& call) {
  CO_ASSIGN_OR_RETURN(const std::string target, co_await call.mount.names.ReadLink(call.inode));
  call.Reply(fuse_reply_readlink, target.c_str());
  co_return absl::OkStatus();
}

}  // namespace redfs::fuse
