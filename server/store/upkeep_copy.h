// Copies extents of a file into new groups: the data node's half of a move.
#pragma once

#include "proto/reclaim.pb.h"
#include "server/store/upkeep_worker.h"

namespace redfs::store {

// A failure to read or write is part of the reply, which then lists what there is to delete.
Task<absl::StatusOr<wire::CopyReply>> CopyExtents(UpkeepTools tools,
                                                  const wire::CopyRequest& request);

}  // namespace redfs::store
