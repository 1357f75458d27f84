// Opens the stores that the options name, and checks whose they are.
#pragma once

#include <memory>

#include "proto/records.pb.h"
#include "server/meta/backend.h"
#include "server/meta/meta_server.h"

namespace redfs::meta {

wire::IdentityRecord NewIdentity(ClusterId cluster);

// Parses an IdentityRecord, and refuses another format or cluster.
absl::StatusOr<wire::IdentityRecord> CheckIdentity(const std::string& stored, ClusterId cluster);

// Refuses, untouched, another cluster's stores or a newer format; here or when a term begins.
absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(const MetaOptions& options);

// For work on the stores of a cluster whose metadata servers have stopped. Fails if one is active.
Task<absl::StatusOr<std::unique_ptr<Term>>> OpenStoresAlone(MetaOptions options);

// Checks the identity, or gives empty stores a new one and a root directory.
Task<absl::StatusOr<wire::IdentityRecord>> IdentifyOrFormat(Stores& stores, ClusterId cluster);

// For stores that have lost changes: the guard then shuts out every mount from before, and holds
// deletions back.
Task<absl::Status> ForgetRuns(Stores& stores);

}  // namespace redfs::meta
