// Where a server listens.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"

namespace redfs {

struct Address {
  std::string host;  // A name, or an IPv4 or IPv6 address.
  uint16_t port = 0;

  // Parses HOST:PORT or [IPV6]:PORT.
  static absl::StatusOr<Address> Parse(std::string_view text);
  std::string ToString() const;

  friend bool operator==(const Address&, const Address&) = default;
};

}  // namespace redfs
