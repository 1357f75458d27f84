// A RedStore data node: serves shards from its devices, and reports to the metadata service.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task.h"
#include "proto/ids.h"
#include "rpc/transport.h"

namespace redfs {

namespace store {
struct AttachedDevice;
}

struct DeviceOptions {
  // A block device, an NVMe namespace's /dev/ngXnY, or a file that is made and grows as it fills.
  std::string path;
  uint64_t capacity_bytes = 0;   // Except for a file, 0 means all of it.
  std::string device_class;      // A name that directories' policies can ask for.
  std::optional<int> numa_node;  // In place of what the kernel says.
};

enum class Threading : uint8_t {
  kRunToCompletion,  // The network threads own the devices.
  kSplit,            // Each device has a thread of its own, to which they hand its calls.
};

struct StoreOptions {
  static constexpr uint64_t kDefaultMemoryPerDeviceBytes = 256 * kMiB;

  ClusterId cluster{};
  std::string name;
  std::string failure_domain;
  std::string state_directory;  // Holds the index.
  std::vector<DeviceOptions> devices;
  Address listen;
  std::vector<Address> metadata_servers;  // With none, the node sends no heartbeats.
  TransportOptions transport;
  // At least 128 MiB for each thread, and 32 MiB for each device. 0 stands for the default.
  uint64_t memory_bytes = 0;

  // Network threads, at most one for each device. They take `listen`'s port and the next ones.
  uint32_t threads = 1;
  Threading threading = Threading::kRunToCompletion;
  std::vector<int> cpus;  // If any, each thread is pinned to one of them.

  std::optional<uint64_t> deferred_limit_bytes;  // In place of ShardStoreOptions'.

  // If set, gives the devices in place of `devices` and `state_directory`: for tests.
  std::function<std::vector<store::AttachedDevice>()> attach;
};

class StoreServer {
 public:
  // Opens or formats the devices, replays the deferred writes, and serves: on the current loop, if
  // the options ask for no more than that. Refuses, untouched, a device or an index that is not
  // blank and not this node's. A device that has failed is left out and reported, unless all have.
  static Task<absl::StatusOr<std::unique_ptr<StoreServer>>> Start(StoreOptions options);

  virtual ~StoreServer() = default;

  virtual const Address& address() const = 0;

  // Must be awaited before destruction.
  virtual Task<> Stop() = 0;
};

}  // namespace redfs
