// The devices of a cluster, as the metadata service last heard of them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/group.h"
#include "proto/ids.h"

namespace redfs {

// The file system under a device that is a file.
struct HostDisk {
  uint64_t id = 0;           // The same for all devices on it; 0 if there is none.
  uint64_t free_bytes = 0;   // What they may still take from it, together.
  uint64_t spare_bytes = 0;  // What this device has taken and does not use.
};

struct DeviceInfo {
  DeviceId id{};
  std::string node;     // The name of the data node that serves it.
  uint32_t lane = 0;    // Which of that node's network threads is nearest to it.
  std::string address;  // That thread's HOST:PORT.
  std::vector<std::string> rdma_addresses;
  std::vector<std::string> node_disks;  // The hardware under all of that node's devices.
  std::string failure_domain;
  std::string device_class;
  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;
  uint64_t shards = 0;
  bool up = false;
  std::string failure;    // Why it takes no more writes. Empty for a sound device.
  bool draining = false;  // Its shards are being moved off, and it gets no new ones.
  HostDisk host_disk;
};

// A device that a group names and the map does not is gone for good.
struct ClusterMap {
  Geometry geometry;  // For new groups.
  std::vector<DeviceInfo> devices;
  bool reclaiming = false;  // Space is short, and more is being freed.
};

}  // namespace redfs
