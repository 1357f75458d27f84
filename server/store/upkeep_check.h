// Reads shards and checks their checksums, for scrub and to confirm readers' reports.
#pragma once

#include "proto/upkeep.pb.h"
#include "server/store/upkeep_worker.h"

namespace redfs::store {

Task<absl::StatusOr<wire::CheckReply>> CheckShards(UpkeepTools tools,
                                                   const wire::CheckRequest& request);

// Whether a read's failure is the shard's own, and not that of the way to it.
inline bool MeansDamage(const absl::Status& status) {
  return !status.ok() && !absl::IsUnavailable(status) && !absl::IsCancelled(status) &&
         !absl::IsDeadlineExceeded(status);
}

}  // namespace redfs::store
