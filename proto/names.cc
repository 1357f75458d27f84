#include "proto/names.h"

#include <algorithm>

namespace redfs {

absl::Status CheckName(std::string_view name) {
  if (name.size() > kMaxNameBytes) return ErrnoError(ENAMETOOLONG);
  constexpr std::string_view kForbidden("/\0", 2);
  if (name.empty() || name == "." || name == ".." ||
      name.find_first_of(kForbidden) != std::string_view::npos) {
    return ErrnoError(EINVAL, "not a file name");
  }
  return absl::OkStatus();
}

uint64_t NameCookie(std::string_view name) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : name) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return std::max(hash >> 1, kFirstCookie);
}

}  // namespace redfs
