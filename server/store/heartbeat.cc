#include "server/store/heartbeat.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "base/log.h"
#include "base/metrics.h"

namespace redfs::store {
namespace {

constexpr Duration kPeriod = std::chrono::seconds(1);

// Doubles up to the period, so that a server that is only starting is found at once.
constexpr Duration kFirstRetryDelay = std::chrono::milliseconds(20);

Gauge reporting("store_reporting");  // Whether the last heartbeat was answered.
Gauge failed_devices("store_failed_devices");

}  // namespace

void Heartbeat::Start(Address address, Service& upkeep) {
  upkeep_ = &upkeep;
  address_ = std::move(address);
  if (address_.host == "0.0.0.0" || address_.host == "::") {  // Nobody can connect to that.
    std::array<char, HOST_NAME_MAX + 1> name{};
    REDFS_CHECK(gethostname(name.data(), name.size()) == 0);
    address_.host = name.data();
  }
  if (!options_.metadata_servers.empty()) tasks_.Spawn(Run());
}

Task<> Heartbeat::Stop() {
  stopping_ = true;
  wake_.NotifyAll();
  if (connection_) connection_->Close();
  co_await tasks_.Join();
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
    retry_delay = std::min(2 * retry_delay, kPeriod);
  }
}

Task<absl::Status> Heartbeat::Beat(Address server) {
  if (!connection_) {
    auto connect = transport_.Connect(std::move(server), upkeep_);
    CO_ASSIGN_OR_RETURN(connection_, co_await connect);
    if (stopping_) co_return absl::OkStatus();
  }
  const wire::Heartbeat report = Report();
  failed_devices.Set(std::ranges::count_if(report.devices(), [](const wire::DeviceReport& device) {
    return !device.failure().empty();
  }));
  auto call = connection_->Call(wire::NODE_HEARTBEAT, report.SerializeAsString(), nullptr);
  CO_ASSIGN_OR_RETURN(const std::string answer, co_await call);
  CO_ASSIGN_OR_RETURN(auto orders, ParseMessage<wire::HeartbeatReply>(answer));
  deleted_.erase(deleted_.begin(), deleted_.begin() + report.deleted_size());

  fenced_.clear();
  for (const uint64_t mount : orders.fenced_mounts()) fenced_.insert(MountId{mount});
  // Deleting runs beside the heartbeats, so as not to delay them. Orders skipped now come again.
  if (orders.delete_shards_size() > 0 && !deleting_ && deleted_.empty() && !stopping_) {
    tasks_.Spawn(DeleteShards(std::move(orders)));
  }
  co_return absl::OkStatus();
}

wire::Heartbeat Heartbeat::Report() {
  wire::Heartbeat report;
  report.set_cluster(Raw(options_.cluster));
  report.set_node(options_.name);
  report.set_address(address_.ToString());
  report.set_failure_domain(options_.failure_domain);
  report.set_foreground_bytes(foreground_.Take());
  for (const auto& [id, store] : stores_) {
    wire::DeviceReport& device = *report.add_devices();
    device.set_id(Raw(id));
    device.set_capacity_bytes(store->capacity_bytes());
    device.set_used_bytes(store->used_bytes());
    device.set_shards(store->shards());
    device.set_device_class(store->device_class());
    if (!store->failure().ok()) device.set_failure(std::string(store->failure().message()));
  }
  for (const wire::ShardOnDevice& shard : deleted_) *report.add_deleted() = shard;
  return report;
}

Task<> Heartbeat::DeleteShards(wire::HeartbeatReply orders) {
  deleting_ = true;
  for (const auto& entry : stores_) {
    const uint64_t device = Raw(entry.first);
    std::vector<ShardId> shards;
    for (const wire::ShardOnDevice& order : orders.delete_shards()) {
      if (order.device() == device) shards.push_back({order.shard_origin(), order.shard_serial()});
    }
    Task<absl::Status> deletion = entry.second->Delete(std::move(shards));
    const absl::Status status = co_await deletion;
    if (!status.ok()) continue;  // They will be ordered again.
    for (const wire::ShardOnDevice& order : orders.delete_shards()) {
      if (order.device() == device) deleted_.push_back(order);
    }
  }
  deleting_ = false;
  if (!deleted_.empty()) wake_.NotifyAll();
}

}  // namespace redfs::store
