// Where a file's new bytes go. A file or directory takes the policy of the directory in which it is
// made.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/status.h"
#include "proto/group.h"

namespace redfs {

namespace wire {
class Policy;
}  // namespace wire

// A mount serves it as this extended attribute, which holds a wire::Policy and is never listed.
inline constexpr const char* kPolicyXattr = "system.redfs.policy";

// Any fewer would not survive the loss of two failure domains.
inline constexpr uint32_t kMinPolicyParityShards = 2;
inline constexpr size_t kMaxDeviceClassBytes = 64;

struct Policy {
  uint32_t k = 0;  // With 0, k and m are the cluster's.
  uint32_t m = 0;
  std::string device_class;         // Empty for any device.
  std::chrono::seconds lifetime{};  // How long the bytes are expected to stay; 0 if unknown.

  Geometry GeometryOr(Geometry standard) const {
    return k == 0 ? standard : Geometry{k, m, standard.unit};
  }

  // Letter case does not count.
  bool Admits(std::string_view class_of_device) const;

  absl::Status Validate() const;

  friend bool operator==(const Policy&, const Policy&) = default;
};

wire::Policy ToWire(const Policy& policy);
Policy FromWire(const wire::Policy& message);

}  // namespace redfs
