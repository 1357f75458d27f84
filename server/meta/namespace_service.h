// Answers a mount's questions about names and inodes, and makes its changes to them, with the
// grants and recalls that keep other mounts' caches right.
#pragma once

#include <vector>

#include "server/meta/delegations.h"
#include "server/meta/reaper.h"

namespace redfs::meta {

// Needs no state but the stores', so any metadata server can answer it.
Task<absl::StatusOr<wire::Content>> FetchLayout(Stores& stores, const wire::LayoutRequest& request);

class NamespaceService {
 public:
  NamespaceService(Stores& stores, Sessions& sessions, Grants& grants, Delegations& delegations,
                   Reaper& reaper)
      : stores_(stores),
        names_(stores.names()),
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

  Stores& stores_;
  KvStore& names_;
  Sessions& sessions_;
  Grants& grants_;
  Delegations& delegations_;
  Reaper& reaper_;
};

}  // namespace redfs::meta
