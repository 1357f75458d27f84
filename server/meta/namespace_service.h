// Answers a mount's questions about names and inodes, and makes its changes to them, with the
// grants and recalls that keep other mounts' caches right.
#pragma once

#include <vector>

#include "server/meta/delegations.h"
#include "server/meta/reaper.h"

namespace redfs::meta {

class NamespaceService {
 public:
  NamespaceService(KvStore& names, KvStore& files, Sessions& sessions, Grants& grants,
                   Delegations& delegations, Reaper& reaper)
      : names_(names),
        files_(files),
        sessions_(sessions),
        grants_(grants),
        delegations_(delegations),
        reaper_(reaper) {}

  Task<absl::StatusOr<wire::LookupReply>> Lookup(Caller caller, const wire::LookupRequest& request);
  Task<absl::StatusOr<wire::Inode>> GetInode(Caller caller, const wire::InodeRequest& request);
  Task<absl::StatusOr<wire::ListReply>> List(Caller caller, const wire::ListRequest& request);
  Task<absl::StatusOr<wire::Xattr>> GetXattr(Caller caller, const wire::Xattr& request);
  Task<absl::StatusOr<wire::Content>> GetLayout(Caller caller, const wire::LayoutRequest& request);
  Task<absl::StatusOr<wire::ChangeReply>> Change(Caller caller, const wire::ChangeRequest& request);

 private:
  using Inodes = std::vector<wire::Inode*>;

  // Adds the content of the regular files, and then the rights that the caller gets.
  Task<absl::Status> Complete(const Caller& caller, const Inodes& inodes, Grants::Moment since);
  void AddRights(const Caller& caller, wire::Inode& inode, Grants::Moment since,
                 const Grants::Change* own);
  Task<absl::StatusOr<wire::ChangeReply>> ChangeInSlot(const Caller& caller,
                                                       const wire::ChangeRequest& request);

  KvStore& names_;
  KvStore& files_;
  Sessions& sessions_;
  Grants& grants_;
  Delegations& delegations_;
  Reaper& reaper_;
};

}  // namespace redfs::meta
