#include "fuse/mount.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_split.h"
#include "fuse/calls.h"

namespace redfs {
namespace {

struct Flag {
  std::string_view on;
  std::string_view off;
  bool MountOptions::* member;
};

constexpr Flag kFlags[] = {
    {"ro", "rw", &MountOptions::read_only},
    {"suid", "nosuid", &MountOptions::suid},
    {"dev", "nodev", &MountOptions::devices},
    {"exec", "noexec", &MountOptions::exec},
    {"sync", "async", &MountOptions::sync},
    {"allow_other", "noallow_other", &MountOptions::allow_other},
    {"prefer_cache", "noprefer_cache", &MountOptions::prefer_cache},
    {"hf3fs", "nohf3fs", &MountOptions::hf3fs},
};

// Reads never set atime, and directory changes and permission checks are as these ask anyway.
constexpr std::string_view kFlagsWithoutEffect[] = {
    "atime",       "noatime",       "diratime", "nodiratime", "relatime", "norelatime",
    "strictatime", "nostrictatime", "lazytime", "nolazytime", "dirsync",  "default_permissions",
    "defaults",
};

absl::Status CheckDevice() {
  const Fd device(open("/dev/fuse", O_RDWR | O_CLOEXEC));
  if (device.valid()) return absl::OkStatus();
  const char* remedy = errno == EACCES ? "run as root, or have root run `chmod 666 /dev/fuse`"
                                       : "run `modprobe fuse`, or start the container with "
                                         "`--device /dev/fuse --cap-add SYS_ADMIN`";
  return absl::FailedPreconditionError(
      fmt::format("{}; {}", ErrnoError(errno, "cannot open /dev/fuse"), remedy));
}

Task<absl::StatusOr<InodeId>> FindRoot(MetaClient& names, std::string subdirectory) {
  const std::vector<std::string> steps = absl::StrSplit(subdirectory, '/', absl::SkipEmpty());
  InodeId root = kRootInode;
  for (const std::string& step : steps) {
    const absl::StatusOr<InodeView> view = co_await names.Lookup(root, step);
    absl::Status status = view.status();
    if (status.ok() && !S_ISDIR(view->attributes.mode)) status = ErrnoError(ENOTDIR);
    if (!status.ok()) {
      co_return absl::InvalidArgumentError(
          fmt::format("cannot mount the subdirectory {}: {}; mount the whole file system and make "
                      "that directory first",
                      subdirectory, status));
    }
    root = view->attributes.inode;
  }
  co_return root;
}

class FuseMount final : public Mount {
 public:
  FuseMount(FileSystem& files, InodeId root) : state_(files, root) {}

  Task<absl::Status> Connect(std::string path, MountOptions options) {
    CO_ASSIGN_OR_RETURN(state_.space.usage, co_await state_.files.GetSpaceUsage());
    state_.sync = options.sync;
    state_.names.SetKernelCache(&state_.coherence);
    const auto calls = options.hf3fs ? fuse::OperationsWithHf3fsDirectory() : fuse::Operations();
    const absl::Status status =
        co_await state_.channel.Open(std::move(path), std::move(options), calls);
    if (!status.ok()) co_await Disconnect();
    co_return status;
  }

  void SetControlHandler(ControlHandler* handler) override { state_.control = handler; }
  PageCache& page_cache() override { return state_.coherence; }

  void RequestStop() override {
    stop_requested_ = true;
    state_.channel.changed().NotifyAll();
  }

  Task<> WaitUntilUnmounted() override {
    while (state_.channel.connected() && !stop_requested_) co_await state_.channel.changed().Wait();
  }

  Task<absl::Status> Stop() override {
    absl::Status status = co_await state_.files.Stop();
    co_await Disconnect();
    co_return status;
  }

 private:
  Task<> Disconnect() {
    state_.names.SetKernelCache(nullptr);
    co_await state_.coherence.Stop();
    co_await state_.channel.StopReading();
    co_await state_.calls.Join();
    co_await state_.channel.Close();
    // An unmount need not send RELEASE.
    for (const auto& [id, open] : std::exchange(state_.opens, {})) {
      if (open->controlled && state_.control != nullptr) state_.control->OnReleased(id);
    }
  }

  fuse::MountState state_;
  bool stop_requested_ = false;
};

}  // namespace

bool MountOptions::SetFlag(std::string_view option) {
  for (const Flag& flag : kFlags) {
    if (option == flag.on || option == flag.off) {
      this->*flag.member = option == flag.on;
      return true;
    }
  }
  return std::ranges::count(kFlagsWithoutEffect, option) > 0;
}

absl::Status CheckMountPoint(const std::string& path) {
  struct statx info{};
  // The kernel may still have the attributes of a dead mount.
  const int error =
      statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_TYPE, &info) == 0 ? 0 : errno;
  std::string problem;
  if (error == ENOTCONN || error == ECONNABORTED) {
    problem = fmt::format("it holds a mount whose daemon has gone; run `{} {}` first",
                          geteuid() == 0 ? "umount -l" : "fusermount3 -uz", path);
  } else if (error == ENOENT) {
    problem = fmt::format("it does not exist; run `mkdir -p {}` first", path);
  } else if (error != 0) {
    problem = fmt::format("{}; choose another directory", ErrnoError(error));
  } else if (!S_ISDIR(info.stx_mode)) {
    problem = "it is not a directory; choose an empty directory";
  } else {
    return CheckDevice();
  }
  return absl::FailedPreconditionError(fmt::format("cannot mount on {}: {}", path, problem));
}

Task<absl::StatusOr<std::unique_ptr<Mount>>> Mount::Start(FileSystem& file_system, std::string path,
                                                          MountOptions options) {
  CO_RETURN_IF_ERROR(CheckMountPoint(path));
  // Unmounting needs a path that holds wherever the process has moved to.
  char resolved[PATH_MAX];
  if (realpath(path.c_str(), resolved) == nullptr) co_return ErrnoError(errno, path);
  path = resolved;

  CO_ASSIGN_OR_RETURN(const InodeId root,
                      co_await FindRoot(file_system.names(), options.subdirectory));
  auto mount = std::make_unique<FuseMount>(file_system, root);
  CO_RETURN_IF_ERROR(co_await mount->Connect(std::move(path), std::move(options)));
  co_return std::unique_ptr<Mount>(std::move(mount));
}

}  // namespace redfs
