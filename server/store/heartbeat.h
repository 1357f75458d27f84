// A node's reports to the metadata service, and the orders that come back.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/sync.h"
#include "proto/store.pb.h"
#include "server/store/foreground_meter.h"
#include "server/store/shard_store.h"
#include "server/store/store_server.h"

namespace redfs::store {

using ShardStores = std::map<DeviceId, std::unique_ptr<ShardStore>>;

// Belongs to one loop.
class Heartbeat {
 public:
  // All three must outlive it.
  Heartbeat(const StoreOptions& options, Transport& transport, const ShardStores& stores)
      : options_(options), transport_(transport), stores_(stores) {}

  // Reports, until Stop(), that the node listens on `address`. `upkeep` answers the metadata
  // server's calls.
  void Start(Address address, Service& upkeep);

  // Must be awaited before destruction.
  Task<> Stop();

  bool IsFenced(MountId mount) const { return fenced_.contains(mount); }
  ForegroundMeter& foreground() { return foreground_; }

 private:
  Task<> Run();
  Task<absl::Status> Beat(Address server);
  wire::Heartbeat Report();
  Task<> DeleteShards(wire::HeartbeatReply orders);

  const StoreOptions& options_;
  Transport& transport_;
  const ShardStores& stores_;
  Address address_;
  Service* upkeep_ = nullptr;
  ForegroundMeter foreground_;
  std::shared_ptr<Connection> connection_;
  absl::flat_hash_set<MountId> fenced_;
  std::vector<wire::ShardOnDevice> deleted_;  // Not reported yet.
  bool deleting_ = false;
  bool stopping_ = false;
  Condition wake_;
  TaskScope tasks_;
};

}  // namespace redfs::store
