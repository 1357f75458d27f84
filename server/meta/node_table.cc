#include "server/meta/node_table.h"

#include <algorithm>

#include "base/log.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

constexpr Duration kSilenceLimit = std::chrono::milliseconds(3500);  // Three missed heartbeats.
constexpr Duration kUsageStorePeriod = std::chrono::seconds(10);

// A node that serves this much between two heartbeats makes the cluster busy for a while.
constexpr uint64_t kBusyBytes = 1 * kMiB;
constexpr Duration kBusyLinger = std::chrono::milliseconds(1500);

wire::NodeRecord RecordOf(const wire::Heartbeat& heartbeat) {
  wire::NodeRecord record;
  record.set_name(heartbeat.node());
  record.set_address(heartbeat.address());
  record.set_failure_domain(heartbeat.failure_domain());
  *record.mutable_rdma_addresses() = heartbeat.rdma_addresses();
  *record.mutable_disks() = heartbeat.disks();
  for (const wire::DeviceReport& report : heartbeat.devices()) {
    wire::Device& device = *record.add_devices();
    device.set_id(report.id());
    device.set_capacity_bytes(report.capacity_bytes());
    device.set_used_bytes(report.used_bytes());
    device.set_shards(report.shards());
    device.set_device_class(report.device_class());
    device.set_failure(report.failure());
    *device.mutable_host_disk() = report.host_disk();
    if (report.has_lane()) *device.mutable_lane() = report.lane();
  }
  return record;
}

bool Lists(const wire::NodeRecord& record, uint64_t device) {
  return std::any_of(record.devices().begin(), record.devices().end(),
                     [device](const wire::Device& listed) { return listed.id() == device; });
}

bool DifferOnlyInUsage(const wire::NodeRecord& a, const wire::NodeRecord& b) {
  return a.address() == b.address() && a.failure_domain() == b.failure_domain() &&
         std::equal(a.devices().begin(), a.devices().end(), b.devices().begin(), b.devices().end(),
                    [](const wire::Device& x, const wire::Device& y) { return x.id() == y.id(); });
}

// Removes the devices that `owner` lists, and says whether there were any.
bool Cede(wire::NodeRecord& record, const wire::NodeRecord& owner) {
  auto& devices = *record.mutable_devices();
  const int before = devices.size();
  const auto moved = [&](const wire::Device& device) { return Lists(owner, device.id()); };
  devices.erase(std::remove_if(devices.begin(), devices.end(), moved), devices.end());
  return devices.size() != before;
}

}  // namespace

Task<absl::Status> NodeTable::Load() {
  CO_ASSIGN_OR_RETURN(const auto stored, co_await ScanOnce(store_, keys::AllNodes(), SIZE_MAX));
  for (const KeyValue& pair : stored) {
    CO_ASSIGN_OR_RETURN(const auto record, ParseRecord<wire::NodeRecord>(pair.value));
    nodes_[record.name()] = {.record = record, .up_until = Clock::now() + kSilenceLimit};
  }
  CO_ASSIGN_OR_RETURN(const auto drains, co_await ScanOnce(store_, keys::AllDrains(), SIZE_MAX));
  for (const KeyValue& pair : drains) draining_.emplace(pair.value, Clock::now());
  co_return absl::OkStatus();
}

Task<absl::Status> NodeTable::NoteHeartbeat(const wire::Heartbeat& heartbeat,
                                            std::shared_ptr<Connection> connection) {
  if (heartbeat.node().empty()) co_return absl::InvalidArgumentError("a data node needs a name");
  wire::NodeRecord record = RecordOf(heartbeat);
  const Instant now = Clock::now();
  Node& node = nodes_[record.name()];
  if (node.connection != nullptr && node.connection != connection && now < node.up_until &&
      node.record.address() != record.address()) {
    co_return absl::AlreadyExistsError(
        fmt::format("the data node at {} is already called {}; give each node a name of its own",
                    node.record.address(), record.name()));
  }

  if (heartbeat.foreground_bytes() >= kBusyBytes) busy_until_ = now + kBusyLinger;

  const bool moved = !DifferOnlyInUsage(node.record, record);
  const bool stale = now - node.stored_at > kUsageStorePeriod;
  std::vector<KeyValue> puts;
  std::vector<std::string> deletes;
  std::string value = record.SerializeAsString();
  if (moved || (stale && value != node.stored)) {
    puts.push_back({keys::Node(record.name()), value});
    for (const auto& other : nodes_) {
      wire::NodeRecord ceded = other.second.record;
      if (moved && other.first != record.name() && Cede(ceded, record)) {
        puts.push_back({keys::Node(other.first), ceded.SerializeAsString()});
      }
    }
    ++node.storing;
    const absl::Status written = co_await WriteOnce(store_, std::move(puts), std::move(deletes));
    --node.storing;
    CO_RETURN_IF_ERROR(written);
    node.stored = std::move(value);
    node.stored_at = now;
  }
  if (moved) {
    for (auto& other : nodes_) Cede(other.second.record, record);
  }
  node.record = std::move(record);
  node.reported_at = now;
  if (connection->closed()) co_return absl::OkStatus();
  if (node.connection != connection) {
    LogInfo("data node {} is up at {}", node.record.name(), node.record.address());
  }
  node.connection = std::move(connection);
  node.up_until = Clock::now() + kSilenceLimit;
  co_return absl::OkStatus();
}

