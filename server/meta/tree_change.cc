// ChangeTree(): the rules of each change to the hierarchical namespace.
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "proto/meta_wire.h"
#include "proto/policy.h"
#include "server/meta/keys.h"
#include "server/meta/name_tree.h"
#include "server/meta/posix_acl.h"

namespace redfs::meta {
namespace {

constexpr uint32_t kMaxFileLinks = 65000;  // As on ext4. Subdirectories have no limit.

bool IsDirectory(const wire::Inode& inode) { return S_ISDIR(inode.record().mode()); }

bool HasXattr(const wire::Inode& inode, std::string_view name) {
  const auto& names = inode.record().xattr_names();
  return std::find(names.begin(), names.end(), name) != names.end();
}

void AddLinks(wire::Inode& inode, int count) {
  inode.mutable_record()->set_links(inode.record().links() + count);
}

void SetModeBits(wire::Inode& inode, uint32_t mask, uint32_t bits) {
  inode.mutable_record()->set_mode((inode.record().mode() & ~mask) | (bits & mask));
}

absl::Status CheckNewInode(const wire::Create& create) {
  const uint32_t mode = create.mode();
  if (S_ISLNK(mode)) {
    if (create.symlink_target().empty()) return ErrnoError(ENOENT, "an empty symbolic link");
    if (create.symlink_target().size() >= PATH_MAX) return ErrnoError(ENAMETOOLONG);
    return absl::OkStatus();
  }
  const bool known = S_ISREG(mode) || S_ISDIR(mode) || S_ISCHR(mode) || S_ISBLK(mode) ||
                     S_ISFIFO(mode) || S_ISSOCK(mode);
  return known ? absl::OkStatus() : ErrnoError(EINVAL, "not a type of file");
}

absl::Status SetPolicy(wire::Inode& inode, const std::string& value) {
  wire::Policy message;
  if (!message.ParseFromString(value)) return ErrnoError(EINVAL, "not a policy");
  const Policy policy = FromWire(message);
  RETURN_IF_ERROR(policy.Validate());
  if (policy == Policy{}) {
    inode.mutable_record()->clear_policy();
  } else {
    *inode.mutable_record()->mutable_policy() = ToWire(policy);
  }
  return absl::OkStatus();
}

class TreeChange {
 public:
  explicit TreeChange(Transaction& transaction) : transaction_(transaction) {}

  Task<absl::Status> Create(const wire::Create& create);
  Task<absl::Status> Link(const wire::Name& link);
  Task<absl::Status> Remove(const wire::Remove& remove);
  Task<absl::Status> Rename(const wire::Rename& rename);
  Task<absl::Status> SetAttributes(const wire::SetAttributes& change, DataVersion version);
  Task<absl::Status> SetXattr(const wire::Xattr& xattr);
  Task<absl::Status> RemoveXattr(const wire::Xattr& xattr);

  // Writes every inode that was opened, with a new ctime.
  wire::ChangeReply Finish() {
    for (auto& [id, inode] : inodes_) {
      *inode.mutable_record()->mutable_ctime() = now_;
      PutRecord(transaction_, keys::Inode(InodeId{id}), inode.record());
      *reply_.add_changed() = std::move(inode);
    }
    return std::move(reply_);
  }

 private:
  // A name in a live directory, and what it leads to, if anything. Both are open.
  struct Place {
    wire::Inode* directory = nullptr;
    std::string name;
    wire::Inode* inode = nullptr;
  };

  Task<absl::StatusOr<wire::Inode*>> Open(uint64_t id) {
    if (!inodes_.contains(id)) {
      const InodeId inode{id};
      CO_ASSIGN_OR_RETURN(inodes_[id], co_await ReadInode(transaction_, inode));
    }
    co_return &inodes_[id];
  }

  Task<absl::StatusOr<Place>> Find(uint64_t directory, const std::string& name) {
    Place place{.name = name};
    CO_ASSIGN_OR_RETURN(place.directory, co_await Open(directory));
    if (!IsDirectory(*place.directory)) co_return ErrnoError(ENOTDIR);
    if (place.directory->record().links() == 0) co_return ErrnoError(ENOENT);
    const InodeId id{directory};
    CO_ASSIGN_OR_RETURN(const auto found, co_await ReadEntry(transaction_, id, name));
    if (found) {
      CO_ASSIGN_OR_RETURN(place.inode, co_await Open(Raw(*found)));
    }
    co_return place;
  }

