#include "cli/hosts.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/check.h"
#include "base/fd.h"
#include "cli/values.h"

namespace redfs {

std::string HostName() {
  utsname names = {};
  REDFS_CHECK(uname(&names) == 0);
  return names.nodename;
}

absl::StatusOr<Address> ParseHost(const std::string& text, uint16_t default_port) {
  const std::string host = Trimmed(text);
  const bool has_port =
      host.starts_with('[') ? !host.ends_with(']') : std::ranges::count(host, ':') == 1;
  std::string whole = host;
  if (!has_port && host.starts_with('[')) {
    whole = fmt::format("{}:{}", host, default_port);
  } else if (!has_port) {
    whole = Address{host, default_port}.ToString();
  }
  absl::StatusOr<Address> address = Address::Parse(whole);
  if (!address.ok() || address->host.find_first_of("/@") != std::string::npos) {
    return BadInput("'{}' is not an address: write HOST, HOST:PORT or [IPV6]:PORT", text);
  }
  return address;
}

bool IsLoopback(const std::string& host) {
  in_addr number = {};
  if (inet_pton(AF_INET, host.c_str(), &number) == 1) {
    return ntohl(number.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  return host == "::1" || host == "localhost";
}

absl::StatusOr<Address> TryToListen(const Address& address) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found)) {
    return BadInput("{}", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  const Fd probe(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1;
  if (!probe.valid() || setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) != 0 ||
      bind(probe.get(), found->ai_addr, found->ai_addrlen) != 0) {
    return ErrnoError(errno);
  }
  std::array<char, NI_MAXHOST> host = {};
  getnameinfo(found->ai_addr, found->ai_addrlen, host.data(), host.size(), nullptr, 0,
              NI_NUMERICHOST);
  return Address{host.data(), address.port};
}

absl::Status CheckOwnHost(const std::string& host) {
  const absl::StatusOr<Address> numeric = TryToListen({host, 0});
  if (!numeric.ok()) {
    return BadInput("{} is not an address of this machine ({})", host, numeric.status());
  }
  if (IsLoopback(numeric->host) && !IsLoopback(host)) {
    return absl::FailedPreconditionError(fmt::format(
        "{} is {} here, which no other machine can reach; take that line out of /etc/hosts", host,
        numeric->host));
  }
  return absl::OkStatus();
}

}  // namespace redfs
