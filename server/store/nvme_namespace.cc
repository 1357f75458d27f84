#include "server/store/nvme_namespace.h"

#include <endian.h>
#include <fcntl.h>
#include <libnvme.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "server/store/drive.h"

namespace redfs::store {
namespace {

namespace fs = std::filesystem;

constexpr int kPlacementDirective = 2;  // Newer than libnvme's enum.
constexpr uint64_t kMaxCommandBytes = kMiB;

// A zeroed, page-aligned place for a structure that the drive fills in.
template <typename T>
class Answer {
 public:
  Answer() { std::ranges::fill(pages_.span(), 0); }
  T* get() const { return reinterpret_cast<T*>(pages_.data()); }
  T* operator->() const { return get(); }
  uint32_t size() const { return pages_.size(); }

 private:
  Buffer pages_ = AllocatePages(DivideUp(sizeof(T), kPageBytes));
};

// "nvme0n1" for /dev/ng0n1, under any name.
absl::StatusOr<std::string> BlockDeviceName(const std::string& path) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0) return ErrnoError(errno, path);
  std::error_code absent;
  const std::string name =
      fs::canonical(fmt::format("/sys/dev/char/{}:{}", major(info.st_rdev), minor(info.st_rdev)),
                    absent)
          .filename();
  if (name.starts_with("ng")) return "nvme" + name.substr(2);
  return absl::InvalidArgumentError(fmt::format(
      "device {} must be a block device or a regular file, or an NVMe namespace's /dev/ngXnY",
      path));
}

// The kernel splits no passthrough command, and each page of memory may be a segment.
absl::StatusOr<uint32_t> MaxCommandPages(const fs::path& queue) {
  uint64_t kibibytes = 0;
  uint64_t segments = 0;
  std::ifstream(queue / "max_hw_sectors_kb") >> kibibytes;
  std::ifstream(queue / "max_segments") >> segments;
  const uint64_t pages =
      std::min(std::min(kibibytes * kKiB, kMaxCommandBytes) / kPageBytes, segments);
  if (pages == 0) {
    return absl::FailedPreconditionError(
        fmt::format("cannot read the limits in {}", queue.string()));
  }
  return pages;
}

absl::StatusOr<NvmeFormat> ReadFormat(const NvmeNamespace& drive, const nvme_id_ctrl& controller,
                                      const nvme_id_ns& identity, const std::string& path) {
  uint8_t number = 0;
  nvme_id_ns_flbas_to_lbaf_inuse(identity.flbas, &number);
  const nvme_lbaf& sizes = identity.lbaf[number];
  const bool interleaved = sizes.ms != 0 && (identity.flbas & NVME_NS_FLBAS_META_EXT) != 0;
  if (sizes.ds < 9 || sizes.ds > 12 || interleaved) {
    return absl::FailedPreconditionError(
        fmt::format("device {} needs blocks of at most 4 KiB with any metadata kept apart; choose "
                    "such a format with `nvme format --lbaf=N --ms=0`, which erases it",
                    path));
  }
  NvmeFormat format{.block_bytes = 1U << sizes.ds, .metadata_bytes = le16toh(sizes.ms)};
  const int type = identity.dps & NVME_NS_DPS_PI_MASK;
  if (type == NVME_NS_DPS_PI_NONE || format.metadata_bytes == 0) return format;
  format.guard = NvmeFormat::Guard::kCrc16;
  format.guard_first = (identity.dps & NVME_NS_DPS_PI_FIRST) != 0;
  format.checks_address = type != NVME_NS_DPS_PI_TYPE3;
  if ((le32toh(controller.ctratt) & NVME_CTRL_CTRATT_ELBAS) == 0) return format;

  const Answer<nvme_nvm_id_ns> more;
  RETURN_IF_ERROR(
      LibnvmeStatus(nvme_identify_ns_csi(drive.fd.get(), drive.id, 0, NVME_CSI_NVM, more.get()),
                    "identify", path));
  const uint32_t extended = le32toh(more->elbaf[number]);
  if ((extended & NVME_NVM_ELBAF_PIF_MASK) != 0) format.guard = NvmeFormat::Guard::kByDrive;
  // A storage tag takes the place of some of the address's bits.
  if ((extended & NVME_NVM_ELBAF_STS_MASK) != 0) format.checks_address = false;
  return format;
}

