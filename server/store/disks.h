// Names for the hardware under a node's devices, which show when failure domains share it.
#pragma once

#include <string>
#include <vector>

namespace redfs::store {

// "MACHINE/DISK" for each whole disk under `path`, which is a device or a file; none if it does not
// exist. MACHINE is the same in all of a host's containers, and changes when it boots. Blocks.
std::vector<std::string> DisksUnder(const std::string& path);

}  // namespace redfs::store
