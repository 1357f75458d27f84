// The rules for names in a directory, which mounts and the metadata server share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/status.h"

namespace redfs {

inline constexpr size_t kMaxNameBytes = 255;
inline constexpr uint64_t kFirstCookie = 3;

// ENAMETOOLONG or EINVAL for what cannot be a directory entry.
absl::Status CheckName(std::string_view name);

// Directories are stored and listed in the order of this hash: 64-bit FNV-1a, shifted right by one
// and raised to kFirstCookie.
uint64_t NameCookie(std::string_view name);

}  // namespace redfs
