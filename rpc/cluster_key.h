// The secret that every member of a cluster proves on every connection.
#pragma once

#include <array>
#include <string>

#include "base/status.h"

namespace redfs {

struct ClusterKey {
  std::array<char, 32> bytes{};

  static ClusterKey Generate();

  // Reads a file of 64 hexadecimal digits. White space around them is ignored.
  static absl::StatusOr<ClusterKey> Load(const std::string& path);

  // Writes and syncs a new file with mode 0600. Fails if there is one.
  absl::Status Save(const std::string& path) const;
};

}  // namespace redfs
