#include "server/meta/state_directory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>

#include "base/directories.h"

namespace redfs::meta {

absl::StatusOr<uint64_t> StateDirectory::Lock() {
  RETURN_IF_ERROR(MakeDirectory(path_));
  lock_ = Fd(open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  struct stat folder = {};
  if (!lock_.valid() || fstat(lock_.get(), &folder) != 0) return ErrnoError(errno, path_);
  if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::FailedPreconditionError(
        path_ + " is in use by another metadata server; stop it, or give each its own `state`");
  }
  // Unlike anything in the folder, these are not copied along with it.
  constexpr const char* kBootIdPath = "/proc/sys/kernel/random/boot_id";
  std::string boot;
  if (!(std::ifstream(kBootIdPath) >> boot)) return ErrnoError(errno, kBootIdPath);
  return std::hash<std::string>()(fmt::format("{} {} {}", boot, folder.st_dev, folder.st_ino)) | 1;
}

bool StateDirectory::UsesDatabase() const { return access(database_note().c_str(), F_OK) == 0; }

absl::Status StateDirectory::SetUsesDatabase(bool uses) const {
  if (uses == UsesDatabase()) return absl::OkStatus();
  const std::string note = database_note();
  const bool done = uses ? Fd(open(note.c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600)).valid()
                         : unlink(note.c_str()) == 0;
  return done ? SyncDirectory(path_) : ErrnoError(errno, note);
}

absl::Status StateDirectory::CheckUnused() const {
  if (UsesDatabase()) {
    return absl::FailedPreconditionError(fmt::format(
        "it is empty, but this server has used one that was not; check `database`, or run `redfs "
        "restore`, or delete {} to start again with no files",
        database_note()));
  }
  if (access(embedded_store().c_str(), F_OK) != 0) return absl::OkStatus();
  return absl::FailedPreconditionError(
      fmt::format("it is empty, and the metadata is in {}; move it with `redfs backup` and `redfs "
                  "restore`, or take `database` out of the configuration",
                  embedded_store()));
}

}  // namespace redfs::meta
