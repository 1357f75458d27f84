// Who may set a policy, and which policies the cluster can honour.
#pragma once

#include <string>

#include "fuse/calls.h"

namespace redfs::fuse {

// EPERM unless the caller owns the inode or is root: the kernel checks nothing for this attribute.
// ENODEV if the cluster has too few failure domains with devices of the policy's class.
Outcome CheckNewPolicy(const Call& call, const std::string& value);

}  // namespace redfs::fuse
