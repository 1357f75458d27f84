// The part of `redfs status` that is about compaction and the sweep for orphans.
#pragma once

#include <string>

#include "cli/json.h"
#include "proto/reclaim.pb.h"

namespace redfs {

JsonObject ReclaimAsJson(const wire::ReclaimStatus& status);

// Whole lines, and none if there is nothing to say.
std::string ReclaimAsText(const wire::ReclaimStatus& status);

}  // namespace redfs
