#include "proto/policy.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "proto/records.pb.h"

namespace redfs {

bool Policy::Admits(std::string_view class_of_device) const {
  return device_class.empty() ||
         absl::EqualsIgnoreCase(device_class, {class_of_device.data(), class_of_device.size()});
}

absl::Status Policy::Validate() const {
  const bool shaped = k <= kMaxDataShards && m >= kMinPolicyParityShards && m <= kMaxParityShards;
  if (k == 0 ? m != 0 : !shaped) {
    return ErrnoError(
        EINVAL, fmt::format("a stripe has 1 to {} data and {} to {} parity shards", kMaxDataShards,
                            kMinPolicyParityShards, kMaxParityShards));
  }
  const bool printable =
      std::ranges::all_of(device_class, [](char c) { return c >= ' ' && c <= '~'; });
  if (!printable || device_class.size() > kMaxDeviceClassBytes) {
    return ErrnoError(EINVAL, fmt::format("a device class is at most {} printable ASCII characters",
                                          kMaxDeviceClassBytes));
  }
  if (lifetime.count() < 0) return ErrnoError(EINVAL, "the lifetime is out of range");
  return absl::OkStatus();
}

wire::Policy ToWire(const Policy& policy) {
  wire::Policy message;
  message.set_k(policy.k);
  message.set_m(policy.m);
  message.set_device_class(policy.device_class);
  message.set_lifetime_seconds(policy.lifetime.count());
  return message;
}

Policy FromWire(const wire::Policy& message) {
  return {.k = message.k(),
          .m = message.m(),
          .device_class = message.device_class(),
          .lifetime = std::chrono::seconds(message.lifetime_seconds())};
}

}  // namespace redfs
