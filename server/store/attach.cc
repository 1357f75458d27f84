#include "server/store/attach.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>

#include "base/checksum.h"
#include "base/directories.h"
#include "base/log.h"
#include "base/random.h"
#include "server/store/drive.h"
#include "server/store/format.h"
#include "server/store/locality.h"

namespace redfs::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexPrefix = "index-";
constexpr const char* kLabelFile = "LABEL";
constexpr const char* kPathFile = "PATH";

using IndexDirectories = std::map<DeviceId, std::string>;

struct Candidate {
  std::unique_ptr<Drive> device;
  std::optional<DeviceId> id;  // None if it is blank.
  std::string index_directory;
  absl::Status failure;
};

absl::StatusOr<DeviceId> DecodeOwnLabel(Label::Kind kind, std::string_view bytes,
                                        ClusterId cluster) {
  ASSIGN_OR_RETURN(const Label label, Label::Decode(kind, bytes));
  if (label.cluster == cluster) return label.device;
  return absl::FailedPreconditionError(
      fmt::format("it belongs to cluster {:016x}, not to {:016x}; correct the configuration, or "
                  "erase it if its data is no longer needed",
                  Raw(label.cluster), Raw(cluster)));
}

absl::StatusOr<DeviceId> ReadIndexLabel(const fs::path& directory, ClusterId cluster) {
  const Fd file(open((directory / kLabelFile).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid() && (errno == ENOENT || errno == ENOTDIR)) return absl::NotFoundError("");
  std::string bytes(kPageBytes, '\0');
  if (!file.valid() || read(file.get(), bytes.data(), bytes.size()) < 0) return ErrnoError(errno);
  return DecodeOwnLabel(Label::Kind::kIndex, bytes, cluster);
}

// A directory with no label is left from an interrupted format, and ignored.
absl::StatusOr<IndexDirectories> FindIndexes(const StoreOptions& options) {
  IndexDirectories indexes;
  std::error_code error;
  for (fs::directory_iterator entry(options.state_directory, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    if (!entry->path().filename().string().starts_with(kIndexPrefix)) continue;
    const auto id = ReadIndexLabel(entry->path(), options.cluster);
    if (id.ok()) indexes[*id] = entry->path();
    if (id.ok() || absl::IsNotFound(id.status())) continue;
    absl::Status status =
        Annotate(id.status(), fmt::format("cannot use index {}", entry->path().string()));
    if (!IsDeviceFault(status)) return status;
    LogError("{}", status);
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    return ErrnoError(error.value(), fmt::format("cannot list {}", options.state_directory));
  }
  return indexes;
}

// Finds out whose the device is, and takes its index out of `indexes`.
absl::Status Identify(Candidate& candidate, const StoreOptions& options,
                      IndexDirectories& indexes) {
  ASSIGN_OR_RETURN(const std::string page, candidate.device->ReadFirstPage());
  const auto id = DecodeOwnLabel(Label::Kind::kDevice, page, options.cluster);
  if (absl::IsNotFound(id.status())) {
    ASSIGN_OR_RETURN(const bool blank, candidate.device->IsBlank());
    if (blank) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "it holds data that is not RedFS's; name another device, or erase this one if its data is "
        "no longer needed");
  }
  RETURN_IF_ERROR(id.status());
  candidate.id = *id;
  const auto index = indexes.extract(*id);
  if (!index) {
    return absl::DataLossError(fmt::format(
        "its index is missing from {}; correct the state directory, or erase the device to start "
        "afresh without its shards",
        options.state_directory));
  }
  candidate.index_directory = index.mapped();
  return absl::OkStatus();
}

absl::Status Examine(Candidate& candidate, const DeviceOptions& device, const StoreOptions& options,
                     IndexDirectories& indexes) {
  ASSIGN_OR_RETURN(candidate.device, OpenDrive(device.path, device.capacity_bytes));
  return Annotate(Identify(candidate, options, indexes),
                  fmt::format("cannot use device {}", device.path));
}

// Damaged labels and missing indexes pass for faults only beside a device that is known to be this
// node's. With none, the configuration is the likelier cause.
absl::Status CheckFaults(const std::vector<Candidate>& candidates) {
  const bool any_known = std::ranges::any_of(
      candidates, [](const Candidate& one) { return one.failure.ok() && one.id.has_value(); });
  for (const Candidate& candidate : candidates) {
    if (candidate.failure.ok()) continue;
    if (!IsDeviceFault(candidate.failure) || (absl::IsDataLoss(candidate.failure) && !any_known)) {
      return candidate.failure;
    }
  }
  return absl::OkStatus();
}

// The note is only a hint, for naming the device once its label cannot be read.
void NotePath(const fs::path& index_directory, const std::string& path) {
  std::ofstream(index_directory / kPathFile) << path;
}

// The id of the device that was last at `path`, or else one that stands for the place.
DeviceId GuessId(const StoreOptions& options, const std::string& path, IndexDirectories& indexes) {
  for (const auto& [id, directory] : indexes) {
    std::string noted;
    std::getline(std::ifstream(fs::path(directory) / kPathFile), noted, '\0');
    if (noted == path) return indexes.extract(id).key();
  }
  return DeviceId{uint64_t{ExtendCrc32c(UINT32_MAX, options.name)} << 32 |
                  ExtendCrc32c(UINT32_MAX, path)};
}

absl::Status LabelIndex(const std::string& directory, const Label& label) {
  const std::string path = fs::path(directory) / kLabelFile;
  const std::string bytes = label.Encode(Label::Kind::kIndex);
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_SYNC | O_CLOEXEC, 0600));
  if (!file.valid() || write(file.get(), bytes.data(), bytes.size()) != std::ssize(bytes)) {
    return ErrnoError(errno, fmt::format("cannot write {}", path));
  }
  return SyncDirectory(directory);
}

