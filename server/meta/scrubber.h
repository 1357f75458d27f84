// Has data nodes check shards: all of them on a schedule or on demand, and those that readers
// complain of. What is damaged is recorded for the repairer.
#pragma once

#include <set>
#include <span>

#include "proto/upkeep.pb.h"
#include "server/meta/group_index.h"
#include "server/meta/shard_mover.h"

namespace redfs::meta {

class Scrubber {
 public:
  // With a zero `period`, rounds run only on demand. A scheduled round waits for a device that is
  // out of reach for `patience`, and then goes on without it.
  Scrubber(const UpkeepContext& context, ShardMover& mover, Duration period, Duration patience)
      : context_(context), mover_(mover), period_(period), patience_(patience) {}

  // Takes up the round that the last run left.
  Task<absl::Status> Load();
  void Start() { tasks_.Spawn(Run()); }
  Task<> Stop();

  // Starts a round from the beginning, in place of any that is in progress. Returns its number.
  Task<absl::StatusOr<uint64_t>> StartRound(bool on_demand);

  // Has the shard's node read the range, and believes only what that finds.
  Task<absl::Status> Confirm(const wire::DamageReport& report);

  void Report(wire::UpkeepStatus& status) const;

 private:
  Task<> Run();
  bool IsRoundDue() const;
  bool IsOver(uint64_t round) const { return tasks_.stopping() || record_.wanted_round() != round; }
  Task<> RunRound();
  Task<> ScrubDevice(DeviceId device, uint64_t round);
  Task<absl::Status> ScrubSome(DeviceId device, uint64_t round);
  Task<absl::Status> CheckGroups(std::span<const IndexEntry> entries, uint64_t round);
  Task<absl::Status> ConfirmRange(InodeId inode, GroupId id, wire::ShardRange range);
  Task<absl::Status> Store();

  const UpkeepContext& context_;
  ShardMover& mover_;
  const Duration period_;
  const Duration patience_;
  wire::ScrubRecord record_;
  Mutex storing_;
  bool on_demand_ = false;
  std::set<ShardLocation> confirming_;
  uint64_t confirmed_ = 0;
  uint64_t refuted_ = 0;
  Condition wake_;
  TaskScope tasks_;
};

}  // namespace redfs::meta
