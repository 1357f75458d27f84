#include "fuse/channel.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <sched.h>
#include <sys/stat.h>

#include <cstdio>
#include <cstring>

#include "absl/strings/str_replace.h"
#include "base/log.h"
#include "base/metrics.h"
#include "base/threads.h"

namespace redfs::fuse {
namespace {

constexpr uint64_t kDirectIoAllowMmap = 1ULL << 36;  // Newer than Debian 12's headers.

// Bounds readahead, write-back and asynchronous direct IO together.
constexpr unsigned kMaxBackgroundRequests = 4096;

// The reader gives way to the loop's sockets after this much work, counted in bytes moved.
constexpr size_t kWorkPerTurn = 1 * kMiB;
constexpr size_t kWorkPerRequest = 16 * kKiB;

// Waking a sleeping thread takes longer than a busy program takes to make its next call. So while
// calls follow each other closely, the reader looks for the next one this long before it sleeps.
constexpr Duration kSpinTime = std::chrono::microseconds(50);

// A queue that never runs empty is taken to be no longer than this.
constexpr uint64_t kMaxCatchUpRequests = 2 * kMaxBackgroundRequests;

Counter requests("fuse_requests_total");

std::string OptionString(const MountOptions& options) {
  std::string text = "-osubtype=redfuse,default_permissions,fsname=";
  text += absl::StrReplaceAll(options.source, {{"\\", "\\\\"}, {",", "\\,"}});
  if (options.allow_other) text += ",allow_other";
  if (options.read_only) text += ",ro";
  if (options.suid) text += ",suid";
  if (options.devices) text += ",dev";
  if (!options.exec) text += ",noexec";
  if (options.sync) text += ",sync";
  return text;
}

// INIT can only lower the kernel's readahead. Raising it is for root, and others do without.
void RaiseReadahead(const std::string& path) {
  struct statx mount{};
  if (statx(AT_FDCWD, path.c_str(), AT_STATX_DONT_SYNC, 0, &mount) != 0) return;
  const std::string setting =
      fmt::format("/sys/class/bdi/{}:{}/read_ahead_kb", mount.stx_dev_major, mount.stx_dev_minor);
  const Fd file(open(setting.c_str(), O_WRONLY | O_CLOEXEC));
  if (file.valid()) dprintf(file.get(), "%zu", kMaxRequestBytes / kKiB);
}

// For calls that may wait for the loop, because they touch the mount.
Task<> RunBesideLoop(std::function<void()> work) {
  WorkerPool worker("fuse-mount", 1);
  co_await worker.Run(std::move(work));
}

}  // namespace

Channel::~Channel() {
  if (session_ != nullptr) fuse_session_destroy(session_);
}

MountState& Channel::MountOf(fuse_req_t request) {
  return static_cast<Channel*>(fuse_req_userdata(request))->mount_;
}

Task<absl::Status> Channel::Open(std::string path, MountOptions options,
                                 fuse_lowlevel_ops operations) {
  prefer_cache_ = options.prefer_cache;
  operations.init = Negotiate;
  std::string program = "redfs";
  std::string option_string = OptionString(options);
  char* words[] = {program.data(), option_string.data()};
  fuse_args arguments = FUSE_ARGS_INIT(2, words);
  session_ = fuse_session_new(&arguments, &operations, sizeof operations, this);
  fuse_opt_free_args(&arguments);
  if (session_ == nullptr || fuse_session_mount(session_, path.c_str()) != 0) {
    co_return absl::FailedPreconditionError(fmt::format(
        "cannot mount on {}: run as root, or install fusermount3 (package fuse3) and use a "
        "directory of your own{}",
        path, options.allow_other ? "; allow_other needs user_allow_other in /etc/fuse.conf" : ""));
  }

  const int device = fuse_session_fd(session_);
  const fuse_custom_io io = {.writev = Send, .read = [](int fd, void* bytes, size_t size, void*) {
                               return read(fd, bytes, size);
                             }};
  REDFS_CHECK(fuse_session_custom_io(session_, &io, device) == 0);
  REDFS_CHECK(fcntl(device, F_SETFL, O_NONBLOCK) == 0);
  watch_.emplace(device);
  connected_ = true;
  reader_.Spawn(Serve());
  while (connected_ && !initialized_) co_await changed_.Wait();
  if (!connected_) co_return absl::AbortedError(path + " was unmounted while it was being mounted");

  std::function<void()> raise = [&path] { RaiseReadahead(path); };
  co_await RunBesideLoop(std::move(raise));
  co_return absl::OkStatus();
}

Task<> Channel::StopReading() {
  connected_ = false;
  if (watch_) watch_->Wake();
  return reader_.Join();
}

Task<> Channel::Close() {
  if (!watch_) co_return;
  watch_.reset();
  std::function<void()> unmount = [this] { fuse_session_unmount(session_); };
  co_await RunBesideLoop(std::move(unmount));
}

Task<> Channel::CatchUp() {
  const uint64_t emptied = times_emptied_;
  const uint64_t enough = requests_read_ + kMaxCatchUpRequests;
  while (connected_ && inbox_.has_room() && times_emptied_ == emptied && requests_read_ < enough) {
    watch_->Wake();
    co_await paused_.Wait();
  }
}

Task<> Channel::Serve() {
  std::optional<Instant> idle_since;
  bool prompt = false;  // Whether the last wait for a request was short.
  while (connected_) {
    if (!inbox_.has_room()) {
      paused_.NotifyAll();
      co_await inbox_.RoomFreed();
      continue;
    }
    const int error = inbox_.Read(fuse_session_fd(session_));
    if (error == EAGAIN) {
      ++times_emptied_;
      paused_.NotifyAll();
      if (!idle_since) idle_since = Clock::now();
      if (prompt && Clock::now() - *idle_since < kSpinTime) {
        sched_yield();  // The program may be waiting for this very processor.
        co_await Yield();
      } else {
        co_await watch_->Readable();
      }
      work_this_turn_ = 0;
      continue;
    }
    if (idle_since)
      prompt = Clock::now() - *std::exchange(idle_since, std::nullopt) < 2 * kSpinTime;
    if (error == EINTR || error == ENOENT) continue;  // The request was withdrawn.
    if (error != 0) {
      if (error != ENODEV) LogError("{}", ErrnoError(error, "reading /dev/fuse"));
      break;
    }

    requests.Add();
    ++requests_read_;
    const fuse_buf request = {.size = inbox_.request().size(), .mem = inbox_.request().data()};
    work_this_turn_ += kWorkPerRequest + static_cast<const fuse_in_header*>(request.mem)->len;
    fuse_session_process_buf(session_, &request);
    if (work_this_turn_ >= kWorkPerTurn) {
      paused_.NotifyAll();
      co_await Yield();
      work_this_turn_ = 0;
    }
  }
  connected_ = false;
  changed_.NotifyAll();
  paused_.NotifyAll();
}

void Channel::Negotiate(void* /*self*/, fuse_conn_info* connection) {
  // Never the write-back cache: with it the kernel ignores what other mounts do to a file's size.
  constexpr unsigned kWanted = FUSE_CAP_ASYNC_READ | FUSE_CAP_ASYNC_DIO | FUSE_CAP_AUTO_INVAL_DATA |
                               FUSE_CAP_CACHE_SYMLINKS | FUSE_CAP_DONT_MASK | FUSE_CAP_FLOCK_LOCKS |
                               FUSE_CAP_IOCTL_DIR | FUSE_CAP_POSIX_ACL | FUSE_CAP_POSIX_LOCKS |
                               FUSE_CAP_READDIRPLUS | FUSE_CAP_READDIRPLUS_AUTO;
  connection->want = connection->capable & kWanted;
  connection->max_write = kMaxRequestBytes;
  connection->max_background = kMaxBackgroundRequests;
}

// Adds what libfuse 3.14 cannot ask for. INIT is still the inbox's request.
void Channel::CompleteInitReply(void* reply) {
  const std::span<char> request = inbox_.request().subspan(sizeof(fuse_in_header));
  fuse_init_in offer{};
  std::memcpy(&offer, request.data(), std::min(request.size(), sizeof offer));

  uint64_t extra = FUSE_PARALLEL_DIROPS | FUSE_HANDLE_KILLPRIV_V2;
  if (!prefer_cache_) extra |= kDirectIoAllowMmap;
  extra &= offer.flags | uint64_t{offer.flags2} << 32;
  auto* answer = static_cast<fuse_init_out*>(reply);
  answer->flags |= static_cast<uint32_t>(extra);
  answer->flags2 |= extra >> 32;
  // An unaligned buffer spans one more page. It counts where fs.fuse.max_pages_limit allows it.
  ++answer->max_pages;
  maps_direct_files_ = (extra & kDirectIoAllowMmap) != 0;
  initialized_ = true;
  changed_.NotifyAll();
}

ssize_t Channel::Send(int device, iovec* parts, int count, void* self) {
  const auto* header = static_cast<const fuse_out_header*>(parts[0].iov_base);
  const bool is_reply = header->unique != 0;  // Notifications come from other threads.
  if (is_reply && count > 1) {
    auto& channel = *static_cast<Channel*>(self);
    channel.work_this_turn_ += header->len;
    if (!channel.initialized_) channel.CompleteInitReply(parts[1].iov_base);
    if (std::exchange(channel.parallel_writes_next_, false)) {
      char* end = static_cast<char*>(parts[1].iov_base) + parts[1].iov_len;
      auto* opened = reinterpret_cast<fuse_open_out*>(end - sizeof(fuse_open_out));
      opened->open_flags |= FOPEN_PARALLEL_DIRECT_WRITES;
    }
  }
  return writev(device, parts, count);
}

}  // namespace redfs::fuse
