#include "fuse/inspect.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <climits>
#include <iomanip>
#include <sstream>

#include "base/fd.h"
#include "fuse/inspect_protocol.h"
#include "proto/meta_wire.h"

namespace redfs {
namespace {

using fuse::Topic;

// A layout comes in ranges, and is fetched again if the file changes between them.
constexpr int kMaxLayoutAttempts = 10;

absl::Status NotOnRedfs(const std::string& path) {
  return absl::InvalidArgumentError(
      path + " is not on a RedFS mount; `findmnt -t fuse.redfuse` lists the mounts");
}

// Opening a device or a FIFO could have effects of its own.
absl::StatusOr<Fd> OpenToAsk(const std::string& path, struct stat& info) {
  if (stat(path.c_str(), &info) != 0) return ErrnoError(errno, path);
  if (!S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode)) {
    return absl::InvalidArgumentError(path + " is neither a regular file nor a directory");
  }
  Fd file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  if (!file.valid() || fstat(file.get(), &info) != 0) return ErrnoError(errno, path);
  return file;
}

absl::StatusOr<std::string> Ask(const std::string& path, const Fd& file, Topic topic,
                                uint64_t file_offset = 0) {
  fuse::Inspection inspection{.topic = topic, .file_offset = file_offset};
  std::string answer;
  do {
    inspection.position = answer.size();
    if (ioctl(file.get(), fuse::kInspectCommand, &inspection) != 0) {
      const bool unknown = errno == ENOTTY || errno == EINVAL || errno == EOPNOTSUPP;
      return unknown ? NotOnRedfs(path) : ErrnoError(errno, path);
    }
    answer.append(inspection.part,
                  std::min(sizeof inspection.part, inspection.total_bytes - answer.size()));
  } while (answer.size() < inspection.total_bytes);
  return answer;
}

template <typename Message>
absl::StatusOr<Message> AskFor(const std::string& path, const Fd& file, Topic topic,
                               uint64_t file_offset = 0) {
  ASSIGN_OR_RETURN(const std::string answer, Ask(path, file, topic, file_offset));
  Message message;
  if (!message.ParseFromString(answer)) return NotOnRedfs(path);
  return message;
}

// Returns false if the file changed meanwhile.
absl::StatusOr<bool> FetchRanges(const std::string& path, const Fd& file, FileLayout& layout) {
  ExtentMap extents;
  std::map<GroupId, Group> groups;
  for (uint64_t offset = 0; offset < kMaxFileBytes;) {
    ASSIGN_OR_RETURN(const auto content, AskFor<wire::Content>(path, file, Topic::kLayout, offset));
    ASSIGN_OR_RETURN(const LayoutRange range, FromWire(content));
    if (range.end <= offset) return NotOnRedfs(path);
    if (offset > 0 && range.state.version != layout.state.version) return false;
    layout.state = range.state;
    for (const Extent& extent : range.extents) extents.Insert(extent);
    for (const Group& group : range.groups) groups.emplace(group.id, group);
    offset = range.end;
  }
  layout.extents = extents.All();
  for (const Extent& extent : layout.extents) {
    if (auto group = groups.extract(extent.group)) layout.groups.push_back(group.mapped());
  }
  return true;
}

std::istream& operator>>(std::istream& words, MountActivity::Usage& usage) {
  return words >> usage.read_bytes >> usage.written_bytes >> usage.requests;
}

// Reads the rest of a line that began with `kind`.
void ParseLine(const std::string& kind, std::istream& words, MountActivity& activity) {
  MountReport& report = activity.report;
  std::string name;
  if (kind == "pid") {
    words >> report.pid;
  } else if (kind == "counter" && words >> name) {
    words >> report.counters[name];
  } else if (kind == "gauge" && words >> name) {
    words >> report.gauges[name];
  } else if (kind == "latency" && words >> name) {
    Histogram::Values& values = report.latencies[name];
    words >> values.total_nanoseconds;
    for (uint64_t& count : values.counts) words >> count;
  } else if (uint64_t inode = 0; kind == "file" && words >> inode) {
    words >> activity.files.emplace_back(MountActivity::File{InodeId{inode}}).usage;
  } else if (kind == "process") {
    MountActivity::Process& process = activity.processes.emplace_back();
    words >> process.pid >> process.usage >> process.user >> std::quoted(process.name);
  }
}

absl::StatusOr<MountActivity> ParseActivity(const std::string& path, const std::string& text) {
  MountActivity activity;
  std::istringstream words(text);
  for (std::string kind; words >> kind;) ParseLine(kind, words, activity);
  if (activity.report.pid == 0) return NotOnRedfs(path);
  return activity;
}

}  // namespace

absl::StatusOr<FileLayout> InspectFile(const std::string& path) {
  struct stat info{};
  ASSIGN_OR_RETURN(const Fd file, OpenToAsk(path, info));
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(path + " is a directory; only a regular file has a layout");
  }
  FileLayout layout{.inode = InodeId{info.st_ino}};
  ASSIGN_OR_RETURN(const auto map, AskFor<wire::ClusterMap>(path, file, Topic::kClusterMap));
  layout.cluster = FromWire(map);
  for (int attempt = 0; attempt < kMaxLayoutAttempts; ++attempt) {
    ASSIGN_OR_RETURN(const bool whole, FetchRanges(path, file, layout));
    if (whole) return layout;
  }
  return absl::AbortedError(path + " keeps changing; try again when its writer has paused");
}

absl::StatusOr<MountReport> InspectMount(const std::string& path) {
  struct stat info{};
  ASSIGN_OR_RETURN(const Fd file, OpenToAsk(path, info));
  ASSIGN_OR_RETURN(const std::string text, Ask(path, file, Topic::kReport));
  ASSIGN_OR_RETURN(MountActivity activity, ParseActivity(path, text));
  return std::move(activity.report);
}

absl::StatusOr<MountWatch> MountWatch::Open(const std::string& path) {
  struct stat info{};
  ASSIGN_OR_RETURN(Fd folder, OpenToAsk(path, info));
  return MountWatch(path, std::move(folder));
}

absl::StatusOr<MountActivity> MountWatch::Take() const {
  const absl::StatusOr<std::string> text = Ask(path_, folder_, Topic::kActivity);
  if (ErrnoOf(text.status()) == EBUSY) {
    return absl::ResourceExhaustedError(path_ + " has too many watchers; end another `redfs top`");
  }
  RETURN_IF_ERROR(text.status());
  return ParseActivity(path_, *text);
}

std::optional<std::string> MountWatch::PathOf(InodeId inode) const {
  std::string path;
  Fd below;
  for (const Fd* folder = &folder_; folder->valid() && path.size() < PATH_MAX; folder = &below) {
    const absl::StatusOr<std::string> name = Ask(path_, *folder, Topic::kNextName, Raw(inode));
    if (!name.ok()) break;
    path += *name;
    if (!name->ends_with('/')) return path;
    below = Fd(openat(folder->get(), name->c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  }
  return std::nullopt;
}

}  // namespace redfs
