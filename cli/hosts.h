// This machine's name and addresses. The calls may block on a name server.
#pragma once

#include <cstdint>
#include <string>

#include "base/status.h"
#include "rpc/address.h"

namespace redfs {

std::string HostName();

// HOST:PORT or [IPV6]:PORT, or a host alone, which gets `default_port`.
absl::StatusOr<Address> ParseHost(const std::string& text, uint16_t default_port);

// Whether `host` says by its very text that it is loopback.
bool IsLoopback(const std::string& host);

// Binds to `address` for a moment, and returns it with its host as a number. The error has an errno
// unless the name does not resolve.
absl::StatusOr<Address> TryToListen(const Address& address);

// An error unless `host` is this machine, in a way that other machines can reach if it is not
// IsLoopback(). Debian's installer maps a machine's own name to 127.0.1.1.
absl::Status CheckOwnHost(const std::string& host);

}  // namespace redfs
