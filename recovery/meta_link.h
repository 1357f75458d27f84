// A connection to the active metadata server, for tools that hold no lease.
#pragma once

#include <memory>
#include <vector>

#include "proto/cluster_map.h"
#include "proto/recovery.pb.h"
#include "rpc/transport.h"
#include "server/meta/stores.h"

namespace redfs::recovery {

template <typename Response>
Task<absl::StatusOr<Response>> Call(std::shared_ptr<Connection> connection, MethodId method,
                                    std::string request = {}) {
  auto call = connection->Call(method, std::move(request), nullptr);
  const absl::StatusOr<std::string> reply = co_await call;
  if (absl::IsUnavailable(reply.status()))
    co_return Annotate(reply.status(), "the metadata server");
  CO_RETURN_IF_ERROR(reply.status());
  co_return ParseMessage<Response>(*reply);
}

// It lasts until its transport stops. Copies share the connection.
class MetaLink {
 public:
  static Task<absl::StatusOr<MetaLink>> Connect(Transport& transport, std::vector<Address> servers);

  Task<absl::StatusOr<wire::RecoveryStatus>> Status() const;
  Task<absl::StatusOr<ClusterMap>> Map() const;
  Task<absl::Status> Confirm() const;
  Task<absl::StatusOr<wire::BackupRecord>> BackUp() const;
  Task<absl::StatusOr<bool>> IsLiveWriter(MountId writer) const;

  template <typename Response, typename Message>
  Task<absl::StatusOr<Response>> Ask(MethodId method, const Message& request) const {
    return Call<Response>(connection_, method, request.SerializeAsString());
  }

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
