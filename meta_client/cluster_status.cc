#include "meta_client/cluster_status.h"

#include "proto/meta_wire.h"
#include "proto/standby.h"

namespace redfs {
namespace {

Task<absl::StatusOr<ClusterStatus>> Ask(Transport& transport, const Address& server) {
  CO_ASSIGN_OR_RETURN(const auto connection, co_await transport.Connect(server, nullptr));
  const auto answer = co_await connection->Call(wire::META_STATUS, "", nullptr);
  connection->Close();
  CO_RETURN_IF_ERROR(answer.status());
  CO_ASSIGN_OR_RETURN(const auto reply, ParseMessage<wire::StatusReply>(*answer));
  co_return ClusterStatus{.cluster = ClusterId{reply.cluster()},
                          .map = FromWire(reply.map()),
                          .mounts = reply.mounts(),
                          .inodes = reply.inodes(),
                          .pending_file_deletions = reply.pending_file_deletions(),
                          .pending_shard_deletions = reply.pending_shard_deletions(),
                          .metadata_redundancy = reply.metadata_redundancy()};
}

}  // namespace

Task<absl::StatusOr<ClusterStatus>> FetchClusterStatus(Transport& transport,
                                                       std::vector<Address> servers) {
  absl::StatusOr<ClusterStatus> status = absl::InvalidArgumentError("no metadata server was given");
  for (size_t i = 0; i < servers.size(); ++i) {
    const absl::Status before = status.status();
    status = co_await Ask(transport, servers[i]);
    if (status.ok()) break;
    if (i > 0) status = MoreTelling(before, status.status());
  }
  co_return status;
}

}  // namespace redfs
