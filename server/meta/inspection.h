// Lets `redfs fsck` and `redfs backup` read the stores' keys, as they are or as they were.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "base/sync.h"
#include "proto/recovery.pb.h"
#include "proto/store.pb.h"
#include "rpc/connection.h"
#include "server/meta/stores.h"

namespace redfs::meta {

class Inspection {
 public:
  Inspection(Stores& stores, std::function<bool(MountId)> is_live_writer)
      : stores_(stores), is_live_writer_(std::move(is_live_writer)) {}

  Task<> Stop();

  // The snapshot is dropped once its connection has closed, or has left it unread for long.
  Task<absl::StatusOr<wire::SnapshotOpened>> OpenSnapshot(std::shared_ptr<Connection> connection,
                                                          const wire::Empty& request);
  Task<absl::StatusOr<wire::Pairs>> Scan(std::shared_ptr<Connection> connection,
                                         const wire::ScanRequest& request);
  Task<absl::StatusOr<wire::WriterState>> CheckWriter(const wire::WriterState& request);

 private:
  struct Snapshot {
    Stores stores;
    Instant read_at = Clock::now();
  };

  void DropAbandoned();
  Task<> Watch();

  Stores& stores_;
  const std::function<bool(MountId)> is_live_writer_;
  std::map<std::shared_ptr<Connection>, Snapshot> snapshots_;
  TaskScope watcher_;
};

}  // namespace redfs::meta
