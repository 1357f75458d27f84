// The PostgreSQL back end: which databases hold the metadata, and whose term it is.
#pragma once

#include <memory>

#include "server/meta/backend.h"
#include "server/meta/meta_server.h"

namespace redfs::meta::postgres {

// Connects only when it is first used. Empty databases get their tables if this server has never
// served, or if it is `replacing` the metadata.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const MetaOptions& options, bool replacing);

}  // namespace redfs::meta::postgres
