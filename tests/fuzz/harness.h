// Calls a server's handlers directly. The server gets no network, so an address in a fuzzed message
// leads nowhere.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/loop.h"
#include "base/sync.h"
#include "rpc/transport.h"

namespace redfs::fuzz {

inline const Address kMetaAddress = {"meta", 1};

Loop& FuzzLoop();

// Stands for the transports of one server.
class Harness {
 public:
  Harness();
  Harness(const Harness&) = delete;
  Harness& operator=(const Harness&) = delete;
  ~Harness();

  const std::string& directory() const { return directory_; }
  TransportOptions transport();

  // What the server listens with, and what it serves on its connection to kMetaAddress.
  Service* listener = nullptr;
  Service* behind_heartbeats = nullptr;
  std::string last_call;  // The message that the server last sent to any peer.

  // Waits a moment for the answer. A request that takes longer runs on, until the server stops.
  Task<std::optional<absl::StatusOr<Reply>>> Send(Service& service, MethodId method,
                                                  std::string message, Buffer payload = {});
  // Ends the connection that the requests came on. The next one starts another.
  void HangUp();

  // Every method that `service` has, so that new ones are fuzzed without being listed here.
  Task<std::vector<MethodId>> FindMethods(Service& service);

 private:
  class NoNetwork;

  std::string directory_;
  std::shared_ptr<Connection> connection_;
  TaskScope requests_;
};

}  // namespace redfs::fuzz
