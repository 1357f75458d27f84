// Spreads the calls that any metadata server can answer over all of them.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/sync.h"
#include "rpc/transport.h"

namespace redfs::meta_client {

class StandbyCalls {
 public:
  // Each mount picks one of the servers, at random, and keeps to it.
  StandbyCalls(Transport& transport, const std::vector<Address>& servers);

  // Empty if the active server should be asked: because it is the one that was picked, or because
  // that one has failed, or has recently. Takes at most a second.
  Task<std::optional<std::string>> Ask(const Address& active, MethodId method, std::string message);

  // REQUIRES: the transport has stopped.
  Task<> Stop() { return tasks_.Stop(); }

 private:
  Task<> Connect();

  Transport& transport_;
  std::optional<Address> picked_;
  std::shared_ptr<Connection> connection_;
  Instant next_attempt_;
  TaskScope tasks_;
};

}  // namespace redfs::meta_client
