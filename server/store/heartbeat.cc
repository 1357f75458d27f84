#include "server/store/heartbeat.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <map>

#include "base/log.h"
#include "base/metrics.h"
#include "server/store/disks.h"

namespace redfs::store {
namespace {

constexpr Duration kPeriod = std::chrono::seconds(1);

// Doubles, but stays short: a server that has just taken over counts a node as down if it does not
// hear from it soon.
constexpr Duration kFirstRetryDelay = std::chrono::milliseconds(20);
constexpr Duration kLongestRetryDelay = std::chrono::milliseconds(200);

Gauge reporting("store_reporting");  // Whether the last heartbeat was answered.
Gauge failed_devices("store_failed_devices");

// Runs on the store's loop.
Task<absl::Status> Describe(const ShardStore& store, wire::DeviceReport& report) {
  report.set_capacity_bytes(store.capacity_bytes());
  report.set_used_bytes(store.used_bytes());
  report.set_shards(store.shards());
  if (const HostDisk disk = store.host_disk(); disk.id != 0) {
    report.mutable_host_disk()->set_id(disk.id);
    report.mutable_host_disk()->set_free_bytes(disk.free_bytes);
    report.mutable_host_disk()->set_spare_bytes(disk.spare_bytes);
  }
  report.set_failure(std::string(store.failure().message()));
  co_return absl::OkStatus();
}

}  // namespace

void Heartbeat::Start(std::vector<Address> addresses, Service& upkeep) {
  upkeep_ = &upkeep;
  for (const DeviceOptions& device : options_.devices) {
    std::ranges::copy(DisksUnder(device.path), std::back_inserter(disks_));
  }
  addresses_ = std::move(addresses);
  for (Address& address : addresses_) {
    if (address.host != "0.0.0.0" && address.host != "::") continue;  // Nobody can connect to that.
    std::array<char, HOST_NAME_MAX + 1> name{};
    REDFS_CHECK(gethostname(name.data(), name.size()) == 0);
    address.host = name.data();
  }
  if (!options_.metadata_servers.empty()) tasks_.Spawn(Run());
}

Task<> Heartbeat::Stop() {
  stopping_ = true;
  wake_.NotifyAll();
  if (connection_) connection_->Close();
  co_await tasks_.Join();
  co_await witness_.Stop();
}

Task<> Heartbeat::Run() {
  const std::vector<Address>& servers = options_.metadata_servers;
  size_t server = 0;
  Duration retry_delay = kFirstRetryDelay;
  absl::flat_hash_set<absl::StatusCode> logged;  // Since the last success.
  while (!stopping_) {
    Task<absl::Status> beat = Beat(servers[server]);
    const absl::Status status = co_await beat;
    if (stopping_) break;
    reporting.Set(status.ok() ? 1 : 0);
    if (status.ok()) {
      if (!logged.empty()) LogInfo("reporting to metadata server {}", servers[server].ToString());
      logged.clear();
      retry_delay = kFirstRetryDelay;
      if (deleted_.empty()) co_await wake_.WaitFor(kPeriod);
      continue;
    }
    if (logged.insert(status.code()).second) {
      LogWarning("cannot report to metadata server {}: {}; still trying",
                 servers[server].ToString(), status);
    }
    if (connection_) std::exchange(connection_, nullptr)->Close();
    server = (server + 1) % servers.size();
    co_await wake_.WaitFor(retry_delay);
    retry_delay = std::min(2 * retry_delay, kLongestRetryDelay);
  }
}

Task<absl::Status> Heartbeat::Beat(Address server) {
  if (!connection_) {
    auto connect = transport_.Connect(std::move(server), upkeep_);
    CO_ASSIGN_OR_RETURN(connection_, co_await connect);
    if (stopping_) co_return absl::OkStatus();
  }
  const wire::Heartbeat report = co_await Report();
  if (stopping_) co_return absl::OkStatus();
  failed_devices.Set(std::ranges::count_if(report.devices(), [](const wire::DeviceReport& device) {
    return !device.failure().empty();
  }));
  auto call = connection_->Call(wire::NODE_HEARTBEAT, report.SerializeAsString(), nullptr);
  CO_ASSIGN_OR_RETURN(const std::string answer, co_await call);
  CO_ASSIGN_OR_RETURN(auto orders, ParseMessage<wire::HeartbeatReply>(answer));
  deleted_.erase(deleted_.begin(), deleted_.begin() + report.deleted_size());

  witness_.Set(orders.witness());
  absl::flat_hash_set<MountId> fenced;
  for (const uint64_t mount : orders.fenced_mounts()) fenced.insert(MountId{mount});
  fenced_.Replace(std::move(fenced));
  if (!stopping_) StartDeleting(orders);
  co_return absl::OkStatus();
}

Task<wire::Heartbeat> Heartbeat::Report() {
  wire::Heartbeat report;
  report.set_cluster(Raw(options_.cluster));
  report.set_node(options_.name);
  report.set_address(addresses_.front().ToString());
  for (const std::string& host : options_.transport.rdma_hosts) report.add_rdma_addresses(host);
  for (const std::string& disk : disks_) report.add_disks(disk);
  report.set_failure_domain(options_.failure_domain);
  witness_.AddTo(report);
  report.set_foreground_bytes(foreground_.Take());
  std::vector<Task<absl::Status>> descriptions;
  for (const auto& [id, device] : devices_) {
    wire::DeviceReport& entry = *report.add_devices();
    entry.set_id(Raw(id));
    entry.set_device_class(device.device_class);
    entry.set_failure(std::string(device.failure.message()));
    if (device.lane != 0) {
      entry.mutable_lane()->set_number(device.lane);
      entry.mutable_lane()->set_address(addresses_[device.lane].ToString());
    }
    if (device.store) descriptions.push_back(device.Run(Describe(*device.store, entry)));
  }
  // Before the devices are asked, so that their figures show these deletions.
  for (const wire::ShardOnDevice& shard : deleted_) *report.add_deleted() = shard;
  (co_await AllOf(std::move(descriptions))).IgnoreError();
  co_return report;
}

// Each device deletes beside the heartbeats and the other devices, so as to delay neither. Orders
// that are skipped now come again.
void Heartbeat::StartDeleting(const wire::HeartbeatReply& orders) {
  std::map<DeviceId, std::vector<wire::ShardOnDevice>> by_device;
  for (const wire::ShardOnDevice& order : orders.delete_shards()) {
    by_device[DeviceId{order.device()}].push_back(order);
  }
  for (const wire::ShardOnDevice& done : deleted_) by_device.erase(DeviceId{done.device()});
  for (auto& [id, shards] : by_device) {
    const auto device = devices_.find(id);
    if (device != devices_.end() && device->second.store && deleting_.insert(id).second) {
      tasks_.Spawn(DeleteShards(id, std::move(shards)));
    }
  }
}

Task<> Heartbeat::DeleteShards(DeviceId device, std::vector<wire::ShardOnDevice> orders) {
  std::vector<ShardId> shards;
  for (const wire::ShardOnDevice& order : orders) {
    shards.push_back({order.shard_origin(), order.shard_serial()});
  }
  const HostedDevice& hosted = devices_.at(device);
  Task<absl::Status> deletion = hosted.Run(hosted.store->Delete(std::move(shards)));
  const absl::Status status = co_await deletion;
  deleting_.erase(device);
  if (!status.ok()) co_return;  // They will be ordered again.
  deleted_.insert(deleted_.end(), orders.begin(), orders.end());
  wake_.NotifyAll();
}

}  // namespace redfs::store