// One placement identifier for each of the namespace's reclaim unit handles, in the drive's order.
std::vector<uint16_t> EnablePlacement(const NvmeNamespace& drive) {
  const int fd = drive.fd.get();
  const Answer<nvme_id_directives> directives;
  // Some drives have it on for good, and refuse this. So only the answer below counts.
  nvme_directive_send_id_endir(
      fd, drive.id, true, static_cast<nvme_directive_dtype>(kPlacementDirective), directives.get());
  const Answer<nvme_fdp_ruh_status> status;
  if (nvme_directive_recv_identify_parameters(fd, drive.id, directives.get()) != 0 ||
      (directives->enabled[0] & (1 << kPlacementDirective)) == 0 ||
      nvme_fdp_reclaim_unit_handle_status(fd, drive.id, status.size(), status.get()) != 0) {
    return {};
  }
  const size_t room = (status.size() - sizeof(nvme_fdp_ruh_status)) / sizeof status->ruhss[0];
  std::vector<uint16_t> handles;
  std::vector<uint16_t> identifiers;
  for (size_t i = 0; i < std::min<size_t>(le16toh(status->nruhsd), room); ++i) {
    if (std::ranges::count(handles, status->ruhss[i].ruhid) > 0) continue;
    handles.push_back(status->ruhss[i].ruhid);
    identifiers.push_back(le16toh(status->ruhss[i].pid));
  }
  return identifiers;
}

}  // namespace

absl::StatusOr<NvmeNamespace> NvmeNamespace::Open(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string name, BlockDeviceName(path));
  NvmeNamespace drive{.fd = Fd(open(path.c_str(), O_RDWR | O_CLOEXEC))};
  if (!drive.fd.valid()) return ErrnoError(errno, fmt::format("cannot open device {}", path));
  const int fd = drive.fd.get();
  const Answer<nvme_id_ctrl> controller;
  const Answer<nvme_id_ns> identity;
  RETURN_IF_ERROR(LibnvmeStatus(nvme_get_nsid(fd, &drive.id), "identify", path));
  RETURN_IF_ERROR(LibnvmeStatus(nvme_identify_ctrl(fd, controller.get()), "identify", path));
  RETURN_IF_ERROR(LibnvmeStatus(nvme_identify_ns(fd, drive.id, identity.get()), "identify", path));
  ASSIGN_OR_RETURN(drive.format, ReadFormat(drive, *controller.get(), *identity.get(), path));
  ASSIGN_OR_RETURN(drive.claim, OpenExclusively("/dev/" + name, /*block=*/true));

  const fs::path sysfs = fs::path("/sys/block") / name;
  ASSIGN_OR_RETURN(drive.max_command_pages, MaxCommandPages(sysfs / "queue"));
  drive.numa_node = NumaNodeOf(sysfs);
  drive.size_bytes = le64toh(identity->nsze) * drive.format.block_bytes;
  drive.has_write_cache = (controller->vwc & NVME_CTRL_VWC_PRESENT) != 0;
  drive.can_trim = (le16toh(controller->oncs) & NVME_CTRL_ONCS_DSM) != 0;

  if ((le32toh(controller->ctratt) & NVME_CTRL_CTRATT_FDPS) == 0) return drive;
  const std::vector<uint16_t> identifiers = EnablePlacement(drive);
  if (identifiers.empty()) return drive;
  // With fewer handles than lifetimes, neighbours share one.
  const size_t used = std::min(identifiers.size(), kLifetimes);
  drive.placement.emplace();
  for (size_t i = 0; i < kLifetimes; ++i)
    (*drive.placement)[i] = identifiers[i * used / kLifetimes];
  return drive;
}

absl::Status NvmeStatus(int result, std::string_view action, const std::string& path) {
  if (result == 0) return absl::OkStatus();
  const std::string context = fmt::format("cannot {} device {}", action, path);
  if (result == -EACCES || result == -EPERM) {
    return absl::FailedPreconditionError(fmt::format(
        "{}: NVMe passthrough needs CAP_SYS_ADMIN; grant it, or name the block device", context));
  }
  if (result == -ENODEV) return GoneError(context);
  if (result < 0) return ErrnoError(-result, context);
  const std::string message = fmt::format("{}: {}", context, nvme_status_to_string(result, false));
  const bool media = nvme_status_code_type(result) == NVME_SCT_MEDIA;
  return WithErrno(media ? absl::DataLossError(message) : absl::InternalError(message), EIO);
}

absl::Status LibnvmeStatus(int result, std::string_view action, const std::string& path) {
  return NvmeStatus(result < 0 ? -errno : result, action, path);
}

}  // namespace redfs::store
