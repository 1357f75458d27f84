#include "fuse/call.h"

#include <fcntl.h>

#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>

#include "base/log.h"
#include "base/metrics.h"
#include "fuse/mount_state.h"

namespace redfs::fuse {
namespace {

constexpr Duration kWatchPeriod = std::chrono::milliseconds(500);
constexpr Duration kStalledAfter = std::chrono::seconds(2);
// For a caller whose signals cannot be seen: it is exiting, or in another pid namespace.
constexpr Duration kUnseenStalledAfter = std::chrono::seconds(30);

Counter calls_given_up("fuse_calls_given_up_total");

enum class CallerState : uint8_t { kOutOfView, kWaiting, kAskedToStop, kExiting, kKilled };

template <typename... Signals>
constexpr uint64_t SignalMask(Signals... signals) {
  return ((uint64_t{1} << (signals - 1)) | ...);
}

CallerState InspectCaller(pid_t thread) {
  const Fd file(open(fmt::format("/proc/{}/status", thread).c_str(), O_RDONLY | O_CLOEXEC));
  std::string status(16 * kKiB, '\0');
  if (!file.valid() || read(file.get(), status.data(), status.size()) <= 0) {
    return CallerState::kOutOfView;
  }
  const auto mask = [&status](std::string_view label) -> uint64_t {
    const size_t at = status.find(label);
    return at == std::string::npos ? 0 : std::strtoull(&status[at + label.size()], nullptr, 16);
  };
  constexpr uint64_t kNotFatal =
      SignalMask(SIGCHLD, SIGCONT, SIGURG, SIGWINCH, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU);
  constexpr uint64_t kAskToStop = SignalMask(SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGALRM);
  const uint64_t pending =
      (mask("\nSigPnd:") | mask("\nShdPnd:")) & ~mask("\nSigBlk:") & ~mask("\nSigIgn:");
  if ((pending & ~mask("\nSigCgt:") & ~kNotFatal) != 0) return CallerState::kKilled;
  if (status.find("\nVmSize:") == std::string::npos) return CallerState::kExiting;
  return (pending & kAskToStop) != 0 ? CallerState::kAskedToStop : CallerState::kWaiting;
}

// The errno to answer a stalled call with, or 0 to let it go on waiting.
int EarlyAnswer(const Call& call, CallerState caller, Duration age) {
  const bool repeatable = call.patience == Patience::kRepeatable;
  const bool interrupted = fuse_req_interrupted(call.request()) != 0;
  switch (caller) {
    case CallerState::kKilled:
      return EINTR;
    case CallerState::kAskedToStop:
      return repeatable && (interrupted || call.direct_read) ? EINTR : 0;
    case CallerState::kExiting:
      return age >= kUnseenStalledAfter ? EIO : 0;
    case CallerState::kOutOfView:
      if (!interrupted || age < kUnseenStalledAfter) return 0;
      return repeatable ? EINTR : EIO;
    case CallerState::kWaiting:
      break;
  }
  return 0;
}

}  // namespace

Call::Call(MountState& state, fuse_req_t request, InodeId subject, Patience kind)
    : mount(state),
      caller(*fuse_req_ctx(request)),
      inode(subject),
      patience(kind),
      request_(request) {}

void CallTracker::Run(Slot call, Task<absl::Status> work) {
  tasks_.Spawn(Serve(call, std::move(work)));
  if (!calls_.empty()) WatchSoon();
}

Task<> CallTracker::Serve(Slot call, Task<absl::Status> work) {
  const absl::Status status = co_await work;
  const int error = ErrnoOf(status);
  call->Reply(fuse_reply_err, error);

  if (error == EIO && failure_log_.Allow()) {
    LogWarning("a call on inode {} failed: {}", Raw(call->inode), status);
  }
  if (call->patience != Patience::kRepeatable) {
    call->mount.inodes.NoteChange();
    // The kernel believes that nothing happened.
    if (call->given_up_) co_await call->mount.coherence.InvalidateInode(call->inode, true);
  }
  calls_.erase(call);
}

bool CallTracker::IsWatched(const Call& call) {
  if (call.answered() || call.patience == Patience::kUnlimited) return false;
  return call.patience != Patience::kLockWait || fuse_req_interrupted(call.request()) != 0;
}

void CallTracker::WatchSoon() {
  if (!watch_.is_set()) watch_.Set(kWatchPeriod, [this] { FreeStalledCallers(); });
}

void CallTracker::FreeStalledCallers() {
  std::map<pid_t, CallerState> callers;
  for (Call& call : calls_) {
    const Duration age = Loop::Current().now() - call.began_;
    if (age < kStalledAfter || !IsWatched(call)) continue;
    const auto [caller, is_new] = callers.try_emplace(call.caller.pid);
    if (is_new) caller->second = InspectCaller(call.caller.pid);
    if (const int error = EarlyAnswer(call, caller->second, age); error != 0) {
      calls_given_up.Add();
      call.given_up_ = true;
      call.Reply(fuse_reply_err, error);
    }
  }
  if (!calls_.empty()) WatchSoon();
}

}  // namespace redfs::fuse
