#include "rpc/address.h"

#include <charconv>

namespace redfs {

absl::StatusOr<Address> Address::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon != std::string_view::npos) {
    std::string_view host = text.substr(0, colon);
    const bool bracketed = host.starts_with('[') && host.ends_with(']');
    if (bracketed) host = host.substr(1, host.size() - 2);
    Address address{std::string(host)};
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data() + colon + 1, end, address.port);
    if (error == std::errc() && stop == end && !host.empty() &&
        host.find_first_of(bracketed ? " []" : " []:") == std::string_view::npos) {
      return address;
    }
  }
  return absl::InvalidArgumentError(
      fmt::format("`{}` is not an address: write HOST:PORT or [IPV6]:PORT", text));
}

std::string Address::ToString() const {
  if (host.find(':') != std::string::npos) return fmt::format("[{}]:{}", host, port);
  return fmt::format("{}:{}", host, port);
}

}  // namespace redfs
