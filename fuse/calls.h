// The kernel's requests, translated. Each is about `call.inode`. One that returns without having
// answered the call has it answered with its status.
#pragma once

#include <fuse_lowlevel.h>

#include <cstdint>
#include <string>

#include "fuse/mount_state.h"

namespace redfs::fuse {

using Outcome = Task<absl::Status>;

// dispatch.cc: libfuse's callbacks, which start the calls below.
fuse_lowlevel_ops Operations();

// name_calls.cc
Outcome Lookup(Call& call, std::string name);
// Fills in the owner and the umask.
NewInode NewInodeFor(const Call& call, uint32_t mode);
Outcome MakeInode(Call& call, std::string name, uint32_t mode, uint64_t device, std::string target);
Outcome Link(Call& call, InodeId directory, std::string name);
Outcome Unlink(Call& call, std::string name);
Outcome RemoveDirectory(Call& call, std::string name);
Outcome Rename(Call& call, std::string name, InodeId to_directory, std::string to_name,
               uint32_t flags);
Outcome ReadLink(Call& call);

// attribute_calls.cc
Outcome GetAttributes(Call& call);
Outcome SetAttributes(Call& call, struct stat values, int which);
// Whether DropPrivileges() may have something to do.
bool MayHavePrivileges(const Open& open, bool kill_setid);
// Before a write: removes file capabilities, and with `kill_setid` the setuid and setgid bits.
Outcome DropPrivileges(MountState& mount, Open& open, bool kill_setid);
Outcome GetXattr(Call& call, std::string name, size_t capacity);
Outcome ListXattrs(Call& call, size_t capacity);
Outcome SetXattr(Call& call, std::string name, std::string value, int flags);
Outcome RemoveXattr(Call& call, std::string name);
Outcome GetSpace(Call& call);

// directory_calls.cc
Outcome OpenDirectory(Call& call);
Outcome ReadDirectory(Call& call, OpenRef open, size_t capacity, uint64_t cookie,
                      bool with_attributes);

// file_calls.cc
Outcome OpenFile(Call& call, int flags);
Outcome CreateFile(Call& call, std::string name, uint32_t mode, int flags);
Outcome Read(Call& call, OpenRef open, uint64_t offset, size_t size, fuse_file_info info);
Outcome Write(Call& call, OpenRef open, uint64_t offset, IncomingWrite write, fuse_file_info info);
// For a write that does not come through the kernel.
Outcome PrepareForeignWrite(MountState& mount, OpenRef open, bool kill_setid);
Outcome CopyRange(Call& call, OpenRef from, uint64_t from_offset, OpenRef to, uint64_t to_offset,
                  size_t length);
Outcome Allocate(Call& call, OpenRef open, int flags, uint64_t offset, uint64_t length);
Outcome Seek(Call& call, OpenRef open, uint64_t offset, int whence);
Outcome Sync(Call& call, OpenRef open);
Outcome Flush(Call& call, OpenRef open, uint64_t lock_owner);
Outcome Release(Call& call, OpenRef open);

// lock_calls.cc
// EIO from the time that a lock taken through `open` is lost until it is closed.
absl::Status CheckLocksHeld(const MountState& mount, Open& open);
Outcome TestLock(Call& call, FileLock lock);
Outcome SetLock(Call& call, OpenRef open, FileLock lock);
// `lock` names an owner and covers the whole file.
Outcome UnlockAll(MountState& mount, InodeId inode, FileLock lock);
Task<> ReleaseLocks(MountState& mount, const Open& open);

// control_calls.cc
Outcome Control(Call& call, OpenRef open, uint32_t command, std::string input, size_t capacity);

}  // namespace redfs::fuse
