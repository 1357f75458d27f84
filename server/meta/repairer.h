// Replaces the shards that are lost, damaged or on a draining device, least protected groups first.
//
// It stores nothing of its own: what is left to do follows from the groups, the devices and the
// records of damage. One task surveys those, and another works through what the survey found, with
// a walk for each degree of urgency.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "proto/upkeep.pb.h"
#include "server/meta/shard_mover.h"
#include "server/meta/troubled_groups.h"

namespace redfs::meta {

class Repairer {
 public:
  Repairer(const UpkeepContext& context, ShardMover& mover) : context_(context), mover_(mover) {}

  void Start();
  Task<> Stop();

  // Whether the latest survey is current, and nothing that it found can be worked on.
  bool idle();

  void Report(wire::UpkeepStatus& status);

 private:
  using CountBySpare = std::map<int, uint64_t>;

  struct Survey {
    std::shared_ptr<const DeviceStates> devices;  // Null before the first.
    uint64_t damage_notes = 0;
    Instant began_at;
    std::vector<uint64_t> lacking;  // As in UpkeepStatus.
    uint64_t unreadable = 0;
    uint64_t waiting = 0;
    CountBySpare due;
    std::map<std::string, uint64_t> draining;  // Groups, by node.

    void Add(const TroubledGroup& troubled);
    uint64_t due_groups() const;
  };

  // One attempt at every group that is due.
  struct Round {
    uint64_t done = 0;
    CountBySpare left;  // Those that failed, or are being closed.
    uint64_t stuck = 0;
    absl::Status cause;
  };

  // Whether the latest survey has seen all that is known of devices and damage.
  bool IsCurrent();
  Task<> KeepSurveying();
  Task<absl::StatusOr<Survey>> TakeSurvey();
  void Publish(Survey survey);

  Task<> KeepWorking();
  Task<> AwaitSurvey();
  Task<absl::Status> WorkOn(int spare, Round& round, TaskScope& jobs);
  bool IsOvertaken(int spare, const Round& round) const;
  Task<> Begin(TroubledGroup troubled, Round& round, TaskScope& jobs);
  Task<absl::StatusOr<Group>> Plan(const TroubledGroup& troubled);
  Task<> Replace(ShardMove move, int spare, UpkeepGate::Turn turn, Round& round);
  Task<> Close(InodeId inode, bool may_fence);

  const UpkeepContext& context_;
  ShardMover& mover_;
  Survey survey_;
  uint64_t surveys_begun_ = 0;
  uint64_t surveys_done_ = 0;
  uint64_t surveys_wanted_ = 1;
  Round last_round_;
  bool retry_now_ = false;  // Something has happened that may let stuck groups be repaired.
  std::set<InodeId> closing_;
  Condition wake_;
  TaskScope tasks_;
};

}  // namespace redfs::meta
