// POSIX access control lists, in the form that Linux gives them as extended attributes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace redfs::meta {

inline constexpr std::string_view kAccessAclName = "system.posix_acl_access";
inline constexpr std::string_view kDefaultAclName = "system.posix_acl_default";

class PosixAcl {
 public:
  // EINVAL unless it is empty or has one entry each for the owner, the group and others, and a mask
  // if it names anybody else.
  static absl::StatusOr<PosixAcl> Parse(std::string_view bytes);
  std::string Serialize() const;

  bool empty() const { return entries_.empty(); }

  // Whether it says more than a mode can.
  bool IsExtended() const;

  // The nine permission bits that stand for it in a mode.
  uint32_t Permissions() const;
  void SetPermissions(uint32_t permissions);

 private:
  struct Entry {
    uint16_t tag;
    uint16_t permissions;
    uint32_t id;
  };

  // Where the entry's bits are in a mode, or -1 if they are not.
  int ShiftOf(const Entry& entry) const;
  int Count(uint16_t tag) const;

  std::vector<Entry> entries_;
};

}  // namespace redfs::meta
