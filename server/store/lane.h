// One of a data node's network threads: a port, a buffer pool, and the calls that arrive there.
//
// Clients send a device's calls to the lane that the cluster map names for it, whose pool is on the
// device's NUMA node. If the lane's thread also owns the device, a call runs to completion there;
// otherwise it is handed to the owner, with its buffer.
#pragma once

#include <memory>
#include <string>

#include "rpc/transport.h"
#include "server/store/fence_list.h"
#include "server/store/foreground_meter.h"
#include "server/store/hosted_device.h"
#include "server/store/store_server.h"

namespace redfs::store {

// But for its accessors, it belongs to the loop on which Listen() runs.
class Lane final : private Service {
 public:
  // What a node's lanes share. All of it must outlive them.
  struct Shared {
    const StoreOptions& options;
    const HostedDevices& devices;
    const FenceList& fenced;
    ForegroundMeter& foreground;
  };

  Lane(Shared shared, std::unique_ptr<BufferPool> pool) : node_(shared), pool_(std::move(pool)) {}

  absl::Status Listen(const Address& address);

  // Must be awaited before destruction.
  Task<> Stop();

  BufferPool& pool() const { return *pool_; }
  const Address& address() const { return address_; }

 private:
  Task<absl::StatusOr<Reply>> Handle(Request request) override;
  Task<absl::StatusOr<Reply>> Append(Request request);
  Task<absl::StatusOr<Reply>> Read(std::string message);
  Task<absl::StatusOr<Reply>> List(std::string message);
  absl::StatusOr<const HostedDevice*> Find(DeviceId id) const;

  const Shared node_;
  const std::unique_ptr<BufferPool> pool_;
  std::unique_ptr<Transport> transport_;
  Address address_;
};

}  // namespace redfs::store
