// Becoming, starting and stopping long-running processes.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "base/fd.h"
#include "base/status.h"
#include "base/units.h"

namespace redfs {

// Ignores SIGPIPE, and raises the limit on open files as far as it goes.
void PrepareToServe();

// Runs this program again in a session of its own, in /, with its output appended to `log_file` and
// no other descriptor of ours. Returns the child's pid.
absl::StatusOr<pid_t> SpawnDetached(std::vector<std::string> arguments,
                                    const std::string& log_file);

// Forks a daemon whose start-up the parent waits for. REQUIRES: there is no second thread.
class DaemonFork {
 public:
  // Returns in both processes. The child leaves the session, and keeps only descriptors 0 to 2.
  static absl::StatusOr<DaemonFork> Fork();

  bool in_parent() const { return child_ != 0; }

  // In the parent: what the child reported, or an error if it died first.
  absl::Status AwaitReport();

  // In the child: moves to /, turns standard output and error to `output`, and lets the parent go.
  // Fails if the parent has gone. Only the first call does anything.
  absl::Status Report(const absl::Status& outcome, const Fd& output);

 private:
  DaemonFork(pid_t child, Fd pipe) : child_(child), pipe_(std::move(pipe)) {}

  pid_t child_;
  Fd pipe_;
};

// A process that need not be our child. It stays the same one even if its pid is reused.
class Process {
 public:
  // A process that has already gone is no error.
  static absl::StatusOr<Process> Open(pid_t pid);

  absl::Status Signal(int signal) const;
  bool AwaitExit(Duration limit) const;

 private:
  explicit Process(Fd pidfd) : pidfd_(std::move(pidfd)) {}

  Fd pidfd_;
};

// "exited with status 1" or "was ended by signal 9 (Killed)", for a status from waitpid().
std::string DescribeExit(int wait_status);

}  // namespace redfs
