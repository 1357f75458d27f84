// Names the moments at which the power can go, by watching a cluster's calls and disks.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "tests/simulation/cluster.h"

namespace redfs::simulation {

struct Stage {
  std::string activity;  // Such as "append" or "repair, commit".
  std::string moment;    // Such as "before the device flush".

  bool is_part_of(std::string_view family) const { return activity.starts_with(family); }

  friend auto operator<=>(const Stage&, const Stage&) = default;
};

// Every stage that a test should cut at.
const std::vector<Stage>& AllStages();

// Calls `reached` at each stage, which may cut the power. A step of a disk belongs to every
// activity that waits for that disk.
class StageWatcher {
 public:
  explicit StageWatcher(std::function<void(const Stage&)> reached) : reached_(std::move(reached)) {}

  // REQUIRES: the cluster is destroyed before this.
  void Watch(Cluster& cluster);

 private:
  void OnCall(const Network::Exchange& call, Network::Moment moment);
  void OnHeartbeat(const Network::Exchange& call, Network::Moment moment);
  void OnNodeStep(size_t node, store::SimulatedMachine::Step step);
  void OnMetadataStep(MetadataDisk::Step step, const MetadataDisk::Batch& batch);
  std::string ActivityOf(const Network::Exchange& call);

  const std::function<void(const Stage&)> reached_;
  std::map<std::string, std::multiset<std::string>> serving_;  // Activities, by host.
  std::map<const Network::Exchange*, std::string> activities_;
  std::set<ShardId> redos_;
  std::set<std::string> releasing_;  // Nodes that have been told to delete a redo.
  std::string last_job_;
};

}  // namespace redfs::simulation
