// Directories that survive a power cut. The calls block.
#pragma once

#include <string>

#include "base/status.h"

namespace redfs {

// Makes a directory's entries durable.
absl::Status SyncDirectory(const std::string& path);

// Makes a file's or a directory's own entry durable, wherever symbolic links lead.
absl::Status SyncParentOf(const std::string& path);

// Durably makes a directory that only its owner may enter, and the missing ones above it. One that
// exists keeps its mode.
absl::Status MakeDirectory(const std::string& path);

}  // namespace redfs
