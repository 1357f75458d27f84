// All that the metadata server holds and does during one term.
#pragma once

#include <memory>

#include "proto/records.pb.h"
#include "rpc/connection.h"
#include "server/meta/meta_server.h"
#include "server/meta/stores.h"

namespace redfs::meta {

class ActiveServer : public Service {
 public:
  // The options and the stores must outlive it.
  static std::unique_ptr<ActiveServer> Create(const MetaOptions& options, Stores& stores,
                                              const wire::IdentityRecord& identity);

  // Reads what the last term left, and starts the background work. Requests may come after this.
  virtual Task<absl::Status> Start() = 0;

  // Closes every connection that has made a request, and waits for the requests and the background
  // work. Must be awaited before destruction, even if Start() failed.
  virtual Task<> Stop() = 0;
};

}  // namespace redfs::meta
