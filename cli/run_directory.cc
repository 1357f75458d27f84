#include "cli/run_directory.h"

#include <fcntl.h>

#include "cli/files.h"

namespace redfs {

absl::StatusOr<Fd> RunDirectory::Claim() const {
  ASSIGN_OR_RETURN(Fd file, OpenFile(pid_file_, O_WRONLY | O_CREAT | O_NOFOLLOW));
  if (!TryLock(file, F_WRLCK)) {
    return absl::AlreadyExistsError(
        fmt::format("this server is already running: its process id is in {}", pid_file_));
  }
  ForgetAddress();
  if (ftruncate(file.get(), 0) != 0) return ErrnoError(errno, pid_file_);
  RETURN_IF_ERROR(Annotate(WriteAll(file, fmt::format("{}\n", getpid())), pid_file_));
  return file;
}

absl::Status RunDirectory::Announce(const Address& address) const {
  return ReplaceFile(address_file_, address.ToString() + "\n");
}

absl::Status RunDirectory::AnnounceMetrics(const Address& address) const {
  return ReplaceFile(metrics_file_, address.ToString() + "\n");
}

absl::StatusOr<std::optional<pid_t>> RunDirectory::Owner() const { return LockHolder(pid_file_); }

absl::StatusOr<Address> RunDirectory::AnnouncedAddress() const {
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(address_file_));
  return Address::Parse(text.substr(0, text.find('\n')));
}

void RunDirectory::ForgetAddress() const {
  unlink(address_file_.c_str());
  unlink(metrics_file_.c_str());
}

}  // namespace redfs
