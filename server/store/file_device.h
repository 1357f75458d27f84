// A device on a file or a block device, with O_DIRECT and io_uring.
#pragma once

#include <memory>
#include <string>

#include "base/fd.h"
#include "base/threads.h"
#include "server/store/drive.h"

namespace redfs::store {

class FileDevice final : public Drive {
 public:
  // See OpenDrive().
  static absl::StatusOr<std::unique_ptr<FileDevice>> Open(const std::string& path,
                                                          uint64_t capacity_bytes);

  std::optional<int> numa_node() const override;
  absl::StatusOr<std::string> ReadFirstPage() const override;
  absl::StatusOr<bool> IsBlank() const override;

  uint64_t capacity_pages() const override { return capacity_bytes_ / kPageBytes; }
  uint64_t backed_pages() const override { return size_bytes_ / kPageBytes; }
  Task<absl::Status> Read(std::span<const DeviceIo> pieces) override;
  Task<absl::Status> Write(std::span<const DeviceIo> pieces) override;
  absl::Status Flush() override;
  HostDisk host_disk() const override;
  Task<absl::Status> Provision(Extent extent) override;
  Task<absl::Status> Trim(Extent extent) override;

 private:
  FileDevice(std::string path, Fd fd, bool block, uint64_t size_bytes, uint64_t capacity_bytes);

  Task<absl::Status> Transfer(IoDirection direction, std::span<const DeviceIo> pieces);
  absl::StatusOr<bool> IsZero(uint64_t begin, uint64_t end) const;
  absl::Status Allocate(Extent extent) const;
  absl::Status Discard(Extent extent) const;
  absl::Status Error(int error_number, const char* action) const;

  Fd fd_;
  bool block_;
  uint64_t size_bytes_;  // When it was opened.
  uint64_t capacity_bytes_;
  WorkerPool space_worker_{"store-space", 1};
};

}  // namespace redfs::store
