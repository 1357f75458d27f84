#include "fuse/resizes.h"

#include <fstream>
#include <string>

namespace redfs::fuse {
namespace {

constexpr Duration kPollPeriod = std::chrono::microseconds(200);
// A thread that has run for this long since it was woken has stored its answer.
constexpr Duration kTimeToStore = std::chrono::microseconds(100);

// How long the thread has run in all. Nothing if it sleeps, has gone, or is out of view.
std::optional<Duration> RunTimeIfRunnable(pid_t thread) {
  std::string stat;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", thread)), stat, '\0');
  const size_t name_end = stat.rfind(')');
  if (name_end == std::string::npos || stat.compare(name_end, 3, ") R") != 0) return std::nullopt;
  int64_t nanoseconds = 0;
  std::ifstream(fmt::format("/proc/{}/schedstat", thread)) >> nanoseconds;
  return std::chrono::nanoseconds(nanoseconds);
}

Task<> AwaitRun(pid_t thread, Instant deadline) {
  const std::optional<Duration> before = RunTimeIfRunnable(thread);
  for (auto ran = before; ran && *ran - *before < kTimeToStore && Clock::now() < deadline;
       ran = RunTimeIfRunnable(thread)) {
    co_await Sleep(kPollPeriod);
  }
}

}  // namespace

Resizes::Scope::Scope(Resizes& resizes, KernelInode& known, pid_t caller)
    : resizes_(resizes), known_(known) {
  known.resize.caller = caller;
  ++known.resize.begun;
}

Resizes::Scope::~Scope() {
  ++known_.resize.ended;
  known_.resize.ended_at = Clock::now();
  resizes_.ended_.NotifyAll();
}

Task<> Resizes::AwaitTaken(InodeTable& inodes, InodeId inode, pid_t asker) {
  KernelInode& known = *inodes.Find(inode);
  ++known.lookups;
  KernelInode::Resize& resize = known.resize;
  const pid_t caller = resize.caller.value_or(0);
  const uint64_t number = resize.begun;
  while (resize.ended < number) co_await ended_.Wait();
  // A later call cannot begin until this one's answer has been taken.
  if (caller != asker && resize.begun == number) {
    co_await AwaitRun(caller, resize.ended_at + kWakeUpAllowance);
  }
  if (resize.begun == number) resize.caller.reset();
  inodes.Forget(inode, 1);
}

}  // namespace redfs::fuse