// The device's label comes last, so a device that has one has an index too.
Task<absl::StatusOr<std::unique_ptr<Index>>> Format(Candidate& blank, const StoreOptions& options,
                                                    uint64_t memory_bytes) {
  Drive& device = *blank.device;
  const Label label{options.cluster, DeviceId{RandomId()}};
  const std::string directory =
      fmt::format("{}/{}{:016x}", options.state_directory, kIndexPrefix, Raw(label.device));
  CO_RETURN_IF_ERROR(MakeDirectory(directory));
  CO_ASSIGN_OR_RETURN(auto index, OpenRocksIndex(directory, IndexMode::kCreate, memory_bytes));
  CO_RETURN_IF_ERROR(LabelIndex(directory, label));

  const Buffer page = AllocatePages(1);
  std::ranges::fill(page.span(), 0);
  std::ranges::copy(label.Encode(Label::Kind::kDevice), page.data());
  const DeviceIo piece{0, page.span(), kLabelOwner};
  CO_RETURN_IF_ERROR(co_await device.Write(std::span(&piece, 1)));
  CO_RETURN_IF_ERROR(device.Flush());
  CO_RETURN_IF_ERROR(SyncParentOf(device.path()));
  LogInfo("formatted {} as device {}", device.path(), ToString(label.device));
  blank.id = label.device;
  blank.index_directory = directory;
  co_return index;
}

Task<absl::StatusOr<std::unique_ptr<Index>>> OpenIndex(Candidate& candidate,
                                                       const StoreOptions& options,
                                                       uint64_t memory_bytes) {
  CO_RETURN_IF_ERROR(candidate.failure);
  if (!candidate.id) co_return co_await Format(candidate, options, memory_bytes);
  auto index = OpenRocksIndex(candidate.index_directory, IndexMode::kExisting, memory_bytes);
  if (index.ok()) co_return index;
  co_return Annotate(
      index.status(),
      fmt::format("cannot use device {} (erase it to start afresh without its shards)",
                  candidate.device->path()));
}

}  // namespace

bool IsDeviceFault(const absl::Status& error) {
  constexpr std::array kOfTheSetUp = {EACCES, EPERM, EMFILE, ENFILE, ENOMEM};
  return !absl::IsFailedPrecondition(error) && !absl::IsInvalidArgument(error) &&
         std::ranges::count(kOfTheSetUp, ErrnoOf(error)) == 0;
}

Task<absl::StatusOr<std::vector<AttachedDevice>>> AttachDevices(const StoreOptions& options,
                                                                uint64_t index_memory_bytes) {
  CO_ASSIGN_OR_RETURN(IndexDirectories indexes, FindIndexes(options));
  CO_RETURN_IF_ERROR(MakeDirectory(options.state_directory));  // A device's file may be in it.
  std::vector<Candidate> candidates(options.devices.size());
  for (size_t i = 0; i < candidates.size(); ++i) {
    candidates[i].failure = Examine(candidates[i], options.devices[i], options, indexes);
  }
  CO_RETURN_IF_ERROR(CheckFaults(candidates));

  std::vector<AttachedDevice> devices;
  for (size_t i = 0; i < candidates.size(); ++i) {
    Candidate& candidate = candidates[i];
    const DeviceOptions& wanted = options.devices[i];
    auto index = co_await OpenIndex(candidate, options, index_memory_bytes);
    AttachedDevice& attached = devices.emplace_back();
    attached.id = candidate.id ? *candidate.id : GuessId(options, wanted.path, indexes);
    attached.path = wanted.path;
    attached.failure = index.status();
    attached.device_class = wanted.device_class;
    attached.numa_node = wanted.numa_node;
    if (!index.ok()) continue;
    NotePath(candidate.index_directory, wanted.path);
    if (!wanted.numa_node && HasSeveralNumaNodes()) {
      attached.numa_node = candidate.device->numa_node();
    }
    attached.device = std::move(candidate.device);
    attached.index = *std::move(index);
  }
  // These are kept: their devices may only be misnamed or unplugged.
  for (const auto& [id, directory] : indexes) {
    LogWarning("device {} is not here; if it is gone for good, delete {}", ToString(id), directory);
  }
  co_return devices;
}

}  // namespace redfs::store
