// How both servers open RocksDB.
//
// Syncing a file that has grown also commits the host's journal. So zeros are written ahead of the
// write-ahead log's end, and most syncs only overwrite them. RocksDB's own log recycling would do
// the same, but rules out the recovery mode that is safe after a power cut.
#pragma once

#include <rocksdb/db.h>
#include <rocksdb/table.h>

#include <memory>
#include <string>
#include <string_view>

#include "base/status.h"

namespace redfs::rocks {

// `subject` names the database in the message. A full disk is ENOSPC, and damage is DataLoss.
absl::Status ToStatus(const rocksdb::Status& status, std::string_view subject);

// Options with `table`'s settings, Bloom filters, indexes and filters that count against the block
// cache, and no periodic work.
rocksdb::Options BaseOptions(rocksdb::BlockBasedTableOptions table);

// Opens a database with a prewritten log. After a power cut it holds a prefix of its writes.
// REQUIRES: every write goes through the log.
absl::StatusOr<std::shared_ptr<rocksdb::DB>> Open(rocksdb::Options options,
                                                  const std::string& directory,
                                                  std::string_view subject);

}  // namespace redfs::rocks
