#include "tests/simulation/cluster.h"

#include "server/store/attach.h"
#include "tests/support/support.h"

namespace redfs::simulation {
namespace {

using testing::Await;
using testing::Must;

constexpr ClusterId kCluster{42};
constexpr uint16_t kPort = 1;
constexpr uint64_t kDeviceBytes = 512 * kMiB;

}  // namespace

Cluster::Cluster(uint64_t seed, Shape shape)
    : shape_(shape),
      dice_(seed),
      network_(dice_.Any()),
      metadata_disk_(dice_.Any()),
      nodes_(shape_.nodes) {
  testing::TestLoop();
  Reseed(seed);
  for (size_t node = 0; node < size(); ++node) NewMachine(node);
  StartServers();
  Mount();
}

Cluster::~Cluster() {
  on_node_step = [](auto, auto) {};
  metadata_disk_.on_step = [](auto, const auto&) {};
  network_.observer = [](const auto&, auto) {};
  Unmount().IgnoreError();
  mount_.reset();
  StopServers();
}

void Cluster::NewMachine(size_t node) {
  nodes_[node].device = DeviceId{dice_.Any()};
  nodes_[node].machine =
      std::make_unique<store::SimulatedMachine>(kDeviceBytes / kPageBytes, dice_.Any());
  machine(node).cuts_power = [this, node](store::SimulatedMachine::Step step) {
    if (powered_) on_node_step(node, step);
    return !powered_;
  };
}

void Cluster::StartNode(size_t node) {
  const std::string name = NodeName(node);
  StoreOptions options{.cluster = kCluster,
                       .name = name,
                       .failure_domain = name,
                       .listen = {name, kPort},
                       .metadata_servers = {{kMeta, kPort}},
                       .transport = network_.OptionsFor(name)};
  options.attach = [this, node] {
    std::vector<store::AttachedDevice> devices;
    devices.push_back({.id = device(node),
                       .path = NodeName(node),
                       .device = machine(node).NewDevice(),
                       .index = machine(node).NewIndex()});
    return devices;
  };
  nodes_[node].server = Must(Await(StoreServer::Start(std::move(options))));
}

void Cluster::StartServers() {
  MetaOptions options{.cluster = kCluster,
                      .listen = {kMeta, kPort},
                      .transport = network_.OptionsFor(kMeta),
                      .geometry = {.unit = shape_.unit},
                      .lease = std::chrono::seconds(2)};
  options.upkeep.compaction_delay = std::chrono::milliseconds(500);
  options.open_store = [this] { return metadata_disk_.Open(); };
  meta_ = Must(Await(MetaServer::Start(std::move(options))));
  for (size_t node = 0; node < size(); ++node) StartNode(node);
}

void Cluster::StopServers() {
  for (Node& node : nodes_) {
    if (node.server) Await(node.server->Stop());
    node.server.reset();
  }
  if (meta_) Await(meta_->Stop());
  meta_.reset();
}

FileSystem& Cluster::Mount() {
  Must(Unmount());
  mount_.reset();
  mount_ = Must(Await(FileSystem::Start({.metadata_servers = {{kMeta, kPort}},
                                         .transport = network_.OptionsFor(kMount),
                                         .memory_bytes = FileSystem::kMinMemoryBytes,
                                         .io_timeout = std::chrono::seconds(30),
                                         .threads = 1})));
  mounted_ = true;
  testing::AwaitCondition([this] {
    return std::ranges::count(Map().devices, true, &DeviceInfo::up) == std::ssize(nodes_);
  });
  return *mount_;
}

absl::Status Cluster::Unmount() {
  return std::exchange(mounted_, false) ? Await(mount_->Stop()) : absl::OkStatus();
}

void Cluster::CutPower() {
  powered_ = false;
  metadata_disk_.CutPower();
  network_.Cut(kMeta);
  for (size_t node = 0; node < size(); ++node) network_.Cut(NodeName(node));
}

void Cluster::RestorePower() {
  REDFS_CHECK(!powered_);
  StopServers();
  metadata_disk_.Restart();
  network_.Mend(kMeta);
  for (size_t node = 0; node < size(); ++node) {
    machine(node).Restart();
    network_.Mend(NodeName(node));
  }
  powered_ = true;
  StartServers();
}

void Cluster::Wipe(size_t node) {
  Await(nodes_[node].server->Stop());
  nodes_[node].server.reset();
  NewMachine(node);
  StartNode(node);
}

ClusterMap Cluster::Map() { return Must(Await(mount_->names().FetchClusterMap())); }

}  // namespace redfs::simulation
