// A transport in memory, whose messages can be delayed and whose connections can be cut.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "rpc/transport.h"
#include "tests/simulation/world.h"

namespace redfs::simulation {

// Joins hosts, which are known by the names in their addresses. It must outlive their transports.
class Network {
 public:
  enum class Moment : uint8_t {
    kArrived,    // The server is about to handle the request.
    kHandled,    // It has made the reply.
    kDelivered,  // The caller is about to get the reply.
  };

  struct Exchange {
    std::string caller;
    std::string server;
    MethodId method = 0;
    std::string request;
    std::string reply;  // From kHandled on.
  };

  explicit Network(uint64_t seed) : dice_(seed) {}

  // Options that make the transports of a process on this host.
  TransportOptions OptionsFor(const std::string& host);

  // Ends the connections between two hosts, and refuses new ones. An empty name is every host.
  void Cut(const std::string& host, const std::string& other = "");
  void Mend(const std::string& host, const std::string& other = "");

  // Extra time that each request to a host takes to be served.
  std::map<std::string, Duration> slowness;
  // Unless zero, one message in this many ends its connection instead of arriving.
  uint64_t reset_one_in = 0;
  // Told of every call. It may call Cut(). Each kArrived is followed by a kHandled.
  std::function<void(const Exchange&, Moment)> observer = [](const Exchange&, Moment) {};

 private:
  class End;
  class Port;

  struct Listener {
    Port* port = nullptr;
    Service* service = nullptr;
  };

  bool IsCut(const std::string& host, const std::string& other) const;
  Duration Latency();

  Dice dice_;
  const ClusterKey key_ = ClusterKey::Generate();
  std::map<std::string, Listener> listeners_;
  std::set<std::pair<std::string, std::string>> cuts_;
  std::map<uint64_t, End*> ends_;  // The open ones, oldest first.
  uint64_t last_end_ = 0;
};

}  // namespace redfs::simulation
