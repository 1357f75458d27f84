// The real metadata server, data nodes and file systems on one loop, with simulated disks, network
// and time.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "layout/file_system.h"
#include "server/meta/meta_server.h"
#include "server/store/store_server.h"
#include "tests/simulation/metadata_disk.h"
#include "tests/simulation/network.h"
#include "tests/store/simulation.h"

namespace redfs::simulation {

// Its hosts are "meta", "mount", and "node0" and so on.
class Cluster {
 public:
  static constexpr auto kMeta = "meta";
  static constexpr auto kMount = "mount";
  static std::string NodeName(size_t node) { return fmt::format("node{}", node); }

  struct Shape {
    size_t nodes = 6;
    uint32_t unit = kMaxUnitBytes;
  };

  Cluster(uint64_t seed, Shape shape);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  // Replaces the file system with a new one, which has nothing cached.
  FileSystem& Mount();
  // Returns an error if written data was lost. REQUIRES: no handle outlives the next Mount().
  absl::Status Unmount();
  FileSystem& fs() { return *mount_; }

  // From this instant nothing reaches a disk or another host. May be called from an observer.
  void CutPower();
  bool has_power() const { return powered_; }
  // Starts the servers from what their disks have kept.
  void RestorePower();

  // Restarts a node with a new, empty device.
  void Wipe(size_t node);

  size_t size() const { return nodes_.size(); }
  Network& network() { return network_; }
  MetadataDisk& metadata_disk() { return metadata_disk_; }
  store::SimulatedMachine& machine(size_t node) { return *nodes_[node].machine; }
  DeviceId device(size_t node) const { return nodes_[node].device; }
  ClusterMap Map();

  // Told of each step that a node's device or index is about to take.
  std::function<void(size_t node, store::SimulatedMachine::Step)> on_node_step = [](auto, auto) {};

 private:
  struct Node {
    DeviceId device{};
    std::unique_ptr<store::SimulatedMachine> machine;
    std::unique_ptr<StoreServer> server;
  };

  void NewMachine(size_t node);
  void StartNode(size_t node);
  void StartServers();
  void StopServers();

  const Shape shape_;
  Dice dice_;
  Network network_;
  MetadataDisk metadata_disk_;
  bool powered_ = true;
  std::unique_ptr<MetaServer> meta_;
  std::vector<Node> nodes_;
  std::unique_ptr<FileSystem> mount_;
  bool mounted_ = false;
};

}  // namespace redfs::simulation
