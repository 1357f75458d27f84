// Opens an NVMe namespace's character device, and asks the drive what it can do.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "base/fd.h"
#include "server/store/nvme_format.h"

namespace redfs::store {

struct NvmeNamespace {
  // Blocks. Turns on Flexible Data Placement's directive if the drive has it.
  static absl::StatusOr<NvmeNamespace> Open(const std::string& path);

  Fd fd;
  Fd claim;  // The namespace's block device, held so that nobody else mounts or serves it.
  uint32_t id = 0;
  uint64_t size_bytes = 0;
  uint32_t max_command_pages = 0;
  NvmeFormat format;
  bool has_write_cache = false;
  bool can_trim = false;
  // Flexible Data Placement's identifier for each lifetime.
  std::optional<std::array<uint16_t, kLifetimes>> placement;
  std::optional<int> numa_node;
};

// `result` is a command's: the drive's status, or minus an errno. Bytes that fail the drive's
// checks, or that it cannot recover, are DataLoss.
absl::Status NvmeStatus(int result, std::string_view action, const std::string& path);

// The same for a call to libnvme that has just returned.
absl::Status LibnvmeStatus(int result, std::string_view action, const std::string& path);

}  // namespace redfs::store
