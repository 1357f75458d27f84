// A connection to the active metadata server, for tools that hold no lease.
#pragma once

#include <memory>
#include <vector>

#include "proto/cluster_map.h"
#include "proto/recovery.pb.h"
#include "rpc/transport.h"
#include "server/meta/stores.h"

namespace redfs::recovery {

// It lasts until its transport stops. Copies share the connection.
class MetaLink {
 public:
  static Task<absl::StatusOr<MetaLink>> Connect(Transport& transport, std::vector<Address> servers);

  Task<absl::StatusOr<wire::RecoveryStatus>> Status() const;
  Task<absl::StatusOr<ClusterMap>> Map() const;
  Task<absl::Status> Confirm() const;
  Task<absl::StatusOr<wire::BackupRecord>> BackUp() const;
  Task<absl::StatusOr<bool>> IsLiveWriter(MountId writer) const;

  // Read-only. A link has one snapshot, which the server keeps until Close().
  Task<absl::StatusOr<meta::Stores>> OpenSnapshot() const;

  // The same stores as `snapshot` shows, read-only and as they are at each read.
  meta::Stores Current(const meta::Stores& snapshot) const;

  void Close() const { connection_->Close(); }

 private:
  explicit MetaLink(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  meta::Stores MakeStores(size_t count, bool snapshot) const;

  std::shared_ptr<Connection> connection_;
};

}  // namespace redfs::recovery
