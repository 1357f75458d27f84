// `redfs up --metadata`: keeps a one-machine cluster's metadata in PostgreSQL.
#pragma once

#include <string>

#include "cli/local_cluster.h"

namespace redfs {

// Refuses a malformed connection string, and takes it out of what `ps` shows.
absl::Status AcceptDatabaseArgument(const std::string& database);

// Writes it into the metadata server's configuration. Refuses if the metadata is elsewhere.
absl::Status UseDatabase(const LocalCluster& cluster, const std::string& database);

}  // namespace redfs
