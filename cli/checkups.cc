#include "cli/checkups.h"

#include <set>

#include "base/metrics.h"
#include "meta_client/cluster_status.h"

namespace redfs {
namespace {

int64_t Level(const char* gauge) { return Gauge::Snapshot().at(gauge); }

void DescribeCluster(const ClusterStatus& status, std::vector<Checkup::Sample>& samples) {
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
  checkup.samples.push_back({"meta_active", server.active() ? 1.0 : 0.0});
  if (!server.active()) co_return checkup;

  const std::unique_ptr<Transport> transport = Transport::Tcp(options, nullptr);
  std::vector<Address> servers = {server.address()};
  const auto status = co_await FetchClusterStatus(*transport, std::move(servers));
  co_await transport->Stop();
  if (status.ok()) {
    DescribeCluster(*status, checkup.samples);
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
