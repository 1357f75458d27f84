// A device as the rest of its node sees it: a store and the loop that owns it, or a failure.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/threads.h"
#include "server/store/shard_store.h"

namespace redfs::store {

// Nothing here changes while the node serves, so any thread may look.
struct HostedDevice {
  // Runs one of `store`'s calls on its loop. Calls from one thread start in their order.
  template <typename T>
  Task<T> Run(Task<T> call) const {
    return RunOn(*loop, std::move(call));
  }

  std::string path;
  std::string device_class;
  uint32_t lane = 0;
  Loop* loop = nullptr;
  std::unique_ptr<ShardStore> store;  // Null if the device could not be opened,
  absl::Status failure;               // for this reason.
};

using HostedDevices = std::map<DeviceId, HostedDevice>;

}  // namespace redfs::store
