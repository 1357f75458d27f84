// An inode's attributes, and a change to them.
#pragma once

#include <cstdint>
#include <optional>

#include "base/units.h"
#include "proto/ids.h"

namespace redfs {

struct Attributes {
  InodeId inode{};
  uint32_t mode = 0;  // Type and permissions, as in st_mode.
  uint32_t uid = 0;
  uint32_t gid = 0;
  uint32_t links = 0;
  uint64_t rdev = 0;
  uint64_t size = 0;
  uint64_t data_bytes = 0;  // The size less the holes.
  Timestamp atime;
  Timestamp mtime;
  Timestamp ctime;
  DataVersion data_version{};  // Of a regular file.
};

// Any change also sets ctime.
struct AttributeChange {
  std::optional<uint32_t> permissions;  // The low 12 bits of the mode.
  std::optional<uint32_t> uid;
  std::optional<uint32_t> gid;
  std::optional<Timestamp> atime;
  std::optional<Timestamp> mtime;
};

}  // namespace redfs
