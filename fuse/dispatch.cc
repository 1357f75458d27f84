// libfuse's callbacks. Their arguments live only until they return, so each call gets copies.
#include <fcntl.h>
#include <sys/file.h>

#include "fuse/calls.h"

namespace redfs::fuse {
namespace {

using enum Patience;

template <typename... Parameters, typename... Arguments>
void Start(Outcome (*serve)(Call&, Parameters...), Patience patience, fuse_req_t request,
           fuse_ino_t node, Arguments&&... arguments) {
  MountState& mount = Channel::MountOf(request);
  const auto call = mount.calls.Begin(mount, request, mount.inodes.InodeOf(node), patience);
  mount.calls.Run(call, serve(*call, std::forward<Arguments>(arguments)...));
}

InodeId InodeOf(fuse_req_t request, fuse_ino_t node) {
  return Channel::MountOf(request).inodes.InodeOf(node);
}

OpenRef OpenOf(fuse_req_t request, const fuse_file_info* info) {
  const auto& opens = Channel::MountOf(request).opens;
  const auto found = opens.find(OpenId{info->fh});
  REDFS_CHECK(found != opens.end());
  Open& open = *found->second;
  // Any request shows that the kernel has finished the open, and so the drop that went with it.
  if (open.drop == open.known.pending_drop) open.known.pending_drop = 0;
  return found->second;
}

FileLock RecordLock(const fuse_file_info& info, const struct flock& range) {
  FileLock lock{.owner = info.lock_owner,
                .pid = static_cast<uint32_t>(range.l_pid),
                .first = static_cast<uint64_t>(range.l_start)};
  if (range.l_len != 0) lock.last = lock.first + range.l_len - 1;
  if (range.l_type == F_RDLCK) lock.type = LockType::kShared;
  if (range.l_type == F_WRLCK) lock.type = LockType::kExclusive;
  return lock;
}

void AddNameCalls(fuse_lowlevel_ops& table) {
  table.lookup = [](fuse_req_t request, fuse_ino_t directory, const char* name) {
    Start(Lookup, kRepeatable, request, directory, name);
  };
  table.forget = [](fuse_req_t request, fuse_ino_t node, uint64_t lookups) {
    Channel::MountOf(request).inodes.Forget(InodeOf(request, node), lookups);
    fuse_reply_none(request);
  };
  table.mknod = [](fuse_req_t request, fuse_ino_t directory, const char* name, mode_t mode,
                   dev_t device) {
    Start(MakeInode, kChange, request, directory, name, mode, device, "");
  };
  table.mkdir = [](fuse_req_t request, fuse_ino_t directory, const char* name, mode_t mode) {
    Start(MakeInode, kChange, request, directory, name, S_IFDIR | mode, 0, "");
  };
  table.symlink = [](fuse_req_t request, const char* target, fuse_ino_t directory,
                     const char* name) {
    Start(MakeInode, kChange, request, directory, name, S_IFLNK | ACCESSPERMS, 0, target);
  };
  table.link = [](fuse_req_t request, fuse_ino_t node, fuse_ino_t directory, const char* name) {
    Start(Link, kChange, request, node, InodeOf(request, directory), name);
  };
  table.unlink = [](fuse_req_t request, fuse_ino_t directory, const char* name) {
    Start(Unlink, kChange, request, directory, name);
  };
  table.rmdir = [](fuse_req_t request, fuse_ino_t directory, const char* name) {
    Start(RemoveDirectory, kChange, request, directory, name);
  };
  table.rename = [](fuse_req_t request, fuse_ino_t from, const char* name, fuse_ino_t to,
                    const char* to_name, unsigned flags) {
    Start(Rename, kChange, request, from, name, InodeOf(request, to), to_name, flags);
  };
  table.readlink = [](fuse_req_t request, fuse_ino_t node) {
    Start(ReadLink, kRepeatable, request, node);
  };
}

void AddAttributeCalls(fuse_lowlevel_ops& table) {
  table.getattr = [](fuse_req_t request, fuse_ino_t node, fuse_file_info*) {
    Start(GetAttributes, kRepeatable, request, node);
  };
  table.setattr = [](fuse_req_t request, fuse_ino_t node, struct stat* values, int which,
                     fuse_file_info*) {
    Start(SetAttributes, kChange, request, node, *values, which);
  };
  table.getxattr = [](fuse_req_t request, fuse_ino_t node, const char* name, size_t capacity) {
    Start(GetXattr, kRepeatable, request, node, name, capacity);
  };
  table.listxattr = [](fuse_req_t request, fuse_ino_t node, size_t capacity) {
    Start(ListXattrs, kRepeatable, request, node, capacity);
  };
  table.setxattr = [](fuse_req_t request, fuse_ino_t node, const char* name, const char* value,
                      size_t size, int flags) {
    Start(SetXattr, kChange, request, node, name, std::string(value, size), flags);
  };
  table.removexattr = [](fuse_req_t request, fuse_ino_t node, const char* name) {
    Start(RemoveXattr, kChange, request, node, name);
  };
  table.statfs = [](fuse_req_t request, fuse_ino_t node) {
    Start(GetSpace, kRepeatable, request, node);
  };
}

// There is no FSYNCDIR: a change to a directory is durable when its call returns.
void AddDirectoryCalls(fuse_lowlevel_ops& table) {
  table.opendir = [](fuse_req_t request, fuse_ino_t node, fuse_file_info*) {
    Start(OpenDirectory, kRepeatable, request, node);
  };
  table.readdir = [](fuse_req_t request, fuse_ino_t node, size_t capacity, off_t cookie,
                     fuse_file_info* info) {
    Start(ReadDirectory, kRepeatable, request, node, OpenOf(request, info), capacity, cookie,
          false);
  };
  table.readdirplus = [](fuse_req_t request, fuse_ino_t node, size_t capacity, off_t cookie,
                         fuse_file_info* info) {
    Start(ReadDirectory, kRepeatable, request, node, OpenOf(request, info), capacity, cookie, true);
  };
}

void AddFileCalls(fuse_lowlevel_ops& table) {
  table.open = [](fuse_req_t request, fuse_ino_t node, fuse_file_info* info) {
    Start(OpenFile, kRepeatable, request, node, info->flags);
  };
  table.create = [](fuse_req_t request, fuse_ino_t directory, const char* name, mode_t mode,
                    fuse_file_info* info) {
    Start(CreateFile, kChange, request, directory, name, mode, info->flags);
  };
  table.read = [](fuse_req_t request, fuse_ino_t node, size_t size, off_t offset,
                  fuse_file_info* info) {
    Start(Read, kRepeatable, request, node, OpenOf(request, info), offset, size, *info);
  };
  table.write = [](fuse_req_t request, fuse_ino_t node, const char*, size_t, off_t offset,
                   fuse_file_info* info) {
    Start(Write, info->writepage != 0 ? kUnlimited : kChange, request, node, OpenOf(request, info),
          offset, Channel::MountOf(request).channel.inbox().TakeWrite(), *info);
  };
  table.copy_file_range = [](fuse_req_t request, fuse_ino_t, off_t from_offset,
                             fuse_file_info* from, fuse_ino_t node, off_t to_offset,
                             fuse_file_info* to, size_t length, int) {
    Start(CopyRange, kChange, request, node, OpenOf(request, from), from_offset,
          OpenOf(request, to), to_offset, length);
  };
  table.fallocate = [](fuse_req_t request, fuse_ino_t node, int flags, off_t offset, off_t length,
                       fuse_file_info* info) {
    Start(Allocate, kChange, request, node, OpenOf(request, info), flags, offset, length);
  };
  table.lseek = [](fuse_req_t request, fuse_ino_t node, off_t offset, int whence,
                   fuse_file_info* info) {
    Start(Seek, kRepeatable, request, node, OpenOf(request, info), offset, whence);
  };
  table.fsync = [](fuse_req_t request, fuse_ino_t node, int, fuse_file_info* info) {
    Start(Sync, kRepeatable, request, node, OpenOf(request, info));
  };
  // Programs take EINTR from close() for success.
  table.flush = [](fuse_req_t request, fuse_ino_t node, fuse_file_info* info) {
    Start(Flush, kChange, request, node, OpenOf(request, info), info->lock_owner);
  };
  table.release = table.releasedir = [](fuse_req_t request, fuse_ino_t node, fuse_file_info* info) {
    Start(Release, kRepeatable, request, node, OpenOf(request, info));
  };
  table.ioctl = [](fuse_req_t request, fuse_ino_t node, unsigned command, void*,
                   fuse_file_info* info, unsigned, const void* input, size_t size,
                   size_t capacity) {
    const std::string_view bytes(static_cast<const char*>(input), size);
    Start(Control, kRepeatable, request, node, OpenOf(request, info), command, std::string(bytes),
          capacity);
  };
}

void AddLockCalls(fuse_lowlevel_ops& table) {
  table.getlk = [](fuse_req_t request, fuse_ino_t node, fuse_file_info* info, struct flock* range) {
    Start(TestLock, kRepeatable, request, node, RecordLock(*info, *range));
  };
  table.setlk = [](fuse_req_t request, fuse_ino_t node, fuse_file_info* info, struct flock* range,
                   int waits) {
    Start(SetLock, waits != 0 ? kLockWait : kChange, request, node, OpenOf(request, info),
          RecordLock(*info, *range));
  };
  table.flock = [](fuse_req_t request, fuse_ino_t node, fuse_file_info* info, int operation) {
    FileLock lock{.kind = LockKind::kFlock,
                  .owner = info->lock_owner,
                  .pid = static_cast<uint32_t>(fuse_req_ctx(request)->pid)};
    if ((operation & LOCK_SH) != 0) lock.type = LockType::kShared;
    if ((operation & LOCK_EX) != 0) lock.type = LockType::kExclusive;
    Start(SetLock, (operation & LOCK_NB) == 0 ? kLockWait : kChange, request, node,
          OpenOf(request, info), lock);
  };
}

}  // namespace

fuse_lowlevel_ops Operations() {
  fuse_lowlevel_ops table{};
  AddNameCalls(table);
  AddAttributeCalls(table);
  AddDirectoryCalls(table);
  AddFileCalls(table);
  AddLockCalls(table);
  return table;
}

}  // namespace redfs::fuse
