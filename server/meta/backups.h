// Backs the metadata up to the data nodes, on a schedule and on demand, and drops old backups.
#pragma once

#include <functional>
#include <string>

#include "server/meta/backup_shards.h"
#include "server/meta/dead_shards.h"
#include "server/meta/guard.h"
#include "server/meta/meta_server.h"

namespace redfs::meta {

class Backups {
 public:
  using MapSource = std::function<wire::ClusterMap()>;

  Backups(const MetaOptions& options, Stores& stores, Guard& guard, DeadShards& dead_shards,
          MapSource map)
      : options_(options),
        stores_(stores),
        guard_(guard),
        dead_shards_(dead_shards),
        map_(std::move(map)) {}

  Task<absl::Status> Load();
  void Start();
  // Fails the backup that is being taken.
  void Interrupt() { interrupted_ = true; }
  Task<> Stop() { return tasks_.Stop(); }

  // Refused while the guard holds: a backup of wrong metadata would displace the right ones.
  Task<absl::StatusOr<wire::BackupRecord>> BackUp(const wire::Empty& request);
  Task<absl::StatusOr<wire::RecoveryStatus>> Status(const wire::Empty& request);

 private:
  Task<> FollowSchedule();
  bool IsDue() const;
  Task<absl::StatusOr<ClusterMap>> Map() const;
  Task<absl::Status> Take(StoreClient& store);
  Task<absl::StatusOr<wire::BackupRecord>> Write(StoreClient& store, uint64_t id);
  Task<absl::Status> Drop(const StoredBackup& backup);

  const MetaOptions& options_;
  Stores& stores_;
  Guard& guard_;
  DeadShards& dead_shards_;
  const MapSource map_;

  wire::BackupRecord latest_;
  std::optional<uint64_t> changes_in_latest_;  // Unknown for one from an earlier run.
  Instant due_at_;
  Instant rest_until_;
  std::string failure_;
  Mutex taking_;
  bool interrupted_ = false;
  TaskScope tasks_;
};

}  // namespace redfs::meta
