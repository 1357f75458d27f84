#include "server/store/file_device.h"

#include <fcntl.h>
#include <liburing.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>

#include "absl/container/fixed_array.h"
#include "base/metrics.h"

namespace redfs::store {
namespace {

// A file stops growing while its host still has this much room, which the index may need.
constexpr uint64_t kHostHeadroomBytes = 64 * kMiB;

// What the most nodes of a one-machine cluster take in one step of growth each.
constexpr uint64_t kAmpleMemoryBytes = 4 * kGiB;

constexpr uint64_t kMaxOperationBytes = 64 * kMiB;

Counter device_operations("store_device_operations_total");
Counter device_flushes("store_device_flushes_total");

// One read or write, of pieces that lie side by side on the device.
struct Operation {
  IoOperation io;
  size_t bytes = 0;
};

void PrepareTransfer(io_uring_sqe* entry, bool write, int fd, std::span<const iovec> vectors,
                     uint64_t offset) {
  if (vectors.size() > 1) {
    io_uring_prep_rw(write ? IORING_OP_WRITEV : IORING_OP_READV, entry, fd, vectors.data(),
                     vectors.size(), offset);
    return;
  }
  const std::span bytes(static_cast<char*>(vectors[0].iov_base), vectors[0].iov_len);
  io_uring_prep_rw(write ? IORING_OP_WRITE : IORING_OP_READ, entry, fd, bytes.data(), bytes.size(),
                   offset);
  if (const std::optional<uint16_t> index = RegisteredIndexOf(bytes)) {
    entry->opcode = write ? IORING_OP_WRITE_FIXED : IORING_OP_READ_FIXED;
    entry->buf_index = *index;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileDevice>> FileDevice::Open(const std::string& path,
                                                             uint64_t capacity_bytes) {
  struct stat info{};
  const bool exists = stat(path.c_str(), &info) == 0;
  const bool block = exists && S_ISBLK(info.st_mode);
  if (exists && !block && !S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(
        fmt::format("device {} must be a block device or a regular file", path));
  }
  if (capacity_bytes < kMinCapacityBytes && !(block && capacity_bytes == 0)) {
    return absl::InvalidArgumentError(fmt::format("give device {} a capacity of at least {} MiB",
                                                  path, kMinCapacityBytes / kMiB));
  }
  ASSIGN_OR_RETURN(Fd fd, OpenExclusively(path, block));
  const off_t end = lseek(fd.get(), 0, SEEK_END);
  if (end < 0) return ErrnoError(errno, fmt::format("cannot find the size of device {}", path));
  const auto size_bytes = static_cast<uint64_t>(end);
  if (block) {
    ASSIGN_OR_RETURN(capacity_bytes, CapacityWithin(path, size_bytes, capacity_bytes));
  }
  return std::unique_ptr<FileDevice>(
      new FileDevice(path, std::move(fd), block, size_bytes, capacity_bytes));
}

FileDevice::FileDevice(std::string path, Fd fd, bool block, uint64_t size_bytes,
                       uint64_t capacity_bytes)
    : Drive(std::move(path)),
      fd_(std::move(fd)),
      block_(block),
      size_bytes_(size_bytes),
      capacity_bytes_(capacity_bytes) {}

std::optional<int> FileDevice::numa_node() const {
  struct stat info{};
  if (fstat(fd_.get(), &info) != 0) return std::nullopt;
  const dev_t disk = block_ ? info.st_rdev : info.st_dev;
  return NumaNodeOf(fmt::format("/sys/dev/block/{}:{}", major(disk), minor(disk)));
}

absl::StatusOr<std::string> FileDevice::ReadFirstPage() const {
  const Buffer page = AllocatePages(1);
  const ssize_t size = pread(fd_.get(), page.data(), page.size(), 0);
  if (size < 0) return Error(errno, "read");
  std::string bytes(page.data(), size);
  bytes.resize(kPageBytes);
  return bytes;
}

absl::StatusOr<bool> FileDevice::IsBlank() const {
  if (!block_) return IsZero(0, size_bytes_);
  ASSIGN_OR_RETURN(const bool start_is_zero, IsZero(0, kMiB));
  if (!start_is_zero) return false;
  return IsZero(RoundDown(size_bytes_ - kMiB, kPageBytes), size_bytes_);
}

absl::StatusOr<bool> FileDevice::IsZero(uint64_t begin, uint64_t end) const {
  const Buffer buffer = AllocatePages(kMiB / kPageBytes);
  for (auto offset = static_cast<off_t>(begin); offset < static_cast<off_t>(end);) {
    if (!block_) offset = lseek(fd_.get(), offset, SEEK_DATA);
    if (offset < 0 && errno == ENXIO) break;
    const ssize_t size = offset < 0 ? -1 : pread(fd_.get(), buffer.data(), buffer.size(), offset);
    if (size < 0) return Error(errno, "read");
    if (size == 0) break;
    if (buffer.view().substr(0, size).find_first_not_of('\0') != std::string::npos) return false;
    offset += size;
  }
  return true;
}

Task<absl::Status> FileDevice::Read(std::span<const DeviceIo> pieces) {
  return Transfer(IoDirection::kRead, pieces);
}

Task<absl::Status> FileDevice::Write(std::span<const DeviceIo> pieces) {
  return Transfer(IoDirection::kWrite, pieces);
}

Task<absl::Status> FileDevice::Transfer(IoDirection direction, std::span<const DeviceIo> pieces) {
  const bool write = direction == IoDirection::kWrite;
  absl::FixedArray<iovec, 2> vectors(pieces.size());
  absl::FixedArray<Operation, 2> operations(pieces.size());
  size_t submitted = 0;
  for (size_t next = 0; next < pieces.size();) {
    Operation& operation = operations[submitted++];
    const size_t first = next;
    const uint64_t offset = pieces[first].page * kPageBytes;
    while (next < pieces.size() && pieces[next].page * kPageBytes == offset + operation.bytes &&
           next - first < IOV_MAX && operation.bytes < kMaxOperationBytes) {
      vectors[next] = {pieces[next].bytes.data(), pieces[next].bytes.size()};
      operation.bytes += pieces[next++].bytes.size();
    }
    PrepareTransfer(operation.io.Prepare(), write, fd_.get(), {&vectors[first], next - first},
                    offset);
  }
  device_operations.Add(submitted);

  absl::Status status;
  for (size_t i = 0; i < submitted; ++i) {
    Operation& operation = operations[i];
    const int result = co_await operation.io;
    if (result == static_cast<int>(operation.bytes)) continue;
    // A file system cuts a write short when it runs out of room part-way.
    const int when_short = write && !block_ ? ENOSPC : EIO;
    status.Update(Error(result < 0 ? -result : when_short, write ? "write" : "read"));
  }
  co_return status;
}

absl::Status FileDevice::Flush() {
  device_flushes.Add();
  return fdatasync(fd_.get()) == 0 ? absl::OkStatus() : Error(errno, "flush");
}

Task<absl::Status> FileDevice::Provision(Extent extent) {
  absl::Status status;
  std::function<void()> work = [&] { status = Allocate(extent); };
  if (!block_) co_await space_worker_.Run(std::move(work));
  co_return status;
}

Task<absl::Status> FileDevice::Trim(Extent extent) {
  absl::Status status;
  std::function<void()> work = [&] { status = Discard(extent); };
  co_await space_worker_.Run(std::move(work));
  co_return status;
}

HostDisk FileDevice::host_disk() const {
  struct statvfs host{};
  struct stat info{};
  if (block_ || fstatvfs(fd_.get(), &host) != 0 || fstat(fd_.get(), &info) != 0) return {};
  // A file system's device number is unique within one boot of one machine.
  static const uint64_t kBoot = [] {
    std::string id;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
    return std::hash<std::string>()(id);
  }();
  const uint64_t free_bytes = host.f_bavail * host.f_frsize;
  return {.id = kBoot ^ info.st_dev,
          .free_bytes = free_bytes - std::min(free_bytes, kHostHeadroomBytes)};
}

absl::Status FileDevice::Allocate(Extent extent) const {
  const uint64_t bytes = extent.pages * kPageBytes;
  const HostDisk disk = host_disk();
  if (disk.id != 0 && disk.free_bytes < bytes) return Error(ENOSPC, "grow");
  // To reserve memory is to clear it, which costs as much as the writes do.
  struct statfs host{};
  if (disk.free_bytes >= kAmpleMemoryBytes && fstatfs(fd_.get(), &host) == 0 &&
      host.f_type == TMPFS_MAGIC) {
    return absl::OkStatus();
  }
  // Without fallocate, the writes themselves make the file grow.
  if (fallocate(fd_.get(), 0, static_cast<off_t>(extent.first * kPageBytes),
                static_cast<off_t>(bytes)) != 0 &&
      errno != EOPNOTSUPP) {
    return Error(errno, "grow");
  }
  return absl::OkStatus();
}

absl::Status FileDevice::Discard(Extent extent) const {
  std::array<uint64_t, 2> range = {extent.first * kPageBytes, extent.pages * kPageBytes};
  const int result = block_ ? ioctl(fd_.get(), BLKDISCARD, range.data())
                            : fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                        static_cast<off_t>(range[0]), static_cast<off_t>(range[1]));
  return result == 0 || errno == EOPNOTSUPP ? absl::OkStatus() : Error(errno, "trim");
}

absl::Status FileDevice::Error(int error_number, const char* action) const {
  const std::string context = fmt::format("cannot {} device {}", action, path());
  // The kernel sets the size of a drive that has died to 0, and writes past the end are ENOSPC.
  if (block_ && lseek(fd_.get(), 0, SEEK_END) < static_cast<off_t>(capacity_bytes_)) {
    return GoneError(context);
  }
  if (error_number != ENOSPC && error_number != EDQUOT) return ErrnoError(error_number, context);
  return NoSpaceError(context + ": the disk under it is full");
}

}  // namespace redfs::store
