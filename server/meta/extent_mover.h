// "Move extents": has a data node copy some extents of a file, and then repoints them.
#pragma once

#include <functional>
#include <random>

#include "base/random.h"
#include "proto/cluster_map.h"
#include "proto/policy.h"
#include "proto/reclaim.pb.h"
#include "server/meta/move_plan.h"
#include "server/meta/upkeep_context.h"

namespace redfs::meta {

class ExtentMover {
 public:
  // What the devices that a policy admits can take at present.
  struct Room {
    uint32_t k = 0;               // Of a new group; 0 if none can be made.
    uint64_t bytes = 0;           // Of file data, the reserve included.
    uint64_t reserved_bytes = 0;  // The part of that which writers cannot take.
    bool is_short = false;
  };

  // `on_orphans` is called when a move may have left shards that nothing records.
  ExtentMover(const UpkeepContext& context, Geometry geometry, std::function<void()> on_orphans)
      : context_(context), geometry_(geometry), on_orphans_(std::move(on_orphans)) {}

  Room RoomFor(const Policy& policy);
  // For the devices of any one class.
  bool IsShortOfSpace();
  size_t CountDomainsUp() const;

  // Returns how many bytes were repointed. An `urgent` move frees scarce space, and ranks as
  // repair.
  Task<absl::StatusOr<uint64_t>> Move(InodeId inode, const Policy& policy, const MovePlan& plan,
                                      bool urgent);

  // Whether moves are under way, so that a writer who finds no space should wait.
  bool reclaiming() const { return running_ > 0 || Clock::now() < reclaiming_until_; }

  void Describe(wire::ReclaimStatus& status) const;

 private:
  ClusterMap Map() const;
  Task<absl::StatusOr<uint64_t>> CopyAndRepoint(InodeId inode, const Policy& policy,
                                                const MovePlan& plan, UpkeepPriority priority);

  const UpkeepContext& context_;
  const Geometry geometry_;
  const std::function<void()> on_orphans_;
  std::mt19937_64 random_{RandomId()};
  size_t running_ = 0;
  Instant reclaiming_until_;
  uint64_t moves_ = 0;
  uint64_t moved_bytes_ = 0;
  absl::Status last_result_;
};

}  // namespace redfs::meta
