// A mount's view of the metadata service: names, attributes, layouts and delegations, cached under
// the mount's lease.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task.h"
#include "proto/attributes.h"
#include "proto/cluster_map.h"
#include "proto/damage_report.h"
#include "proto/file.h"
#include "proto/file_lock.h"
#include "proto/policy.h"
#include "rpc/transport.h"

namespace redfs {

struct MetaClientOptions {
  std::vector<Address> servers;
  Duration io_timeout = std::chrono::minutes(10);
  uint64_t cache_bytes = 64 * kMiB;
};

// The kernel starts a timeout when its caller wakes, which on a busy host is well after the reply.
// So what it was shown is still invalidated for this long after the timeout should have passed.
inline constexpr Duration kWakeUpAllowance = std::chrono::seconds(1);

struct InodeView {
  Attributes attributes;
  // How long the kernel may keep the attributes, and the name that led to them. At most a second,
  // and zero unless another mount's change would be announced through KernelCache.
  Duration attributes_valid_for{};
  Duration name_valid_for{};
};

struct NewInode {
  uint32_t mode = 0;   // Type and permissions, before the umask.
  uint32_t umask = 0;  // Ignored if the directory has a default ACL.
  uint32_t uid = 0;
  uint32_t gid = 0;  // A setgid directory overrides it.
  uint64_t rdev = 0;
  std::string symlink_target;
  bool delegate = false;  // For a regular file: take its write delegation in the same call.
};

struct DirectoryEntry {
  std::string name;
  uint64_t cookie = 0;  // Resumes a listing after this entry, whatever changes. In [3, 2^63).
  InodeView view;
};

struct DirectoryPage {
  InodeId parent{};  // What ".." names.
  std::vector<DirectoryEntry> entries;
  bool last = false;
};

struct RenameRequest {
  InodeId from_directory{};
  std::string from_name;
  InodeId to_directory{};
  std::string to_name;
  uint32_t flags = 0;  // RENAME_NOREPLACE or RENAME_EXCHANGE.
};

struct Delegation {
  Epoch epoch{};
  MountId mount{};  // What appends made under it are tagged with.
  FileState state;
  Policy policy;
};

// The kernel's copies of what this client caches. Another mount's change waits for these calls, or
// for the kernel's timeouts to pass.
class KernelCache {
 public:
  virtual Task<> InvalidateName(InodeId directory, std::string name) = 0;
  // Drops the attributes, and with `data` the pages too.
  virtual Task<> InvalidateInode(InodeId inode, bool data) = 0;
  // Returns once the unlocks have been made for every close of the file that has already returned.
  virtual Task<> FinishReleases(InodeId inode) = 0;

 protected:
  ~KernelCache() = default;
};

// Belongs to the loop that made it. Calls wait out a restart or a stall for up to `io_timeout`, and
// take effect once however often they are sent. Errors carry the errno that a program should see;
// an inode that no longer exists is ESTALE. Permissions are the caller's to check.
//
// No result is older than a change that had returned, on any mount, when the call began; nor than
// a Commit() that has returned on this mount by the time that the caller resumes.
class MetaClient {
 public:
  // Takes out a lease. Fails at once, without retries, if no server accepts the mount.
  static Task<absl::StatusOr<std::unique_ptr<MetaClient>>> Start(MetaClientOptions options,
                                                                 const TransportOptions& transport);

  virtual ~MetaClient() = default;

  // Gives the lease back if a server is there, and fails every call that still waits. Must be
  // awaited before destruction. Later calls fail at once.
  virtual Task<> Stop() = 0;

  // `cache` may be null, and must live until it is replaced or Stop() has ended.
  virtual void SetKernelCache(KernelCache* cache) = 0;

  // Names and attributes. A file's size and mtime are as committed.

  virtual Task<absl::StatusOr<InodeView>> Lookup(InodeId directory, std::string name) = 0;
  virtual Task<absl::StatusOr<InodeView>> GetAttributes(InodeId inode) = 0;
  virtual Task<absl::StatusOr<InodeView>> SetAttributes(InodeId inode, AttributeChange change) = 0;
  virtual Task<absl::StatusOr<InodeView>> Create(InodeId directory, std::string name,
                                                 NewInode inode) = 0;
  virtual Task<absl::StatusOr<InodeView>> Link(InodeId inode, InodeId directory,
                                               std::string name) = 0;
  virtual Task<absl::Status> Unlink(InodeId directory, std::string name) = 0;
  virtual Task<absl::Status> RemoveDirectory(InodeId directory, std::string name) = 0;
  virtual Task<absl::Status> Rename(RenameRequest request) = 0;
  virtual Task<absl::StatusOr<std::string>> ReadLink(InodeId inode) = 0;

