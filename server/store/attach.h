// Finds out whose a node's devices are, formats the blank ones, and pairs each with its index.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/store/device.h"
#include "server/store/index.h"
#include "server/store/store_server.h"

namespace redfs::store {

struct AttachedDevice {
  DeviceId id{};
  std::string path;
  std::unique_ptr<Device> device;
  std::unique_ptr<Index> index;
  absl::Status failure;  // If it is not OK, there is no device or index.
  std::string device_class;
  std::optional<int> numa_node;
};

// Whether an error in opening a device is the device's or its index's own. The others are mistakes
// in the configuration or the set-up, which stop the node so that they get noticed.
bool IsDeviceFault(const absl::Status& error);

// Blocks. Writes to nothing unless every device is blank, this cluster's or faulty, and every index
// is this cluster's. Each index gets `index_memory_bytes`.
Task<absl::StatusOr<std::vector<AttachedDevice>>> AttachDevices(const StoreOptions& options,
                                                                uint64_t index_memory_bytes);

}  // namespace redfs::store
