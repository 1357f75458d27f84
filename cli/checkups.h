// What each kind of process tells its metrics endpoint.
#pragma once

#include "cli/metrics_endpoint.h"
#include "server/meta/meta_server.h"

namespace redfs {

// If `server` is active, calls it as any client would, and describes the cluster.
Task<Checkup> ExamineMetaServer(const MetaServer& server, TransportOptions options);

Task<Checkup> ExamineDataNode();
Task<Checkup> ExamineMount();

}  // namespace redfs
