#include "server/store/drive.h"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>
#include <fstream>

#include "server/store/file_device.h"
#include "server/store/nvme_device.h"

namespace redfs::store {
namespace {

namespace fs = std::filesystem;

absl::Status InUseError(const std::string& path) {
  return absl::FailedPreconditionError(fmt::format(
      "device {} is in use; stop the data node that serves it, or unmount it, first", path));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Drive>> OpenDrive(const std::string& path, uint64_t capacity_bytes) {
  std::error_code absent;
  if (fs::is_character_file(path, absent)) return NvmeDevice::Open(path, capacity_bytes);
  // A file in the place of a drive that was pulled would live in memory.
  if (!fs::exists(path, absent) && path.starts_with("/dev/") && !path.starts_with("/dev/shm/")) {
    return GoneError(fmt::format("cannot open device {}", path));
  }
  return FileDevice::Open(path, capacity_bytes);
}

absl::Status GoneError(std::string_view context) {
  return WithErrno(absl::InternalError(ErrnoError(ENODEV, context).message()), ENODEV);
}

absl::StatusOr<Fd> OpenExclusively(const std::string& path, bool block) {
  Fd fd(open(path.c_str(), O_RDWR | O_DIRECT | O_CLOEXEC | (block ? O_EXCL : O_CREAT), 0600));
  if (!fd.valid()) {
    if (errno == EBUSY) return InUseError(path);
    if (errno != EINVAL) return ErrnoError(errno, fmt::format("cannot open device {}", path));
    return absl::FailedPreconditionError(fmt::format(
        "device {} does not support O_DIRECT; put it on a file system such as ext4 or XFS", path));
  }
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return fd;
  if (errno == EWOULDBLOCK) return InUseError(path);
  return ErrnoError(errno, fmt::format("cannot lock device {}", path));
}

absl::StatusOr<uint64_t> CapacityWithin(const std::string& path, uint64_t size_bytes,
                                        uint64_t asked_bytes) {
  // The kernel sets the size of a drive that has died to 0.
  if (size_bytes == 0) return GoneError(fmt::format("cannot open device {}", path));
  const uint64_t capacity_bytes =
      std::max(asked_bytes == 0 ? size_bytes : asked_bytes, Drive::kMinCapacityBytes);
  if (capacity_bytes <= size_bytes) return capacity_bytes;
  return absl::InvalidArgumentError(
      fmt::format("device {} has {} bytes, not {}; lower its capacity or use a larger device", path,
                  size_bytes, capacity_bytes));
}

std::optional<int> NumaNodeOf(const std::string& sysfs_path) {
  std::error_code absent;
  for (fs::path path = fs::canonical(sysfs_path, absent); path.has_relative_path();
       path = path.parent_path()) {
    int node = -1;
    if (std::ifstream(path / "numa_node") >> node && node >= 0) return node;
  }
  return std::nullopt;
}

}  // namespace redfs::store
