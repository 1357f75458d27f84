// A RedStore data node: serves shards from its devices, and reports to the metadata service.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task.h"
#include "proto/ids.h"
#include "rpc/transport.h"

namespace redfs {

struct DeviceOptions {
  std::string path;             // A block device, or a file that is created and grows as it fills.
  uint64_t capacity_bytes = 0;  // For a block device, 0 means all of it.
  std::string device_class;     // A name that directories' policies can ask for.
};

struct StoreOptions {
  ClusterId cluster{};
  std::string name;
  std::string failure_domain;
  std::string state_directory;  // Holds the index.
  std::vector<DeviceOptions> devices;
  Address listen;
  std::vector<Address> metadata_servers;  // With none, the node sends no heartbeats.
  TransportOptions transport;
  uint64_t memory_bytes = 256 * kMiB;  // At least 128 MiB, and 32 MiB for each device.
};

class StoreServer {
 public:
  // Opens or formats the devices, replays the deferred writes, and serves on the current loop.
  // Refuses, untouched, a device or an index that is not blank and not this node's.
  static Task<absl::StatusOr<std::unique_ptr<StoreServer>>> Start(StoreOptions options);

  virtual ~StoreServer() = default;

  virtual const Address& address() const = 0;

  // Must be awaited before destruction.
  virtual Task<> Stop() = 0;
};

}  // namespace redfs
