// The kernel's requests while they are being served, and what frees a caller from one that stalls.
#pragma once

#include <fuse_lowlevel.h>

#include <cstdint>
#include <list>
#include <utility>

#include "base/log.h"
#include "base/status.h"
#include "base/sync.h"
#include "proto/ids.h"

namespace redfs::fuse {

struct MountState;

// When a stalled call may be answered early. Its task always runs to the end.
enum class Patience : uint8_t {
  kRepeatable,  // Harmless to repeat: EINTR on a signal that asks the caller to stop.
  kChange,      // May yet take effect, so it is given up only if the caller is being killed.
  kLockWait,    // The same, and waiting is normal until the kernel reports a signal.
  kUnlimited,   // Made by the kernel on nobody's behalf.
};

class Call {
 public:
  Call(MountState& state, fuse_req_t request, InodeId subject, Patience kind);

  // Whether the caller has had its answer, perhaps early.
  bool answered() const { return request_ == nullptr; }
  // Null once answered.
  fuse_req_t request() const { return request_; }

  // Answers with one of the fuse_reply_* functions. Returns whether the kernel took the answer.
  template <typename Function, typename... Arguments>
  bool Reply(Function reply, Arguments... arguments) {
    return !answered() && reply(std::exchange(request_, nullptr), arguments...) == 0;
  }

  MountState& mount;
  const fuse_ctx caller;
  const InodeId inode;  // What the call is about; for a name, its directory.
  Patience patience;
  // The kernel sends no INTERRUPT for an O_DIRECT read, since it runs them in the background.
  bool direct_read = false;

 private:
  friend class CallTracker;

  fuse_req_t request_;
  Instant began_ = Loop::Current().now();
  bool given_up_ = false;
};

// Once the daemon has read a request, not even SIGKILL ends the caller's wait, and the kernel
// reports only the first signal, without naming it. So the callers of calls that have lasted for
// seconds are looked up in /proc. Quick calls never fail because of a signal.
class CallTracker {
 public:
  using Slot = std::list<Call>::iterator;

  Slot Begin(MountState& mount, fuse_req_t request, InodeId inode, Patience patience) {
    return calls_.emplace(calls_.end(), mount, request, inode, patience);
  }

  // Runs `work`, and answers the call with its status unless it has been answered.
  void Run(Slot call, Task<absl::Status> work);

  // For work that belongs to no one call.
  void Spawn(Task<> task) { tasks_.Spawn(std::move(task)); }

  Task<> Join() { return tasks_.Join(); }

 private:
  Task<> Serve(Slot call, Task<absl::Status> work);
  static bool IsWatched(const Call& call);
  void WatchSoon();
  void FreeStalledCallers();

  std::list<Call> calls_;
  TaskScope tasks_;
  Timer watch_;
  LogLimiter failure_log_;
};

}  // namespace redfs::fuse
