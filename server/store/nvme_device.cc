#include "server/store/nvme_device.h"

#include <endian.h>
#include <libnvme.h>
#include <liburing.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/log.h"
#include "base/loop.h"
#include "base/metrics.h"
#include "server/store/format.h"

namespace redfs::store {
namespace {

// In a read's or a write's dword 12, above the count of blocks.
constexpr int kControlShift = 16;
constexpr uint32_t kPlacementControl = 2 << 4;
// In a write's dword 13.
constexpr int kPlacementShift = 16;

Counter commands_sent("store_nvme_commands_total");
Counter misplaced_pages("store_misplaced_pages_total");

// A read or a write with no buffers yet. It serves for io_uring and for ioctl.
template <typename Entry>
Entry TransferEntry(const NvmeNamespace& drive, IoDirection direction, Extent extent,
                    std::span<char> metadata) {
  const uint64_t block = extent.first * drive.format.blocks_per_page();
  Entry entry{};
  entry.opcode = direction == IoDirection::kWrite ? nvme_cmd_write : nvme_cmd_read;
  entry.nsid = drive.id;
  entry.metadata = metadata.empty() ? 0 : reinterpret_cast<uintptr_t>(metadata.data());
  entry.metadata_len = metadata.size();
  entry.cdw10 = block;
  entry.cdw11 = block >> 32;
  entry.cdw12 = (extent.pages * drive.format.blocks_per_page()) - 1;
  if (drive.format.guard == NvmeFormat::Guard::kByDrive) {
    entry.cdw12 |= NVME_IO_PRINFO_PRACT << kControlShift;
  }
  return entry;
}

void AskForChecks(const NvmeFormat& format, nvme_uring_cmd& entry) {
  if (format.guard == NvmeFormat::Guard::kNone) return;
  entry.cdw12 |= NVME_IO_PRINFO_PRCHK_GUARD << kControlShift;
  if (!format.checks_address) return;
  entry.cdw12 |= NVME_IO_PRINFO_PRCHK_REF << kControlShift;
  entry.cdw14 = entry.cdw10;
  if (format.guard == NvmeFormat::Guard::kByDrive) entry.cdw3 = entry.cdw11;
}

void Send(IoOperation& io, int fd, uint32_t kind, const nvme_uring_cmd& entry) {
  io_uring_sqe* const submission = io.Prepare();
  io_uring_prep_rw(IORING_OP_URING_CMD, submission, fd, nullptr, 0, 0);
  submission->cmd_op = kind;
  // The loop's entries are twice as long as this structure, and the command lies in the rest.
  std::memcpy(reinterpret_cast<char*>(submission) + offsetof(io_uring_sqe, cmd), &entry,
              sizeof entry);
  commands_sent.Add();
}

}  // namespace

// One read or write, of pieces that lie side by side on the drive and share a lifetime.
struct NvmeDevice::Command {
  // Calls `visit` with each page's place on the drive, bytes and owner, and its number here.
  template <typename Visit>
  void ForEachPage(Visit visit) const {
    uint64_t number = 0;
    for (const DeviceIo& piece : pieces) {
      for (uint64_t i = 0; i < piece.pages(); ++i) visit(piece.Part(i, 1), number++);
    }
  }