  // Keeps the directory's counts, and a subdirectory's parent, in step with one entry.
  void CountEntry(const Place& place, wire::Inode& inode, int count, wire::Name& report) {
    wire::InodeRecord& directory = *place.directory->mutable_record();
    directory.set_entries(directory.entries() + count);
    *directory.mutable_mtime() = now_;
    if (IsDirectory(inode)) {
      AddLinks(*place.directory, count);
      inode.mutable_record()->set_parent(place.directory->id());
    }
    report.set_directory(place.directory->id());
    report.set_name(place.name);
    report.set_inode(inode.id());
  }

  void AddEntry(const Place& place, wire::Inode& inode) {
    wire::EntryRecord entry;
    entry.set_inode(inode.id());
    PutRecord(transaction_, keys::Entry(InodeId{place.directory->id()}, place.name), entry);
    CountEntry(place, inode, 1, *reply_.add_added());
  }

  void RemoveEntry(const Place& place) {
    transaction_.Delete(keys::Entry(InodeId{place.directory->id()}, place.name));
    CountEntry(place, *place.inode, -1, *reply_.add_removed());
  }

  absl::Status Unlink(const Place& place, bool expect_directory) {
    wire::Inode& inode = *place.inode;
    if (IsDirectory(inode) != expect_directory) {
      return ErrnoError(expect_directory ? ENOTDIR : EISDIR);
    }
    if (inode.record().entries() > 0) return ErrnoError(ENOTEMPTY);
    RemoveEntry(place);
    AddLinks(inode, expect_directory ? -2 : -1);
    if (inode.record().links() == 0) transaction_.Put(keys::Unlinked(InodeId{inode.id()}), "");
    return absl::OkStatus();
  }

  // Fails with `error` if `moved` is `directory` or one of its ancestors.
  Task<absl::Status> CheckNotAbove(const wire::Inode& moved, const wire::Inode& directory,
                                   int error) {
    if (!IsDirectory(moved)) co_return absl::OkStatus();
    for (InodeId id{directory.id()}; id != kRootInode;) {
      if (Raw(id) == moved.id()) co_return ErrnoError(error);
      CO_ASSIGN_OR_RETURN(const wire::Inode ancestor, co_await ReadInode(transaction_, id));
      id = InodeId{ancestor.record().parent()};
    }
    co_return absl::OkStatus();
  }

  void PutXattr(wire::Inode& inode, std::string_view name, std::string_view value) {
    if (!HasXattr(inode, name)) inode.mutable_record()->add_xattr_names(std::string(name));
    transaction_.Put(keys::Xattr(InodeId{inode.id()}, name), value);
  }

  void DropXattr(wire::Inode& inode, std::string_view name) {
    auto& names = *inode.mutable_record()->mutable_xattr_names();
    names.erase(std::remove(names.begin(), names.end(), name), names.end());
    transaction_.Delete(keys::Xattr(InodeId{inode.id()}, name));
  }

  Task<absl::StatusOr<PosixAcl>> ReadAcl(const wire::Inode& inode, std::string_view name) {
    const InodeId id{inode.id()};
    CO_ASSIGN_OR_RETURN(const std::string bytes, co_await ReadXattrValue(transaction_, id, name));
    co_return PosixAcl::Parse(bytes);
  }

  void SetAccessAcl(wire::Inode& inode, const PosixAcl& acl) {
    if (!acl.empty()) SetModeBits(inode, ACCESSPERMS, acl.Permissions());
    if (acl.IsExtended()) {
      PutXattr(inode, kAccessAclName, acl.Serialize());
    } else if (HasXattr(inode, kAccessAclName)) {
      DropXattr(inode, kAccessAclName);
    }
  }

  Task<absl::Status> Inherit(wire::Inode& inode, const wire::Inode& directory, uint32_t umask);

