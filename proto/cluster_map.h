// The devices of a cluster, as the metadata service last heard of them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/group.h"
#include "proto/ids.h"

namespace redfs {

struct DeviceInfo {
  DeviceId id{};
  std::string node;     // The name of the data node that serves it.
  std::string address;  // That node's HOST:PORT.
  std::string failure_domain;
  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;
  uint64_t shards = 0;
  bool up = false;
};

// A device that a group names and the map does not is gone for good.
struct ClusterMap {
  Geometry geometry;  // For new groups.
  std::vector<DeviceInfo> devices;
};

}  // namespace redfs
