// A device on an NVMe namespace, whose commands go through io_uring and past the block layer.
// Writes name their lifetime, and pages carry protection information and their owner, on the
// drives and formats that have room for these.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/store/drive.h"
#include "server/store/nvme_namespace.h"

namespace redfs::store {

class NvmeDevice final : public Drive {
 public:
  // See OpenDrive(). `path` is the namespace's character device.
  static absl::StatusOr<std::unique_ptr<NvmeDevice>> Open(const std::string& path,
                                                          uint64_t capacity_bytes);

  std::optional<int> numa_node() const override { return drive_.numa_node; }
  absl::StatusOr<std::string> ReadFirstPage() const override;
  absl::StatusOr<bool> IsBlank() const override;

  uint64_t capacity_pages() const override { return capacity_bytes_ / kPageBytes; }
  uint64_t backed_pages() const override { return capacity_pages(); }
  // A page that fails the drive's checks, or belongs to another owner, is DataLoss.
  Task<absl::Status> Read(std::span<const DeviceIo> pieces) override;
  Task<absl::Status> Write(std::span<const DeviceIo> pieces) override;
  absl::Status Flush() override;
  Task<absl::Status> Provision(Extent extent) override;
  Task<absl::Status> Trim(Extent extent) override;

 private:
  struct Command;

  NvmeDevice(std::string path, NvmeNamespace drive, uint64_t capacity_bytes)
      : Drive(std::move(path)), drive_(std::move(drive)), capacity_bytes_(capacity_bytes) {}

  Task<absl::Status> Transfer(IoDirection direction, std::span<const DeviceIo> pieces);
  void Submit(IoDirection direction, Command& command) const;
  absl::Status CheckOwners(const Command& command) const;
  // Blocks, and has the drive check nothing. Returns the bytes, then their metadata.
  absl::StatusOr<std::string> ReadUnchecked(uint64_t page, uint32_t pages) const;

  NvmeNamespace drive_;
  uint64_t capacity_bytes_;
};

}  // namespace redfs::store
