// The single points of failure that a cluster has by the way that it was put together.
#pragma once

#include <string>
#include <vector>

#include "cli/config.h"
#include "meta_client/cluster_status.h"

namespace redfs {

bool HasOneMetadataCopy(const ClusterStatus& status);

// A sentence for each.
std::vector<std::string> FindWeakPoints(const ClusterConfig& config, const ClusterStatus& status);

}  // namespace redfs
