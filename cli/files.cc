#include "cli/files.h"

#include <fcntl.h>
#include <mntent.h>

#include <array>
#include <cstdio>

#include "base/units.h"

namespace redfs {

absl::StatusOr<Fd> OpenFile(const std::string& path, int flags, mode_t mode) {
  Fd file(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file.valid()) return ErrnoError(errno, path);
  return file;
}

absl::Status WriteAll(const Fd& file, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(file.get(), text.data(), text.size());
    if (count < 0) return ErrnoError(errno);
    text.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadRest(const Fd& file) {
  std::string text;
  std::array<char, 4096> chunk;
  while (text.size() <= kMiB) {
    const ssize_t count = read(file.get(), chunk.data(), chunk.size());
    if (count < 0) return ErrnoError(errno);
    if (count == 0) return text;
    text.append(chunk.data(), count);
  }
  return ErrnoError(EFBIG);
}

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(path, O_RDONLY));
  absl::StatusOr<std::string> text = ReadRest(file);
  if (!text.ok()) return Annotate(text.status(), path);
  return text;
}

absl::Status ReplaceFile(const std::string& path, std::string_view text, mode_t mode) {
  const std::string unfinished = path + kUnfinishedSuffix;
  ASSIGN_OR_RETURN(const Fd file,
                   OpenFile(unfinished, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, mode));
  RETURN_IF_ERROR(Annotate(WriteAll(file, text), path));
  ASSIGN_OR_RETURN(const Fd folder, OpenFile(path.substr(0, path.rfind('/') + 1) + ".", O_RDONLY));
  if (fsync(file.get()) != 0 || rename(unfinished.c_str(), path.c_str()) != 0 ||
      fsync(folder.get()) != 0) {
    return ErrnoError(errno, path);
  }
  return absl::OkStatus();
}

bool TryLock(const Fd& file, short type) {
  const struct flock lock = {.l_type = type};
  return fcntl(file.get(), F_SETLK, &lock) == 0;
}

absl::StatusOr<std::optional<pid_t>> LockHolder(const std::string& path) {
  const absl::StatusOr<Fd> file = OpenFile(path, O_RDONLY);
  if (ErrnoOf(file.status()) == ENOENT) return std::optional<pid_t>();
  RETURN_IF_ERROR(file.status());
  struct flock lock = {.l_type = F_WRLCK};
  if (fcntl(file->get(), F_GETLK, &lock) != 0) return ErrnoError(errno, path);
  if (lock.l_type == F_UNLCK) return std::optional<pid_t>();
  return std::optional(std::max(lock.l_pid, 0));
}

std::vector<MountEntry> ListRedfsMounts() {
  std::vector<MountEntry> mounts;
  FILE* table = setmntent("/proc/self/mounts", "re");
  if (table == nullptr) return mounts;
  while (const mntent* entry = getmntent(table)) {
    if (std::string_view(entry->mnt_type) == "fuse.redfuse") {
      mounts.push_back({entry->mnt_fsname, entry->mnt_dir});
    }
  }
  endmntent(table);
  return mounts;
}

}  // namespace redfs
