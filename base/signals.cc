#include "base/signals.h"

#include <sys/signalfd.h>

#include <csignal>

#include "base/fd.h"
#include "base/fd_watch.h"

namespace redfs {
namespace {

struct SignalWatch {
  SignalWatch(Fd signals, std::function<void()> on_signal)
      : fd(std::move(signals)), action(std::move(on_signal)) {}

  Fd fd;
  FdWatch watch{fd.get()};
  std::function<void()> action;  // Null once the token is gone.
};

Task<> Deliver(std::shared_ptr<SignalWatch> signals) {
  while (signals->action) {
    signalfd_siginfo info{};
    if (read(signals->fd.get(), &info, sizeof info) > 0) {
      const std::function<void()> action = signals->action;
      action();
    } else {
      co_await signals->watch.Readable();
    }
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<void>> OnStopSignal(std::function<void()> action) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&set, number);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  Fd fd(signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!fd.valid()) return ErrnoError(errno, "signalfd");

  auto signals = std::make_shared<SignalWatch>(std::move(fd), std::move(action));
  Spawn(Deliver(signals));
  return std::shared_ptr<void>(signals.get(), [signals](void* /*unused*/) {
    signals->action = nullptr;
    signals->watch.Wake();
  });
}

}  // namespace redfs
