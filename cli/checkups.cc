#include "cli/checkups.h"

#include <numeric>
#include <set>

#include "base/metrics.h"
#include "cli/weak_points.h"
#include "meta_client/cluster_status.h"
#include "proto/upkeep.pb.h"
#include "recovery/meta_link.h"

namespace redfs {
namespace {

int64_t Level(const char* gauge) { return Gauge::Snapshot().at(gauge); }

struct Reports {
  ClusterStatus status;
  wire::UpkeepStatus upkeep;
  wire::RecoveryStatus recovery;
};

Task<absl::StatusOr<Reports>> FetchReports(Transport& transport, Address server) {
  const std::vector<Address> servers = {std::move(server)};
  Reports reports;
  CO_ASSIGN_OR_RETURN(reports.status, co_await FetchClusterStatus(transport, servers));
  CO_ASSIGN_OR_RETURN(const auto link, co_await recovery::MetaLink::Connect(transport, servers));
  CO_ASSIGN_OR_RETURN(reports.recovery, co_await link.Status());
  auto ask_upkeep = link.Ask<wire::UpkeepStatus>(wire::META_UPKEEP_STATUS, wire::Empty());
  CO_ASSIGN_OR_RETURN(reports.upkeep, co_await ask_upkeep);
  co_return reports;
}

void DescribeCluster(const Reports& reports, std::vector<Checkup::Sample>& samples) {
  const auto& [status, upkeep, recovery] = reports;
  std::map<std::string, std::string> labels;
  const auto add = [&](const char* name, uint64_t value) {
    samples.push_back({name, static_cast<double>(value), labels});
  };
  std::set<std::string> domains_up;
  for (const DeviceInfo& device : status.map.devices) {
    if (device.up) domains_up.insert(device.failure_domain);
  }
  add("cluster_failure_domains_up", domains_up.size());
  add("cluster_data_shards", status.map.geometry.k);
  add("cluster_parity_shards", status.map.geometry.m);
  add("cluster_mounts", status.mounts);
  add("cluster_inodes", status.inodes);
  add("cluster_pending_shard_deletions", status.pending_shard_deletions);
  add("cluster_metadata_has_one_copy", HasOneMetadataCopy(status) ? 1 : 0);
  add("cluster_degraded_groups",
      std::reduce(upkeep.groups_lacking().begin(), upkeep.groups_lacking().end()));
  add("cluster_unreadable_groups", upkeep.unreadable_groups());
  add("cluster_stuck_groups", upkeep.stuck_groups());
  add("cluster_deletions_held", recovery.has_hold() ? 1 : 0);
  add("cluster_backup_failed", recovery.backup_failure().empty() ? 0 : 1);
  add("cluster_backup_timestamp_seconds", recovery.backup().taken_at().seconds());
  for (const DeviceInfo& device : status.map.devices) {
    labels = {{"node", device.node},
              {"device", ToString(device.id)},
              {"failure_domain", device.failure_domain},
              {"class", device.device_class}};
    add("device_up", device.up ? 1 : 0);
    add("device_failed", device.failure.empty() ? 0 : 1);
    add("device_capacity_bytes", device.capacity_bytes);
    add("device_used_bytes", device.used_bytes);
    add("device_shards", device.shards);
  }
}

}  // namespace

Task<Checkup> ExamineMetaServer(const MetaServer& server, TransportOptions options) {
  Checkup checkup;
  if (!server.active()) co_return checkup;

  const std::unique_ptr<Transport> transport = Transport::Tcp(options, nullptr);
  auto fetch = FetchReports(*transport, server.address());
  const absl::StatusOr<Reports> reports = co_await fetch;
  co_await transport->Stop();
  if (reports.ok()) {
    DescribeCluster(*reports, checkup.samples);
  } else {
    // The cause can name a database, which is not for everybody to see.
    checkup.health = absl::UnavailableError("it does not serve; `redfs status` says why");
  }
  co_return checkup;
}

Task<Checkup> ExamineDataNode() {
  Checkup checkup;
  if (Level("store_failed_devices") > 0) {
    checkup.health = absl::DataLossError("a device has failed");
  } else if (Level("store_reporting") == 0) {
    checkup.health = absl::UnavailableError("no metadata server takes its reports");
  }
  co_return checkup;
}

Task<Checkup> ExamineMount() {
  Checkup checkup;
  if (Level("meta_client_attached") == 0) {
    checkup.health = absl::UnavailableError("it has lost the metadata server");
  }
  co_return checkup;
}

}  // namespace redfs
