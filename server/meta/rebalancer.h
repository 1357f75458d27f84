// Gives each device that joins the cluster its share of the stored shards.
//
// Nothing else starts a rebalancing: placement favours free space, which evens out the rest.
#pragma once

#include <map>
#include <set>

#include "server/meta/repairer.h"

namespace redfs::meta {

class Rebalancer {
 public:
  Rebalancer(const UpkeepContext& context, ShardMover& mover, Repairer& repairer)
      : context_(context), mover_(mover), repairer_(repairer) {}

  Task<absl::Status> Load();
  void Start() { tasks_.Spawn(Run()); }
  Task<> Stop() { return tasks_.Stop(); }

  // Hears each heartbeat before the node table does. A device that joins a cluster with no data
  // is owed nothing, however soon data follows.
  Task<absl::Status> NoteFounders(const wire::Heartbeat& heartbeat);

  void Report(wire::UpkeepStatus& status);

 private:
  // How far each sound device is above its share, which is negative below it.
  using Excess = std::map<DeviceId, int64_t>;

  Task<> Run();
  std::set<DeviceId> TakeSettled(const DeviceStates& devices);
  std::vector<DeviceId> Newcomers(const DeviceStates& devices) const;
  Task<absl::Status> Settle(std::vector<DeviceId> newcomers);
  Task<absl::Status> Fill(std::shared_ptr<const DeviceStates> devices,
                          std::vector<DeviceId> newcomers);
  Task<absl::Status> Relieve(DeviceId source, const DeviceStates& devices,
                             const std::vector<DeviceId>& newcomers, TaskScope& jobs);
  std::optional<ShardMove> Plan(const IndexEntry& entry, const DeviceStates& devices,
                                const std::vector<DeviceId>& newcomers);
  Task<> Move(ShardMove move, UpkeepGate::Turn turn);
  Task<absl::Status> Store(std::set<DeviceId> settled);

  const UpkeepContext& context_;
  ShardMover& mover_;
  Repairer& repairer_;
  std::set<DeviceId> settled_;   // Those that have had their share. Stored.
  std::set<DeviceId> founders_;  // Those that are yet to be added to it.
  Excess excess_;                // During a pass, with the moves that have begun counted as done.
  absl::Status failure_;         // Of a move in this pass.
  TaskScope tasks_;
};

}  // namespace redfs::meta
