// A first call to a cluster, with errors that say what to do.
#pragma once

#include "base/status.h"
#include "base/task.h"
#include "cli/config.h"
#include "meta_client/cluster_status.h"

namespace redfs {

// Tries once, or for `takeover_wait` while only standbys answer. An error keeps its code:
// Unavailable if no metadata server is active.
Task<absl::StatusOr<ClusterStatus>> AskCluster(const ClusterConfig& config,
                                               const TransportOptions& options,
                                               Duration takeover_wait = {});

}  // namespace redfs
