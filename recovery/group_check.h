// Checks one group against the devices as they are now.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/cluster_map.h"
#include "recovery/findings.h"
#include "store_client/store_client.h"

namespace redfs::recovery {

struct GroupFault {
  ProblemKind kind{};
  std::string detail;
};

struct GroupVerdict {
  std::vector<GroupFault> faults;
  uint64_t verified_bytes = 0;
};

// A failure domain that holds two of the group's columns, or two replicas of its redo.
std::optional<std::string> SharedDomain(const Group& group, const ClusterMap& map);

// With `read_data`, also reads every byte, and checks the checksums, the parity and that the redo's
// replicas agree. That takes up to 6 MiB of memory.
Task<GroupVerdict> CheckGroup(StoreClient& store, Group group, bool read_data);

}  // namespace redfs::recovery
