#include "fuse/policy_check.h"

#include <set>

#include "proto/records.pb.h"

namespace redfs::fuse {

Outcome CheckNewPolicy(const Call& call, const std::string& value) {
  MetaClient& names = call.mount.names;
  CO_ASSIGN_OR_RETURN(const InodeView view, co_await names.GetAttributes(call.inode));
  if (call.caller.uid != 0 && call.caller.uid != view.attributes.uid) co_return ErrnoError(EPERM);

  wire::Policy message;
  if (!message.ParseFromString(value)) co_return ErrnoError(EINVAL, "not a policy");
  const Policy policy = FromWire(message);
  CO_RETURN_IF_ERROR(policy.Validate());
  if (policy.k == 0 && policy.device_class.empty()) co_return absl::OkStatus();

  CO_ASSIGN_OR_RETURN(const ClusterMap map, co_await names.FetchClusterMap());
  std::set<std::string_view> domains;
  for (const DeviceInfo& device : map.devices) {
    if (policy.Admits(device.device_class) && !device.draining)
      domains.insert(device.failure_domain);
  }
  // A stripe that was not asked for by name may be narrower than the cluster's.
  const uint32_t needed = policy.k != 0 ? policy.k + policy.m : map.geometry.m + 1;
  co_return domains.size() >= needed ? absl::OkStatus() : ErrnoError(ENODEV);
}

}  // namespace redfs::fuse