void NodeTable::NoteClosed(const Connection& connection) {
  for (auto& [name, node] : nodes_) {
    if (node.connection.get() != &connection) continue;
    LogInfo("data node {} has disconnected", name);
    node.connection = nullptr;
    node.up_until = std::min(node.up_until, Clock::now());
  }
}

absl::Status NodeTable::CheckKnown(const std::string& name) const {
  if (nodes_.contains(name)) return absl::OkStatus();
  return absl::NotFoundError(
      fmt::format("no data node is called {}; `redfs status` lists their names", name));
}

Task<absl::Status> NodeTable::SetDraining(std::string name, bool draining) {
  CO_RETURN_IF_ERROR(CheckKnown(name));
  if (draining) {
    CO_RETURN_IF_ERROR(co_await PutOnce(store_, keys::Drain(name), name));
    draining_.emplace(name, Clock::now());
  } else {
    const std::vector<std::string> deletes = {keys::Drain(name)};
    CO_RETURN_IF_ERROR(co_await DeleteOnce(store_, deletes));
    draining_.erase(name);
  }
  LogInfo("data node {} is {} being drained", name, draining ? "now" : "no longer");
  co_return absl::OkStatus();
}

Task<absl::Status> NodeTable::Remove(std::string name) {
  CO_RETURN_IF_ERROR(CheckKnown(name));
  const Node& node = nodes_.at(name);
  if (Clock::now() < node.up_until || node.storing > 0) {
    co_return absl::FailedPreconditionError(
        fmt::format("{} is up; drain it and stop it before you remove it", name));
  }
  nodes_.erase(name);
  draining_.erase(name);
  LogInfo("data node {} is removed", name);
  const std::vector<std::string> deletes = {keys::Node(name), keys::Drain(name)};
  co_return co_await DeleteOnce(store_, deletes);
}

wire::ClusterMap NodeTable::Map() const {
  wire::ClusterMap map;
  for (const auto& [name, node] : nodes_) {
    wire::NodeStatus& status = *map.add_nodes();
    *status.mutable_node() = node.record;
    for (wire::Device& device : *status.mutable_node()->mutable_devices()) {
      device.set_draining(draining_.contains(name));
    }
    status.set_up(Clock::now() < node.up_until);
  }
  return map;
}

bool NodeTable::IsUsageNewerThan(Instant moment) const {
  return std::ranges::all_of(nodes_, [moment, now = Clock::now()](const auto& entry) {
    return entry.second.reported_at > moment || now >= entry.second.up_until;
  });
}

size_t NodeTable::device_count() const {
  size_t count = 0;
  for (const auto& [name, node] : nodes_) count += node.record.devices_size();
  return count;
}

const NodeTable::Node* NodeTable::Owner(DeviceId device) const {
  for (const auto& [name, node] : nodes_) {
    if (Lists(node.record, Raw(device))) return &node;
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<Connection>> NodeTable::ConnectionTo(DeviceId device) const {
  const Node* const node = Owner(device);
  if (node == nullptr) {
    return absl::NotFoundError(fmt::format("device {} is gone", ToString(device)));
  }
  if (node->connection == nullptr || Clock::now() >= node->up_until) {
    return absl::UnavailableError(fmt::format("data node {} is down", node->record.name()));
  }
  return node->connection;
}

}  // namespace redfs::meta