  Transaction& transaction_;
  const wire::Time now_ = ToWire(Timestamp::Now());
  std::map<uint64_t, wire::Inode> inodes_;
  wire::ChangeReply reply_;
};

Task<absl::Status> TreeChange::Create(const wire::Create& create) {
  CO_RETURN_IF_ERROR(CheckNewInode(create));
  CO_ASSIGN_OR_RETURN(const Place place, co_await Find(create.directory(), create.name()));
  if (place.inode != nullptr) co_return ErrnoError(EEXIST);

  CO_ASSIGN_OR_RETURN(wire::TotalsRecord totals, co_await ReadTotals(transaction_));
  totals.set_last_inode(totals.last_inode() + 1);
  totals.set_inodes(totals.inodes() + 1);
  PutRecord(transaction_, keys::Totals(), totals);

  wire::Inode& inode = inodes_[totals.last_inode()];
  inode.set_id(totals.last_inode());
  wire::InodeRecord& record = *inode.mutable_record();
  record.set_mode(create.mode() & (S_IFMT | ALLPERMS));
  record.set_uid(create.uid());
  record.set_gid(create.gid());
  record.set_links(IsDirectory(inode) ? 2 : 1);
  if (S_ISCHR(record.mode()) || S_ISBLK(record.mode())) record.set_rdev(create.rdev());
  if (S_ISLNK(record.mode())) record.set_symlink_target(create.symlink_target());
  *record.mutable_atime() = *record.mutable_mtime() = now_;
  CO_RETURN_IF_ERROR(co_await Inherit(inode, *place.directory, create.umask()));

  AddEntry(place, inode);
  reply_.set_subject(inode.id());
  reply_.set_delegated(create.delegate() && S_ISREG(record.mode()));
  co_return absl::OkStatus();
}

Task<absl::Status> TreeChange::Inherit(wire::Inode& inode, const wire::Inode& directory,
                                       uint32_t umask) {
  if (directory.record().has_policy()) {
    *inode.mutable_record()->mutable_policy() = directory.record().policy();
  }
  if ((directory.record().mode() & S_ISGID) != 0) {
    inode.mutable_record()->set_gid(directory.record().gid());
    if (IsDirectory(inode)) SetModeBits(inode, S_ISGID, S_ISGID);
  }
  if (S_ISLNK(inode.record().mode())) {
    SetModeBits(inode, ALLPERMS, ACCESSPERMS);
  } else if (!HasXattr(directory, kDefaultAclName)) {
    SetModeBits(inode, umask & ACCESSPERMS, 0);
  } else {
    CO_ASSIGN_OR_RETURN(PosixAcl acl, co_await ReadAcl(directory, kDefaultAclName));
    if (IsDirectory(inode)) PutXattr(inode, kDefaultAclName, acl.Serialize());
    acl.SetPermissions(acl.Permissions() & inode.record().mode());
    SetAccessAcl(inode, acl);
  }
  co_return absl::OkStatus();
}

Task<absl::Status> TreeChange::Link(const wire::Name& link) {
  CO_ASSIGN_OR_RETURN(wire::Inode* const inode, co_await Open(link.inode()));
  CO_ASSIGN_OR_RETURN(const Place place, co_await Find(link.directory(), link.name()));
  if (place.inode != nullptr) co_return ErrnoError(EEXIST);
  if (IsDirectory(*inode)) co_return ErrnoError(EPERM);
  if (inode->record().links() == 0) co_return ErrnoError(ENOENT);
  if (inode->record().links() >= kMaxFileLinks) co_return ErrnoError(EMLINK);
  AddLinks(*inode, 1);
  AddEntry(place, *inode);
  reply_.set_subject(inode->id());
  co_return absl::OkStatus();
}

Task<absl::Status> TreeChange::Remove(const wire::Remove& remove) {
  CO_ASSIGN_OR_RETURN(const Place place, co_await Find(remove.directory(), remove.name()));
  if (place.inode == nullptr) co_return ErrnoError(ENOENT);
  co_return Unlink(place, remove.is_directory());
}

Task<absl::Status> TreeChange::Rename(const wire::Rename& rename) {
  const bool exchange = rename.flags() == RENAME_EXCHANGE;
  const bool no_replace = rename.flags() == RENAME_NOREPLACE;
  if (rename.flags() != 0 && !exchange && !no_replace) co_return ErrnoError(EINVAL, "rename flags");
  CO_ASSIGN_OR_RETURN(const Place from, co_await Find(rename.from_directory(), rename.from_name()));
  CO_ASSIGN_OR_RETURN(const Place to, co_await Find(rename.to_directory(), rename.to_name()));
  if (from.inode == nullptr || (exchange && to.inode == nullptr)) co_return ErrnoError(ENOENT);
  if (no_replace && to.inode != nullptr) co_return ErrnoError(EEXIST);
  if (from.inode == to.inode) {
    inodes_.clear();
    co_return absl::OkStatus();
  }
  if (from.directory != to.directory) {
    CO_RETURN_IF_ERROR(co_await CheckNotAbove(*from.inode, *to.directory, EINVAL));
    if (to.inode != nullptr) {
      const int error = exchange ? EINVAL : ENOTEMPTY;
      CO_RETURN_IF_ERROR(co_await CheckNotAbove(*to.inode, *from.directory, error));
    }
  }

  RemoveEntry(from);
  if (exchange) {
    RemoveEntry(to);
    AddEntry(from, *to.inode);
  } else if (to.inode != nullptr) {
    CO_RETURN_IF_ERROR(Unlink(to, IsDirectory(*from.inode)));
  }
  AddEntry(to, *from.inode);
  co_return absl::OkStatus();
}

Task<absl::Status> TreeChange::SetAttributes(const wire::SetAttributes& change,
                                             DataVersion version) {
  CO_ASSIGN_OR_RETURN(wire::Inode* const inode, co_await Open(change.inode()));
  wire::InodeRecord& record = *inode->mutable_record();
  if (change.has_uid()) record.set_uid(change.uid());
  if (change.has_gid()) record.set_gid(change.gid());
  if (change.has_atime()) *record.mutable_atime() = change.atime();
  if (change.has_mtime()) {
    *record.mutable_mtime() = change.mtime();
    record.set_mtime_version(Raw(version));
  }
  if (change.has_permissions()) {
    SetModeBits(*inode, ALLPERMS, change.permissions());
    if (HasXattr(*inode, kAccessAclName)) {
      CO_ASSIGN_OR_RETURN(PosixAcl acl, co_await ReadAcl(*inode, kAccessAclName));
      acl.SetPermissions(change.permissions());
      SetAccessAcl(*inode, acl);
    }
  }
  reply_.set_subject(inode->id());
  co_return absl::OkStatus();
}

Task<absl::Status> TreeChange::SetXattr(const wire::Xattr& xattr) {
  const std::string& name = xattr.name();
  if (name.empty() || name.size() > XATTR_NAME_MAX) co_return ErrnoError(ERANGE);
  if (xattr.value().size() > XATTR_SIZE_MAX) co_return ErrnoError(E2BIG);
  CO_ASSIGN_OR_RETURN(wire::Inode* const inode, co_await Open(xattr.inode()));

  if (name == kPolicyXattr) co_return SetPolicy(*inode, xattr.value());
  if (name == kAccessAclName || name == kDefaultAclName) {
    if (S_ISLNK(inode->record().mode())) co_return ErrnoError(EOPNOTSUPP);
    CO_ASSIGN_OR_RETURN(const PosixAcl acl, PosixAcl::Parse(xattr.value()));
    if (name == kAccessAclName) {
      SetAccessAcl(*inode, acl);
    } else if (acl.empty()) {
      DropXattr(*inode, name);
    } else if (IsDirectory(*inode)) {
      PutXattr(*inode, name, xattr.value());
    } else {
      co_return ErrnoError(EACCES, "only a directory has a default ACL");
    }
    co_return absl::OkStatus();
  }

  const bool exists = HasXattr(*inode, name);
  if (exists && (xattr.flags() & XATTR_CREATE) != 0) co_return ErrnoError(EEXIST);
  if (!exists && (xattr.flags() & XATTR_REPLACE) != 0) co_return ErrnoError(ENODATA);
  PutXattr(*inode, name, xattr.value());
  size_t list_bytes = 0;
  for (const std::string& listed : inode->record().xattr_names()) list_bytes += listed.size() + 1;
  if (list_bytes > XATTR_LIST_MAX) co_return ErrnoError(ENOSPC, "too many extended attributes");
  co_return absl::OkStatus();
}

Task<absl::Status> TreeChange::RemoveXattr(const wire::Xattr& xattr) {
  const std::string& name = xattr.name();
  CO_ASSIGN_OR_RETURN(wire::Inode* const inode, co_await Open(xattr.inode()));
  if (!HasXattr(*inode, name) && name != kAccessAclName && name != kDefaultAclName) {
    co_return ErrnoError(ENODATA);
  }
  DropXattr(*inode, name);
  co_return absl::OkStatus();
}

Task<absl::Status> Refuse() { co_return ErrnoError(ENOSYS, "an unknown kind of change"); }

Task<absl::Status> Dispatch(TreeChange& change, const wire::ChangeRequest& request,
                            DataVersion version) {
  if (request.has_create()) return change.Create(request.create());
  if (request.has_link()) return change.Link(request.link());
  if (request.has_remove()) return change.Remove(request.remove());
  if (request.has_rename()) return change.Rename(request.rename());
  if (request.has_set_attributes()) return change.SetAttributes(request.set_attributes(), version);
  if (request.has_set_xattr()) return change.SetXattr(request.set_xattr());
  if (request.has_remove_xattr()) return change.RemoveXattr(request.remove_xattr());
  return Refuse();
}

}  // namespace

Task<absl::StatusOr<wire::ChangeReply>> ChangeTree(Transaction& transaction,
                                                   const wire::ChangeRequest& request,
                                                   DataVersion version) {
  TreeChange change(transaction);
  CO_RETURN_IF_ERROR(co_await Dispatch(change, request, version));
  co_return change.Finish();
}

}  // namespace redfs::meta
