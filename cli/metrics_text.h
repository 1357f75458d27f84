// The process's metrics in Prometheus's text format.
#pragma once

#include <string>

#include "cli/metrics_endpoint.h"

namespace redfs {

// Thread-safe.
std::string MetricsText(const std::string& role, const Checkup& checkup);

}  // namespace redfs
