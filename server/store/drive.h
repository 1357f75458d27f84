// A real device: a file, a block device, or an NVMe namespace that is driven directly.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/fd.h"
#include "server/store/device.h"

namespace redfs::store {

class Drive : public Device {
 public:
  static constexpr uint64_t kMinCapacityBytes = 2 * kMiB;

  const std::string& path() const { return path_; }

  // The NUMA node that the hardware is attached to, if the kernel says.
  virtual std::optional<int> numa_node() const = 0;

  // These two block. The first page is padded with zeros if a file is shorter.
  virtual absl::StatusOr<std::string> ReadFirstPage() const = 0;
  // Whether a file holds nothing but zeros, or another drive's first and last MiB do.
  virtual absl::StatusOr<bool> IsBlank() const = 0;

 protected:
  explicit Drive(std::string path) : path_(std::move(path)) {}

 private:
  std::string path_;
};

// Opens a file, a block device or /dev/ngXnY. Creates a missing file, empty, and changes nothing
// else. Fails if the drive is open already, in any process. Except for a file, a capacity of 0
// means all of it.
absl::StatusOr<std::unique_ptr<Drive>> OpenDrive(const std::string& path, uint64_t capacity_bytes);

// What the kinds of drive share.

// The drive is no longer there. Unlike ErrnoError(ENODEV), it is not taken for a missing shard.
absl::Status GoneError(std::string_view context);

// Opens `path` for direct IO, and locks it. With `block`, the kernel keeps others from mounting it.
absl::StatusOr<Fd> OpenExclusively(const std::string& path, bool block);

// How much of a drive of a fixed size is used, when `asked_bytes` are asked for.
absl::StatusOr<uint64_t> CapacityWithin(const std::string& path, uint64_t size_bytes,
                                        uint64_t asked_bytes);

// The NUMA node of the hardware above `sysfs_path`.
std::optional<int> NumaNodeOf(const std::string& sysfs_path);

}  // namespace redfs::store
