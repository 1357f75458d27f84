#include "usrbio/shared_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <linux/openat2.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <fstream>
#include <string>

#include "base/buffer.h"
#include "base/check.h"
#include "base/log.h"
#include "base/metrics.h"

namespace redfs::usrbio {
namespace {

Counter unsealed_bytes("usrbio_unsealed_copied_bytes_total");

absl::StatusOr<Fd> LocateInProc(const Caller& caller, std::string_view name) {
  if (caller.pid <= 0) return ErrnoError(ESRCH, "the caller is outside the daemon's pid namespace");
  const std::string path = fmt::format("/proc/{}/{}", caller.pid, name);
  Fd located(open(path.c_str(), O_PATH | O_CLOEXEC));
  if (!located.valid()) return ErrnoError(errno == ENOENT ? EBADF : errno, path);
  return located;
}

// The daemon may be root, so it must open nothing that the caller could not. Ownership also proves
// that the pid still meant the caller.
absl::StatusOr<Fd> OpenOwned(const Caller& caller, const Fd& located, int64_t file_system,
                             mode_t type) {
  struct statfs holder{};
  struct stat file{};
  if (fstatfs(located.get(), &holder) != 0) return ErrnoError(errno);
  if (holder.f_type != file_system) return ErrnoError(EINVAL, "the wrong kind of file");
  if (fstat(located.get(), &file) != 0) return ErrnoError(errno);
  if ((file.st_mode & S_IFMT) != type) return ErrnoError(EINVAL, "the wrong kind of file");
  constexpr mode_t kReadWrite = S_IRUSR | S_IWUSR;
  if (file.st_uid != caller.uid || (file.st_mode & kReadWrite) != kReadWrite) {
    return ErrnoError(EACCES, "the file is not the caller's to read and write");
  }
  // Without O_NONBLOCK, a lease on the file would hold the open up.
  const std::string path = fmt::format("/proc/self/fd/{}", located.get());
  Fd opened(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  if (!opened.valid()) return ErrnoError(errno);
  return opened;
}

}  // namespace

absl::StatusOr<Fd> LocateDescriptor(const Caller& caller, int64_t fd) {
  return LocateInProc(caller, fmt::format("fd/{}", fd));
}

absl::StatusOr<Fd> LocateShmFile(const Caller& caller, std::string_view path) {
  constexpr std::string_view kDirectory = "/dev/shm/";
  if (!path.starts_with(kDirectory) ||
      path.find('/', kDirectory.size()) != std::string_view::npos) {
    return ErrnoError(EINVAL, "the target is not directly in /dev/shm");
  }
  ASSIGN_OR_RETURN(const Fd root, LocateInProc(caller, "root"));
  const open_how how = {.flags = O_PATH | O_NOFOLLOW | O_CLOEXEC,
                        .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
  const std::string name(path);
  Fd located(static_cast<int>(syscall(SYS_openat2, root.get(), name.c_str(), &how, sizeof how)));
  if (!located.valid()) return ErrnoError(errno, path);
  return located;
}

absl::StatusOr<Fd> OpenPipe(const Caller& caller, const Fd& located) {
  return OpenOwned(caller, located, PIPEFS_MAGIC, S_IFIFO);
}

absl::StatusOr<pid_t> ProcessOf(const Caller& caller) {
  std::ifstream status(fmt::format("/proc/{}/status", caller.pid));
  constexpr std::string_view kField = "Tgid:";
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(kField)) return std::stoi(line.substr(kField.size()));
  }
  return ErrnoError(ESRCH);
}

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Map(const Caller& caller,
                                                                const Fd& located,
                                                                uint64_t max_bytes) {
  ASSIGN_OR_RETURN(const Fd fd, OpenOwned(caller, located, TMPFS_MAGIC, S_IFREG));
  // The seal comes first, since only then is the size a lower bound for good.
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  struct stat file{};
  if (seals < 0 || fstat(fd.get(), &file) != 0) return ErrnoError(errno);
  const auto size = static_cast<uint64_t>(file.st_size);
  if (size > max_bytes) return ErrnoError(EDQUOT, "too much registered memory");

  // The lock belongs to the open file, which the mapping keeps.
  const struct flock lock = {.l_type = F_RDLCK};
  if (fcntl(fd.get(), F_OFD_SETLK, &lock) != 0) return ErrnoError(errno);
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  if (address == MAP_FAILED) return ErrnoError(errno);
  madvise(address, size, MADV_DONTDUMP);
  madvise(address, size, MADV_DONTFORK);
  std::unique_ptr<SharedMemory> memory(new SharedMemory({static_cast<char*>(address), size},
                                                        file.st_ino, (seals & F_SEAL_SHRINK) != 0));
  if (!memory->sealed_) return memory;
  absl::StatusOr<std::unique_ptr<MemoryRegion>> region = MemoryRegion::Add(memory->bytes_);
  if (!region.ok()) {
    // The caller gets only an errno.
    thread_local LogLimiter log;
    if (log.Allow()) LogWarning("refused a buffer of user {}: {}", caller.uid, region.status());
    return region.status();
  }
  memory->region_ = *std::move(region);
  return memory;
}

SharedMemory::~SharedMemory() {
  region_.reset();
  munmap(bytes_.data(), bytes_.size());
}

std::span<char> SharedMemory::bytes() const {
  REDFS_CHECK(sealed_);
  return bytes_;
}

absl::Status SharedMemory::CopyOut(uint64_t offset, std::span<char> destination) const {
  return Copy(offset, destination, /*inwards=*/false);
}

absl::Status SharedMemory::CopyIn(uint64_t offset, std::span<char> source) const {
  return Copy(offset, source, /*inwards=*/true);
}

absl::Status SharedMemory::Copy(uint64_t offset, std::span<char> own, bool inwards) const {
  REDFS_CHECK(offset <= size() && own.size() <= size() - offset);
  char* shared = bytes_.data() + offset;
  if (sealed_) {
    CopyPayload({inwards ? own.data() : shared, own.size()}, inwards ? shared : own.data());
    return absl::OkStatus();
  }
  unsealed_bytes.Add(own.size());
  // When the kernel copies, a missing page is an error instead of a signal.
  const iovec local = {own.data(), own.size()};
  const iovec remote = {shared, own.size()};
  const ssize_t copied =
      (inwards ? process_vm_writev : process_vm_readv)(getpid(), &local, 1, &remote, 1, 0);
  if (copied == std::ssize(own)) return absl::OkStatus();
  return ErrnoError(copied < 0 ? errno : EFAULT);
}

}  // namespace redfs::usrbio
