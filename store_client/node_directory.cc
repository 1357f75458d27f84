#include "store_client/node_directory.h"

#include "base/log.h"

namespace redfs {
namespace {

constexpr Duration kProbePeriod = std::chrono::milliseconds(250);
constexpr Duration kProbeGrace = std::chrono::milliseconds(500);
constexpr Duration kMapWait = std::chrono::milliseconds(500);

// A node that is alive and leaves a call unanswered has a disk that hangs. It would accept a new
// connection, so it is left alone for a while instead.
constexpr Duration kAnswerLimit = std::chrono::seconds(20);
constexpr Duration kQuarantine = std::chrono::seconds(60);

TransportOptions WithAnswerLimit(TransportOptions options) {
  options.answer_limit = std::min(options.answer_limit, kAnswerLimit);
  return options;
}

}  // namespace

NodeDirectory::NodeDirectory(const TransportOptions& options, MapSource source)
    : transport_(Transport::Create(WithAnswerLimit(options), nullptr)),
      source_(std::move(source)) {}

Task<> NodeDirectory::Stop() {
  scope_.Spawn(transport_->Stop());
  co_await scope_.Stop();
  // Connections must be destroyed on their own loop, which this object need not be.
  for (auto& [name, node] : nodes_) node.connection.reset();
}

void NodeDirectory::RefreshIfOlder(Duration age) {
  if (fetching_ || stopping() || Clock::now() - map_asked_at_ < age) return;
  scope_.Spawn(Fetch());
}

Task<bool> NodeDirectory::Refresh() {
  const Instant start = Clock::now();
  for (int attempt = 0; attempt < 2 && map_asked_at_ < start; ++attempt) {
    RefreshIfOlder(Duration::zero());
    if (fetching_) co_await fetched_.WaitFor(start + kMapWait - Clock::now());
  }
  co_return map_asked_at_ >= start;
}

Task<> NodeDirectory::Fetch() {
  fetching_ = true;
  const Instant asked_at = Clock::now();
  absl::StatusOr<ClusterMap> map = co_await source_();
  if (map.ok()) {
    map_ = *std::move(map);
    map_asked_at_ = asked_at;
    node_of_device_.clear();
    for (const DeviceInfo& device : map_.devices) {
      Node& node = nodes_[fmt::format("{}/{}", device.node, device.lane)];  // A connection each.
      // A node that has restarted deserves a fresh start.
      if (node.address != device.address || (device.up && !node.up)) node.failure = {};
      if (node.address != device.address) node.quarantined_until = {};
      node.name = device.node;
      node.address = device.address;
      node.up = device.up;
      node_of_device_[device.id] = &node;
      gone_.erase(device.id);
    }
  }
  fetching_ = false;
  fetched_.NotifyAll();
}

NodeDirectory::Node* NodeDirectory::Find(DeviceId device) {
  const auto found = node_of_device_.find(device);
  return found != node_of_device_.end() ? found->second : nullptr;
}

std::shared_ptr<Connection> NodeDirectory::Connected(DeviceId device) {
  const Node* node = Find(device);
  if (node == nullptr || !node->connection || node->connection->closed()) return nullptr;
  return node->connection;
}

Task<absl::StatusOr<std::shared_ptr<Connection>>> NodeDirectory::Connect(DeviceId device) {
  if (Find(device) == nullptr) {
    const bool current = co_await Refresh();
    if (Find(device) == nullptr) {
      if (!current) co_return absl::UnavailableError("the cluster map is out of reach");
      gone_.insert(device);
      co_return absl::NotFoundError(fmt::format("device {} is gone", ToString(device)));
    }
  }
  Node& node = *Find(device);
  if (!Connected(device) && !IsSuspect(device)) {
    StartDial(node);
    while (node.dialling) co_await node.dialled.Wait();
  }
  if (auto connection = Connected(device)) co_return connection;
  co_return absl::UnavailableError(fmt::format("data node {} is down", node.name));
}

Task<bool> NodeDirectory::AwaitDial(DeviceId device, Duration limit) {
  if (map_.devices.empty()) co_await Refresh();
  Node* node = Find(device);
  if (node == nullptr || Connected(device) || IsSuspect(device)) co_return true;
  StartDial(*node);
  co_await AwaitDialled(*node, limit);
  co_return !node->dialling;
}

Task<> NodeDirectory::AwaitProbe(DeviceId device) {
  Node* node = Find(device);
  if (node != nullptr && IsSuspect(device)) co_await AwaitDialled(*node, kProbeGrace);
}

Task<> NodeDirectory::AwaitDialled(Node& node, Duration limit) {
  const Duration left = node.dialled_at + limit - Clock::now();
  if (node.dialling && left > Duration::zero()) co_await node.dialled.WaitFor(left);
}

bool NodeDirectory::IsSuspect(DeviceId device) {
  Node* node = Find(device);
  if (node == nullptr) return gone_.contains(device);
  if ((node->up && node->failure.ok()) || Connected(device)) return false;
  if (Loop::Current().now() - node->dialled_at >= kProbePeriod) StartDial(*node);
  return true;
}

void NodeDirectory::ReportUnavailable(DeviceId device, const Connection& connection,
                                      const absl::Status& cause) {
  Node* node = Find(device);
  if (node == nullptr || node->connection.get() != &connection || stopping()) return;
  std::exchange(node->connection, nullptr)->Close();
  Suspect(*node, cause);
  if (ErrnoOf(cause) == ETIMEDOUT) node->quarantined_until = Clock::now() + kQuarantine;
  StartDial(*node);
}

void NodeDirectory::StartDial(Node& node) {
  if (node.dialling || stopping() || Clock::now() < node.quarantined_until) return;
  scope_.Spawn(Dial(node));
}

Task<> NodeDirectory::Dial(Node& node) {
  node.dialling = true;
  node.dialled_at = Clock::now();
  const std::string first_address = node.address;
  absl::Status status = co_await DialOnce(node);
  if (!status.ok()) {
    co_await Refresh();
    if (node.address != first_address) status = co_await DialOnce(node);
  }
  if (!status.ok()) {
    Suspect(node, status);
  } else if (!std::exchange(node.failure, {}).ok()) {
    LogInfo("data node {} answers again", node.name);
  }
  node.dialling = false;
  node.dialled.NotifyAll();
}

Task<absl::Status> NodeDirectory::DialOnce(Node& node) {
  if (stopping()) co_return absl::CancelledError("the mount is stopping");
  CO_ASSIGN_OR_RETURN(const Address address, Address::Parse(node.address));
  CO_ASSIGN_OR_RETURN(node.connection, co_await transport_->Connect(address, nullptr));
  co_return absl::OkStatus();
}

void NodeDirectory::Suspect(Node& node, const absl::Status& cause) {
  if (node.failure.ok() && !absl::IsCancelled(cause)) {
    LogWarning("data node {} is out of reach: {}", node.name, cause);
  }
  node.failure = cause;
}

}  // namespace redfs
