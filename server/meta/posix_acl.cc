#include "server/meta/posix_acl.h"

#include <linux/posix_acl.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace redfs::meta {
namespace {

static_assert(std::endian::native == std::endian::little, "entries are copied as they are");

constexpr std::string_view kHeader("\2\0\0\0", 4);

}  // namespace

absl::StatusOr<PosixAcl> PosixAcl::Parse(std::string_view bytes) {
  PosixAcl acl;
  if (bytes.empty() || bytes == kHeader) return acl;
  absl::Status malformed = ErrnoError(EINVAL, "not a POSIX ACL");
  if (!bytes.starts_with(kHeader) || bytes.size() % sizeof(Entry) != kHeader.size()) {
    return malformed;
  }
  bytes.remove_prefix(kHeader.size());
  acl.entries_.resize(bytes.size() / sizeof(Entry));
  std::memcpy(acl.entries_.data(), bytes.data(), bytes.size());

  const int named = acl.Count(ACL_USER) + acl.Count(ACL_GROUP);
  const int masks = acl.Count(ACL_MASK);
  if (acl.Count(ACL_USER_OBJ) != 1 || acl.Count(ACL_GROUP_OBJ) != 1 || acl.Count(ACL_OTHER) != 1 ||
      masks > 1 || (named > 0 && masks == 0) || std::ssize(acl.entries_) != 3 + named + masks) {
    return malformed;
  }
  return acl;
}

std::string PosixAcl::Serialize() const {
  return std::string(kHeader).append(reinterpret_cast<const char*>(entries_.data()),
                                     entries_.size() * sizeof(Entry));
}

bool PosixAcl::IsExtended() const { return entries_.size() > 3; }

uint32_t PosixAcl::Permissions() const {
  uint32_t permissions = 0;
  for (const Entry& entry : entries_) {
    const int shift = ShiftOf(entry);
    if (shift >= 0) permissions |= (entry.permissions & 7U) << shift;
  }
  return permissions;
}

void PosixAcl::SetPermissions(uint32_t permissions) {
  for (Entry& entry : entries_) {
    const int shift = ShiftOf(entry);
    if (shift >= 0) entry.permissions = permissions >> shift & 7U;
  }
}

int PosixAcl::ShiftOf(const Entry& entry) const {
  if (entry.tag == ACL_USER_OBJ) return 6;
  if (entry.tag == (IsExtended() ? ACL_MASK : ACL_GROUP_OBJ)) return 3;
  return entry.tag == ACL_OTHER ? 0 : -1;
}

int PosixAcl::Count(uint16_t tag) const {
  return static_cast<int>(std::ranges::count(entries_, tag, &Entry::tag));
}

}  // namespace redfs::meta
