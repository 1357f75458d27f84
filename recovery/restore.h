// Fills a stopped metadata server's empty stores from a backup, whichever back end they are in.
#pragma once

#include <cstdint>

#include "server/meta/backup_format.h"
#include "server/meta/meta_server.h"
#include "store_client/node_directory.h"

namespace redfs::recovery {

// Reads all of it. Fails unless it is whole, this cluster's, and of a format that this program has.
Task<absl::StatusOr<wire::BackupHeader>> VerifyBackup(meta::BackupSource& source,
                                                      ClusterId cluster);

struct Restored {
  uint64_t inodes = 0;
  uint64_t moved_shards = 0;
};

// Refuses stores that hold any file. The server will not start on stores in which this has begun
// and not ended, but it can be run on them again. Afterwards the guard holds, no mount from before
// can attach, and new inode numbers are well past `last_inode`. REQUIRES: the backup has been
// verified.
Task<absl::StatusOr<Restored>> Restore(const MetaOptions& options, meta::BackupSource& source,
                                       NodeDirectory& nodes, uint64_t last_inode);

}  // namespace redfs::recovery
