// What `redfs status` and its relatives say about protection, repair, scrub and moving shards.
#pragma once

#include <string>
#include <vector>

#include "cli/json.h"
#include "proto/upkeep.pb.h"

namespace redfs {

// Whether every group is known to have all of its shards.
bool IsProtected(const wire::UpkeepStatus& status);

JsonObject UpkeepAsJson(const wire::UpkeepStatus& status);
JsonObject ScrubAsJson(const wire::ScrubTotals& totals);

// Whole lines, each of which starts with a label ten columns wide.
std::string UpkeepAsText(const wire::UpkeepStatus& status);
std::string ScrubAsText(const wire::ScrubTotals& totals);

std::vector<std::string> UpkeepProblems(const wire::UpkeepStatus& status);

}  // namespace redfs
