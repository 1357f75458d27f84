#include "server/store/attach.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>

#include "base/directories.h"
#include "base/log.h"
#include "base/random.h"
#include "server/store/drive.h"
#include "server/store/format.h"

namespace redfs::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kIndexPrefix = "index-";
constexpr const char* kLabelFile = "LABEL";

using IndexDirectories = std::map<DeviceId, std::string>;

struct Candidate {
  std::unique_ptr<Drive> device;
  std::optional<DeviceId> id;  // None if it is blank.
  std::string index_directory;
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

// A directory with no label is left from an interrupted format, and ignored.
absl::StatusOr<IndexDirectories> FindIndexes(const StoreOptions& options) {
  IndexDirectories indexes;
  std::error_code error;
  for (fs::directory_iterator entry(options.state_directory, error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    if (!entry->path().filename().string().starts_with(kIndexPrefix)) continue;
    const std::string context = fmt::format("cannot use index {}", entry->path().string());
    const Fd file(open((entry->path() / kLabelFile).c_str(), O_RDONLY | O_CLOEXEC));
    if (!file.valid() && (errno == ENOENT || errno == ENOTDIR)) continue;
    std::string bytes(kPageBytes, '\0');
    if (!file.valid() || read(file.get(), bytes.data(), bytes.size()) < 0) {
      return ErrnoError(errno, context);
    }
    const auto id = DecodeOwnLabel(Label::Kind::kIndex, bytes, options.cluster);
    if (id.ok()) {
      indexes[*id] = entry->path();
    } else if (!absl::IsNotFound(id.status())) {
      return Annotate(id.status(), context);
    }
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
  const auto index = indexes.extract(*id);
  if (!index) {
    return absl::FailedPreconditionError(fmt::format(
        "its index is missing from {}; correct the state directory, or erase the device to start "
        "afresh without its shards",
        options.state_directory));
  }
  candidate.id = *id;
  candidate.index_directory = index.mapped();
  return absl::OkStatus();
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
Task<absl::StatusOr<AttachedDevice>> Format(std::unique_ptr<Drive> device,
                                            const StoreOptions& options, uint64_t memory_bytes) {
  const Label label{options.cluster, DeviceId{RandomId()}};
  const std::string directory =
      fmt::format("{}/{}{:016x}", options.state_directory, kIndexPrefix, Raw(label.device));
  AttachedDevice attached{label.device, device->path()};
  CO_RETURN_IF_ERROR(MakeDirectory(directory));
  CO_ASSIGN_OR_RETURN(attached.index, OpenRocksIndex(directory, IndexMode::kCreate, memory_bytes));
  CO_RETURN_IF_ERROR(LabelIndex(directory, label));

  const Buffer page = AllocatePages(1);
  std::ranges::fill(page.span(), 0);
  std::ranges::copy(label.Encode(Label::Kind::kDevice), page.data());
  const DeviceIo piece{0, page.span(), kLabelOwner};
  CO_RETURN_IF_ERROR(co_await device->Write(std::span(&piece, 1)));
  CO_RETURN_IF_ERROR(device->Flush());
  CO_RETURN_IF_ERROR(SyncParentOf(device->path()));
  LogInfo("formatted {} as device {}", device->path(), ToString(label.device));
  attached.device = std::move(device);
  co_return attached;
}

}  // namespace

Task<absl::StatusOr<std::vector<AttachedDevice>>> AttachDevices(const StoreOptions& options,
                                                                uint64_t index_memory_bytes) {
  CO_ASSIGN_OR_RETURN(IndexDirectories indexes, FindIndexes(options));
  CO_RETURN_IF_ERROR(MakeDirectory(options.state_directory));  // A device's file may be in it.
  std::vector<Candidate> candidates;
  for (const DeviceOptions& device : options.devices) {
    Candidate& candidate = candidates.emplace_back();
    CO_ASSIGN_OR_RETURN(candidate.device, OpenDrive(device.path, device.capacity_bytes));
    CO_RETURN_IF_ERROR(Annotate(Identify(candidate, options, indexes),
                                fmt::format("cannot use device {}", device.path)));
  }
  // These are kept: their devices may only be misnamed or unplugged.
  for (const auto& [id, directory] : indexes) {
    LogWarning("device {} is not here; if it is gone for good, delete {}", ToString(id), directory);
  }

  std::vector<AttachedDevice> devices;
  for (Candidate& candidate : candidates) {
    AttachedDevice& attached = devices.emplace_back();
    if (!candidate.id) {
      Task<absl::StatusOr<AttachedDevice>> format =
          Format(std::move(candidate.device), options, index_memory_bytes);
      CO_ASSIGN_OR_RETURN(attached, co_await format);
      continue;
    }
    attached.id = *candidate.id;
    attached.path = candidate.device->path();
    attached.device = std::move(candidate.device);
    auto index =
        OpenRocksIndex(candidate.index_directory, IndexMode::kExisting, index_memory_bytes);
    if (!index.ok()) {
      co_return Annotate(index.status(),
                         fmt::format("cannot use device {} (erase it to start afresh without its "
                                     "shards)",
                                     attached.path));
    }
    attached.index = *std::move(index);
  }
  co_return devices;
}

}  // namespace redfs::store