  Extent extent;
  absl::InlinedVector<DeviceIo, 1> pieces;
  absl::InlinedVector<iovec, 1> vectors;
  std::string metadata;
  IoOperation io;
};

absl::StatusOr<std::unique_ptr<NvmeDevice>> NvmeDevice::Open(const std::string& path,
                                                             uint64_t capacity_bytes) {
  ASSIGN_OR_RETURN(NvmeNamespace drive, NvmeNamespace::Open(path));
  ASSIGN_OR_RETURN(capacity_bytes, CapacityWithin(path, drive.size_bytes, capacity_bytes));
  const auto say = [](bool on) { return on ? "on" : "off"; };
  LogInfo("{} has blocks of {} + {} bytes; placement is {}, protection {} and page tags {}", path,
          drive.format.block_bytes, drive.format.metadata_bytes, say(drive.placement.has_value()),
          say(drive.format.guard != NvmeFormat::Guard::kNone), say(drive.format.has_tags()));
  return std::unique_ptr<NvmeDevice>(new NvmeDevice(path, std::move(drive), capacity_bytes));
}

absl::StatusOr<std::string> NvmeDevice::ReadUnchecked(uint64_t page, uint32_t pages) const {
  const Buffer bytes = AllocatePages(pages);
  std::string metadata(size_t{pages} * drive_.format.page_metadata_bytes(), '\0');
  auto entry =
      TransferEntry<nvme_passthru_cmd>(drive_, IoDirection::kRead, {page, pages}, metadata);
  entry.addr = reinterpret_cast<uintptr_t>(bytes.data());
  entry.data_len = bytes.size();
  RETURN_IF_ERROR(
      LibnvmeStatus(nvme_submit_io_passthru(drive_.fd.get(), &entry, nullptr), "read", path()));
  return std::string(bytes.view()) + metadata;
}

absl::StatusOr<std::string> NvmeDevice::ReadFirstPage() const {
  ASSIGN_OR_RETURN(std::string page, ReadUnchecked(0, 1));
  // The block layer leaves the metadata area to chance, so no page that it wrote would pass.
  if (Label::Decode(Label::Kind::kDevice, page).ok() &&
      !drive_.format.Matches(std::string_view(page).substr(kPageBytes), kLabelOwner)) {
    return absl::FailedPreconditionError("it was filled through its block device; name that");
  }
  page.resize(kPageBytes);
  return page;
}

absl::StatusOr<bool> NvmeDevice::IsBlank() const {
  constexpr uint64_t kPages = kMiB / kPageBytes;
  for (const uint64_t first : {uint64_t{0}, (drive_.size_bytes / kPageBytes) - kPages}) {
    for (uint64_t done = 0; done < kPages; done += drive_.max_command_pages) {
      const uint32_t pages = std::min<uint64_t>(kPages - done, drive_.max_command_pages);
      ASSIGN_OR_RETURN(const std::string bytes, ReadUnchecked(first + done, pages));
      if (bytes.find_first_not_of('\0') < pages * kPageBytes) return false;
    }
  }
  return true;
}

Task<absl::Status> NvmeDevice::Read(std::span<const DeviceIo> pieces) {
  return Transfer(IoDirection::kRead, pieces);
}

Task<absl::Status> NvmeDevice::Write(std::span<const DeviceIo> pieces) {
  return Transfer(IoDirection::kWrite, pieces);
}

Task<absl::Status> NvmeDevice::Transfer(IoDirection direction, std::span<const DeviceIo> pieces) {
  std::deque<Command> commands;
  for (const DeviceIo& piece : pieces) {
    for (uint64_t done = 0; done < piece.pages();) {
      const bool joins =
          !commands.empty() && commands.back().extent.end() == piece.page + done &&
          commands.back().extent.pages < drive_.max_command_pages &&
          (!drive_.placement || commands.back().pieces[0].owner.lifetime == piece.owner.lifetime);
      if (!joins) commands.emplace_back().extent.first = piece.page + done;
      Command& command = commands.back();
      const uint64_t pages =
          std::min(piece.pages() - done, drive_.max_command_pages - command.extent.pages);
      command.pieces.push_back(piece.Part(done, pages));
      command.extent.pages += pages;
      done += pages;
    }
  }
  for (Command& command : commands) Submit(direction, command);

  const bool write = direction == IoDirection::kWrite;
  absl::Status status;
  for (Command& command : commands) {
    const int result = co_await command.io;
    status.Update(NvmeStatus(result, write ? "write" : "read", path()));
    if (!write && status.ok()) status = CheckOwners(command);
  }
  co_return status;
}

void NvmeDevice::Submit(IoDirection direction, Command& command) const {
  const NvmeFormat& format = drive_.format;
  const size_t step = format.page_metadata_bytes();
  const bool write = direction == IoDirection::kWrite;
  command.metadata.resize(command.extent.pages * step);
  if (write && step > 0) {
    command.ForEachPage([&](const DeviceIo& page, uint64_t number) {
      format.Describe(page.page, {page.bytes.data(), kPageBytes}, page.owner,
                      std::span(command.metadata).subspan(number * step, step));
    });
  }
  auto entry = TransferEntry<nvme_uring_cmd>(drive_, direction, command.extent, command.metadata);
  AskForChecks(format, entry);
  if (write && drive_.placement) {
    entry.cdw12 |= kPlacementControl << kControlShift;
    const uint32_t identifier = (*drive_.placement)[Raw(command.pieces[0].owner.lifetime)];
    entry.cdw13 = identifier << kPlacementShift;
  }

  if (command.pieces.size() > 1) {
    for (const DeviceIo& piece : command.pieces) {
      command.vectors.push_back({piece.bytes.data(), piece.bytes.size()});
    }
    entry.addr = reinterpret_cast<uintptr_t>(command.vectors.data());
    entry.data_len = command.vectors.size();
    Send(command.io, drive_.fd.get(), NVME_URING_CMD_IO_VEC, entry);
    return;
  }
  const std::span<char> bytes = command.pieces[0].bytes;
  entry.addr = reinterpret_cast<uintptr_t>(bytes.data());
  entry.data_len = bytes.size();
  // Not as a registered buffer: Linux 6.1 counts the whole rest of the registered region against
  // the drive's limit on segments, and refuses the command.
  Send(command.io, drive_.fd.get(), NVME_URING_CMD_IO, entry);
}

absl::Status NvmeDevice::CheckOwners(const Command& command) const {
  absl::Status status;
  if (!drive_.format.has_tags()) return status;
  const size_t step = drive_.format.page_metadata_bytes();
  command.ForEachPage([&](const DeviceIo& page, uint64_t number) {
    const auto metadata = std::string_view(command.metadata).substr(number * step, step);
    if (drive_.format.Matches(metadata, page.owner)) return;
    misplaced_pages.Add();
    status.Update(absl::DataLossError(
        fmt::format("device {} holds another page in the place of page {} of shard {}", path(),
                    page.owner.page, ToString(page.owner.shard))));
  });
  return status;
}

absl::Status NvmeDevice::Flush() {
  if (!drive_.has_write_cache) return absl::OkStatus();
  return LibnvmeStatus(nvme_flush(drive_.fd.get(), drive_.id), "flush", path());
}

Task<absl::Status> NvmeDevice::Provision(Extent /*extent*/) { co_return absl::OkStatus(); }

Task<absl::Status> NvmeDevice::Trim(Extent extent) {
  if (!drive_.can_trim) co_return absl::OkStatus();
  const uint32_t blocks = drive_.format.blocks_per_page();
  const Buffer page = AllocatePages(1);
  const nvme_dsm_range range{.nlb = htole32(extent.pages * blocks),
                             .slba = htole64(extent.first * blocks)};
  std::memcpy(page.data(), &range, sizeof range);
  const nvme_uring_cmd entry{.opcode = nvme_cmd_dsm,
                             .nsid = drive_.id,
                             .addr = reinterpret_cast<uintptr_t>(page.data()),
                             .data_len = kPageBytes,
                             .cdw11 = NVME_DSMGMT_AD};
  IoOperation io;
  Send(io, drive_.fd.get(), NVME_URING_CMD_IO, entry);
  const int result = co_await io;
  co_return NvmeStatus(result, "trim", path());
}

}  // namespace redfs::store
