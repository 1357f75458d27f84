#include "fuse/inspect.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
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
  std::istringstream lines(text);
  MountReport report;
  std::string name;
  if (!(lines >> name >> report.pid)) return NotOnRedfs(path);
  for (uint64_t value = 0; lines >> name >> value;) report.counters[name] = value;
  return report;
}

}  // namespace redfs
