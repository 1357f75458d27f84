#include "rpc/rdma_path.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <random>

#include "base/fd.h"

namespace redfs {
namespace {

std::span<const std::byte> HostBytes(const IpEndpoint& endpoint) {
  if (endpoint.any.sa_family == AF_INET) return std::as_bytes(std::span(&endpoint.v4.sin_addr, 1));
  return std::as_bytes(std::span(&endpoint.v6.sin6_addr, 1));
}

bool SameHost(const IpEndpoint& a, const IpEndpoint& b) {
  return std::ranges::equal(HostBytes(a), HostBytes(b));
}

bool SameSubnet(const IpEndpoint& a, const IpEndpoint& b, const IpEndpoint& mask) {
  for (size_t i = 0; i < HostBytes(a).size(); ++i) {
    if (((HostBytes(a)[i] ^ HostBytes(b)[i]) & HostBytes(mask)[i]) != std::byte{}) return false;
  }
  return true;
}

}  // namespace

IpEndpoint IpEndpoint::Of(const sockaddr& address) {
  IpEndpoint endpoint;
  std::memcpy(&endpoint.v6, &address, address.sa_family == AF_INET ? sizeof v4 : sizeof v6);
  return endpoint;
}

std::string IpEndpoint::host() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(any.sa_family, HostBytes(*this).data(), text.data(), text.size());
  return text.data();
}

bool RunsOnNumaNode(int node) {
  unsigned current = 0;
  return getcpu(nullptr, &current) == 0 && static_cast<int>(current) == node;
}

std::vector<IpEndpoint> SourcesFor(const IpEndpoint& remote) {
  std::vector<IpEndpoint> sources;
  const sa_family_t family = remote.any.sa_family;

  // Connecting a datagram socket consults the routing table, and sends nothing.
  const Fd probe(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  IpEndpoint routed;
  socklen_t size = sizeof routed;
  if (connect(probe.get(), &remote.any, sizeof remote) == 0 &&
      getsockname(probe.get(), &routed.any, &size) == 0) {
    routed.v6.sin6_port = 0;  // In the same place in both families.
    sources.push_back(routed);
  }

  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return sources;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const ifaddrs* next = first; next != nullptr; next = next->ifa_next) {
    if (next->ifa_addr == nullptr || next->ifa_addr->sa_family != family) continue;
    const IpEndpoint own = IpEndpoint::Of(*next->ifa_addr);
    if (!SameHost(own, routed) && SameSubnet(own, remote, IpEndpoint::Of(*next->ifa_netmask))) {
      sources.push_back(own);
    }
  }
  return sources;
}

void RankPaths(std::vector<RdmaPath>& paths, uint64_t seed) {
  std::ranges::shuffle(paths, std::mt19937_64(seed));
  std::ranges::stable_sort(paths, std::greater(), [](const RdmaPath& path) {
    return std::pair(path.local_is_near, path.remote_is_near);
  });
}

void DropFailedPath(std::vector<RdmaPath>& paths) {
  const RdmaPath failed = paths.front();
  paths.erase(paths.begin());
  std::ranges::stable_sort(paths, std::less(), [&](const RdmaPath& path) {
    return int{SameHost(path.local, failed.local)} + int{SameHost(path.remote, failed.remote)};
  });
}

}  // namespace redfs
