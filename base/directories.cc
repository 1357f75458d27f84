#include "base/directories.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/fd.h"

namespace redfs {
namespace {

namespace fs = std::filesystem;

absl::Status Make(const fs::path& path, mode_t mode) {
  if (path.has_relative_path() && !path.has_filename()) return Make(path.parent_path(), mode);
  std::error_code absent;
  if (fs::is_directory(path, absent)) return absl::OkStatus();
  if (path.has_parent_path()) RETURN_IF_ERROR(Make(path.parent_path(), ACCESSPERMS));
  if (mkdir(path.c_str(), mode) != 0) {
    const int error = errno;
    if (!fs::is_directory(path, absent)) {
      return ErrnoError(error, fmt::format("cannot create {}", path.string()));
    }
  }
  return SyncParentOf(path);
}

}  // namespace

absl::Status SyncDirectory(const std::string& path) {
  const Fd fd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (fd.valid() && fsync(fd.get()) == 0) return absl::OkStatus();
  return ErrnoError(errno, fmt::format("cannot sync {}", path));
}

absl::Status SyncParentOf(const std::string& path) {
  std::error_code error;
  const fs::path real = fs::canonical(path, error);
  return error ? ErrnoError(error.value(), path) : SyncDirectory(real.parent_path());
}

absl::Status MakeDirectory(const std::string& path) { return Make(path, S_IRWXU); }

}  // namespace redfs
