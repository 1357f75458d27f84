// A type for each kind of id, so that one cannot be passed for another.
#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

namespace redfs {

enum class ClusterId : uint64_t {};  // Random; stamped on every server's state.
enum class InodeId : uint64_t {};    // Never reused.
enum class DeviceId : uint64_t {};   // Random, drawn when the device is formatted.
enum class MountId : uint64_t {};  // One mount's lease; a fenced mount comes back under a new one.
enum class Epoch : uint64_t {};    // Rises with each grant of a file's write delegation.
enum class DataVersion : uint64_t {};  // Rises with each change to a file's bytes or layout.

inline constexpr InodeId kRootInode{1};

template <typename Id>
  requires std::is_enum_v<Id>
constexpr auto Raw(Id id) {
  return static_cast<std::underlying_type_t<Id>>(id);
}

// A random value that the maker drew when it started, and its own counter: these never repeat.
template <typename Tag>
struct WideId {
  uint64_t origin = 0;
  uint64_t serial = 0;

  friend auto operator<=>(const WideId&, const WideId&) = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const WideId& id) {
    return Hash::combine(std::move(hash), id.origin, id.serial);
  }
};

using GroupId = WideId<struct GroupTag>;
using ShardId = WideId<struct ShardTag>;

std::string ToString(GroupId id);
std::string ToString(ShardId id);
std::string ToString(DeviceId id);

}  // namespace redfs
