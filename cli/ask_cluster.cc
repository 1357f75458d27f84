#include "cli/ask_cluster.h"

#include "base/sync.h"
#include "cli/values.h"
#include "proto/standby.h"

namespace redfs {
namespace {

std::string Remedy(const ClusterConfig& config, const absl::Status& error) {
  if (absl::IsUnauthenticated(error)) {
    return fmt::format("The key in {} is not this cluster's; copy the right one from its servers.",
                       config.key_file);
  }
  if (absl::IsFailedPrecondition(error)) return "Run the same version of redfs everywhere.";
  if (IsStandingBy(error)) return "If this lasts, check that they can reach PostgreSQL.";
  if (!config.local) return "Check the address, and that `redfs meta` is running there.";
  const std::string directory = config.source.substr(0, config.source.rfind('/'));
  return "If the cluster is not running, start it with: redfs up " + ShellQuote(directory);
}

}  // namespace

Task<absl::StatusOr<ClusterStatus>> AskCluster(const ClusterConfig& config,
                                               const TransportOptions& options,
                                               Duration takeover_wait) {
  Backoff backoff(takeover_wait);
  const std::unique_ptr<Transport> transport = Transport::Tcp(options, nullptr);
  absl::StatusOr<ClusterStatus> answer =
      co_await FetchClusterStatus(*transport, config.metadata_servers);
  while (IsStandingBy(answer.status())) {
    const bool again = co_await backoff.Pause();
    if (!again) break;
    answer = co_await FetchClusterStatus(*transport, config.metadata_servers);
  }
  co_await transport->Stop();
  if (!answer.ok()) {
    co_return absl::Status(answer.status().code(),
                           fmt::format("cannot use the metadata server: {}\n{}", answer.status(),
                                       Remedy(config, answer.status())));
  }
  if (config.id && answer->cluster != *config.id) {
    co_return BadInput("{} serves cluster {:016x}, not {:016x}; check the address and the id in {}",
                       JoinAddresses(config.metadata_servers), Raw(answer->cluster),
                       Raw(*config.id), config.source);
  }
  co_return answer;
}

}  // namespace redfs