  // A directory and a name in it that led to the inode, if one is cached. For display only.
  virtual std::optional<std::pair<InodeId, std::string>> CachedName(InodeId inode) const = 0;

  // Entries after `cookie`, without "." and "..". A cookie under 3 starts the listing.
  virtual Task<absl::StatusOr<DirectoryPage>> ReadDirectory(InodeId directory, uint64_t cookie) = 0;

  // Extended attributes. `flags` are those of setxattr(2). POSIX ACLs and the mode stay in step.
  // kPolicyXattr is the inode's policy.

  virtual Task<absl::StatusOr<std::string>> GetXattr(InodeId inode, std::string name) = 0;
  virtual Task<absl::StatusOr<std::vector<std::string>>> ListXattrs(InodeId inode) = 0;
  virtual Task<absl::Status> SetXattr(InodeId inode, std::string name, std::string value,
                                      int flags) = 0;
  virtual Task<absl::Status> RemoveXattr(InodeId inode, std::string name) = 0;

  // File contents.

  // Keeps the file's contents in being, whoever unlinks it, until the matching Unpin().
  virtual Task<absl::StatusOr<InodeView>> Pin(InodeId inode) = 0;
  virtual void Unpin(InodeId inode) = 0;

  // The committed layout of a range of whole blocks that includes `offset`. How far it reaches is
  // the server's choice, which bounds the reply. With `fresh`, no cache answers.
  virtual Task<absl::StatusOr<LayoutRange>> FetchLayout(InodeId inode, uint64_t offset,
                                                        bool fresh) = 0;

  // Waits until this mount is the file's only writer. Makes no call if the mount still has the
  // delegation from Create() or an earlier use. It is EIO if a lock on the file is lost meanwhile,
  // since the caller's change may rest on that lock. REQUIRES: it is not in use on this mount.
  virtual Task<absl::StatusOr<Delegation>> AcquireDelegation(InodeId inode) = 0;

  // Ends the use that AcquireDelegation() began. The delegation goes back to the server at once if
  // it was recalled, and otherwise later, in a batch.
  virtual void ReleaseDelegation(InodeId inode) = 0;

  // `handler` is called when a delegation that is in use is wanted elsewhere, or has been lost. Its
  // user must soon commit and release it. It is never called before AcquireDelegation() has resumed
  // its caller.
  virtual void OnDelegationRecalled(std::function<void(InodeId)> handler) = 0;

  // `handler` is usually called when upkeep has moved a file's bytes, so that its layout is old.
  virtual void OnBytesMoved(std::function<void(InodeId)> handler) = 0;

  // Applies `delta` atomically and durably, if `epoch` is still the file's. One at a time per file.
  virtual Task<absl::StatusOr<FileState>> Commit(InodeId inode, Epoch epoch, FileDelta delta) = 0;

  // Advisory locks, which hold across mounts. The caller commits the file before it unlocks.

  // Takes, changes or drops a lock. A conflict is EAGAIN if `wait` is LockWaitId{}. Otherwise the
  // call waits, with no time limit, and `wait` must be unique on this mount (FUSE's request id will
  // do). A wait that would deadlock is EDEADLK. An owner whose locks on the file were lost with a
  // fence gets EIO, until it unlocks the whole file. Unlocking makes no call, and does not suspend,
  // if the owner has no lock on the file.
  virtual Task<absl::Status> SetLock(InodeId inode, FileLock lock, LockWaitId wait) = 0;

  // Makes that SetLock() return EINTR, unless it gets the lock first. Ignores an unknown id.
  virtual void InterruptLockWait(LockWaitId wait) = 0;

  // A lock that stands in the way of `lock`, if there is one. Its pid is 0 on another mount.
  virtual Task<absl::StatusOr<std::optional<FileLock>>> TestLock(InodeId inode, FileLock lock) = 0;

  // Whether the owner has a lock on the file, or had one that was lost and is not yet unlocked.
  virtual bool HoldsLock(InodeId inode, LockKind kind, uint64_t owner) const = 0;

  // Whether a lock on the file was lost with a fence, and its owner has not yet unlocked it.
  virtual bool LostLock(InodeId inode) const = 0;

  // The cluster.

  // Always asks the server.
  virtual Task<absl::StatusOr<ClusterMap>> FetchClusterMap() = 0;

  // Does not wait, and sends nothing while the server is out of reach.
  virtual void ReportDamage(const DamageReport& report) = 0;
};

}  // namespace redfs
