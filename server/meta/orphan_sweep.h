// Finds what writers have left on the devices and no commit has recorded.
//
// It lists each device's shards. One that no group names is deleted, but only if its writer was
// found unable to commit it *before* the file's groups were read. Groups that such a writer left
// open are closed, and one whose shards go on past its end is handed to compaction.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "proto/cluster_map.h"
#include "proto/reclaim.pb.h"
#include "rpc/transport.h"
#include "server/meta/upkeep_context.h"
#include "store_client/shard_list.h"

namespace redfs::meta {

class OrphanSweep {
 public:
  // Sweeps `delay` after a start, a node's return or a Request(), and every `period` unless it is
  // 0.
  OrphanSweep(const UpkeepContext& context, const TransportOptions& transport, Duration period,
              Duration delay);

  void Start() { tasks_.Spawn(Run()); }
  Task<> Stop();

  void Request() { due_at_ = std::min(due_at_, Clock::now() + delay_); }

  void Describe(wire::ReclaimStatus& status) const;

 private:
  // What a file's groups say about some shards of one device.
  struct Findings {
    std::vector<ListedShard> unnamed;
    std::vector<ListedShard> in_open_groups;
    std::set<GroupId> overhanging;  // Closed, with a shard that is too long.
  };

  Task<> Run();
  std::vector<DeviceInfo> NoteDevicesUp();
  Task<> Sweep(std::vector<DeviceInfo> devices);
  Task<absl::Status> SweepDevice(const DeviceInfo& device);
  Task<absl::Status> SweepPages(DeviceId device, Connection& node);
  Task<absl::Status> SweepFile(DeviceId device, InodeId inode, std::vector<ListedShard> shards);
  Task<absl::StatusOr<Findings>> LookUp(DeviceId device, InodeId inode,
                                        const std::vector<ListedShard>& shards);
  bool MayCommit(const ListedShard& shard) const;

  const UpkeepContext& context_;
  const std::unique_ptr<Transport> transport_;
  const Duration period_;
  const Duration delay_;
  Instant due_at_;
  std::set<DeviceId> up_;
  wire::ReclaimStatus status_;
  TaskScope tasks_;
};

}  // namespace redfs::meta
