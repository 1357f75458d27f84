// Makes RocksDB's log cheap to sync.
//
// Syncing a file that has grown also commits the file system's journal. So zeros are written ahead
// of the log's end, and most syncs only overwrite them. (RocksDB's own log recycling rules out the
// recovery mode that is safe after a power cut.)
#pragma once

#include <rocksdb/options.h>

#include <memory>

namespace redfs::meta {

// Changes `options`, which are then good for opening one database. The returned token must outlive
// that database.
[[nodiscard]] std::shared_ptr<void> UsePrewrittenLog(rocksdb::Options& options);

}  // namespace redfs::meta
