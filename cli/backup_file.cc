#include "cli/backup_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>

#include "base/directories.h"
#include "base/units.h"
#include "cli/files.h"

namespace redfs {
namespace {

bool MayReplace(const std::string& path) {
  struct stat about = {};
  if (lstat(path.c_str(), &about) != 0) return errno == ENOENT;
  if (!S_ISREG(about.st_mode)) return false;
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string start(meta::kBackupMagic.size(), '\0');
  const ssize_t count = read(file.get(), start.data(), start.size());
  return count == 0 || start == meta::kBackupMagic;
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileSink>> FileSink::Create(const std::string& path) {
  if (!MayReplace(path)) {
    return absl::AlreadyExistsError(
        fmt::format("{} is neither a new file nor an earlier backup, so it was left alone", path));
  }
  std::unique_ptr<FileSink> sink(new FileSink(path));
  sink->file_ = Fd(mkostemp(sink->unfinished_.data(), O_CLOEXEC));
  if (!sink->file_.valid()) return ErrnoError(errno, path);
  return sink;
}

FileSink::~FileSink() {
  if (file_.valid()) unlink(unfinished_.c_str());
}

Task<absl::Status> FileSink::Write(std::string bytes) {
  bytes_ += bytes.size();
  co_return Annotate(WriteAll(file_, bytes), path_);
}

absl::Status FileSink::Finish() {
  if (fsync(file_.get()) != 0 || rename(unfinished_.c_str(), path_.c_str()) != 0) {
    return ErrnoError(errno, path_);
  }
  file_ = Fd();
  return SyncParentOf(path_);
}

// By offset, which refuses a pipe: a backup is read twice.
Task<absl::StatusOr<std::string>> FileSource::Read() {
  if (!file_.valid()) file_ = Fd(open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  std::string bytes(kMiB, '\0');
  const ssize_t count = file_.valid() ? pread(file_.get(), bytes.data(), kMiB, offset_) : -1;
  if (count < 0) co_return ErrnoError(errno);
  offset_ += count;
  bytes.resize(count);
  co_return bytes;
}

}  // namespace redfs
