// Chooses among the ways from this host's NICs to a peer's.
#pragma once

#include <netinet/in.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace redfs {

// An IPv4 or IPv6 address, and a port.
union IpEndpoint {
  static IpEndpoint Of(const sockaddr& address);
  std::string host() const;

  sockaddr_in6 v6{};
  sockaddr_in v4;
  sockaddr any;
};

struct RdmaPath {
  IpEndpoint local;
  IpEndpoint remote;
  // Whether each NIC is on the NUMA node of the thread that would use it.
  bool local_is_near = false;
  bool remote_is_near = false;
};

// Whether the calling thread runs on that NUMA node now.
bool RunsOnNumaNode(int node);

// This host's addresses that lead to `remote`: the routing table's choice, and those in its subnet.
std::vector<IpEndpoint> SourcesFor(const IpEndpoint& remote);

// Best first. Equals are shuffled by `seed`, which spreads connections over the NICs.
void RankPaths(std::vector<RdmaPath>& paths, uint64_t seed);

// Drops the first path, which has failed, and moves those that share a NIC with it to the back.
void DropFailedPath(std::vector<RdmaPath>& paths);

}  // namespace redfs
