// Makes new shards for a group: by copying where the old one can be read, else from k others.
#pragma once

#include "proto/upkeep.pb.h"
#include "server/store/upkeep_worker.h"

namespace redfs::store {

// Every byte that it reads is checked first. It works page by page where it must, so any number of
// shards may be corrupt as long as no page is in more than m of them.
Task<absl::StatusOr<wire::RebuildReply>> RebuildShards(UpkeepTools tools,
                                                       const wire::RebuildRequest& request);

}  // namespace redfs::store
