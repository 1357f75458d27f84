// Finds out whose a node's devices are, formats the blank ones, and pairs each with its index.
#pragma once

#include <memory>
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
};

// Blocks. Writes to nothing unless every device is blank or this cluster's with its index at hand,
// and every index is this cluster's. Each index gets `index_memory_bytes`.
Task<absl::StatusOr<std::vector<AttachedDevice>>> AttachDevices(const StoreOptions& options,
                                                                uint64_t index_memory_bytes);

}  // namespace redfs::store
