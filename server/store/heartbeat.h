// A node's reports to the metadata service, and the orders that come back.
#pragma once

#include <memory>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/sync.h"
#include "proto/store.pb.h"
#include "server/store/fence_list.h"
#include "server/store/foreground_meter.h"
#include "server/store/hosted_device.h"
#include "server/store/store_server.h"
#include "server/store/witness_file.h"

namespace redfs::store {

// Belongs to one loop.
class Heartbeat {
 public:
  // All three must outlive it.
  Heartbeat(const StoreOptions& options, Transport& transport, const HostedDevices& devices)
      : options_(options), transport_(transport), devices_(devices) {}

  // Reports, until Stop(), that the node's lanes listen on `addresses`. `upkeep` answers the
  // metadata server's calls.
  void Start(std::vector<Address> addresses, Service& upkeep);

  // Must be awaited before destruction.
  Task<> Stop();

  const FenceList& fenced() const { return fenced_; }
  ForegroundMeter& foreground() { return foreground_; }
  WitnessFile& witness() { return witness_; }

 private:
  Task<> Run();
  Task<absl::Status> Beat(Address server);
  Task<wire::Heartbeat> Report();
  void StartDeleting(const wire::HeartbeatReply& orders);
  Task<> DeleteShards(DeviceId device, std::vector<wire::ShardOnDevice> orders);

  const StoreOptions& options_;
  Transport& transport_;
  const HostedDevices& devices_;
  std::vector<Address> addresses_;
  std::vector<std::string> disks_;
  Service* upkeep_ = nullptr;
  ForegroundMeter foreground_;
  std::shared_ptr<Connection> connection_;
  FenceList fenced_;
  WitnessFile witness_;
  std::vector<wire::ShardOnDevice> deleted_;  // Not reported yet.
  absl::flat_hash_set<DeviceId> deleting_;
  bool stopping_ = false;
  Condition wake_;
  TaskScope tasks_;
};

}  // namespace redfs::store
