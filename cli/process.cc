#include "cli/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "cli/files.h"

namespace redfs {
namespace {

constexpr int kFirstFreeFd = STDERR_FILENO + 1;
constexpr std::string_view kStarted = "\n";  // A daemon's report; any other is an error's text.

}  // namespace

void PrepareToServe() {
  signal(SIGPIPE, SIG_IGN);
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

absl::StatusOr<pid_t> SpawnDetached(std::vector<std::string> arguments,
                                    const std::string& log_file) {
  ASSIGN_OR_RETURN(const Fd log, OpenFile(log_file, O_WRONLY | O_CREAT | O_APPEND));
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<char*> argv = {program.data()};
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, log.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, log.get(), STDERR_FILENO);
  posix_spawn_file_actions_addclosefrom_np(&actions, kFirstFreeFd);
  posix_spawn_file_actions_addchdir_np(&actions, "/");
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);

  pid_t pid = 0;
  const int error = posix_spawn(&pid, program.c_str(), &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return ErrnoError(error, "cannot run " + program);
  return pid;
}

absl::StatusOr<DaemonFork> DaemonFork::Fork() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return ErrnoError(errno, "pipe");
  Fd reader(ends[0]);
  Fd writer(ends[1]);
  const pid_t child = fork();
  if (child < 0) return ErrnoError(errno, "fork");
  if (child > 0) return DaemonFork(child, std::move(reader));

  setsid();
  reader = Fd();
  for (int fd = kFirstFreeFd; fd < writer.get(); ++fd) close(fd);
  closefrom(writer.get() + 1);
  return DaemonFork(0, std::move(writer));
}

absl::Status DaemonFork::AwaitReport() {
  ASSIGN_OR_RETURN(const std::string report, ReadRest(pipe_));
  if (report == kStarted) return absl::OkStatus();
  int wait_status = 0;
  waitpid(child_, &wait_status, 0);
  return absl::UnknownError(report.empty() ? "the daemon " + DescribeExit(wait_status) : report);
}

absl::Status DaemonFork::Report(const absl::Status& outcome, const Fd& output) {
  if (!pipe_.valid()) return absl::OkStatus();
  const Fd pipe = std::move(pipe_);
  ASSIGN_OR_RETURN(const Fd null, OpenFile("/dev/null", O_RDWR));
  const int output_fd = output.valid() ? output.get() : null.get();
  if (chdir("/") != 0 || dup2(null.get(), STDIN_FILENO) < 0 || dup2(output_fd, STDOUT_FILENO) < 0 ||
      dup2(output_fd, STDERR_FILENO) < 0) {
    return ErrnoError(errno, "cannot detach");
  }
  const std::string report(outcome.ok() ? std::string(kStarted) : std::string(outcome.message()));
  return Annotate(WriteAll(pipe, report), "the command that started the daemon has gone");
}

absl::StatusOr<Process> Process::Open(pid_t pid) {
  Fd pidfd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  if (!pidfd.valid() && errno != ESRCH) return ErrnoError(errno, fmt::format("process {}", pid));
  return Process(std::move(pidfd));
}

absl::Status Process::Signal(int signal) const {
  const bool failed =
      pidfd_.valid() && syscall(SYS_pidfd_send_signal, pidfd_.get(), signal, nullptr, 0) != 0;
  return failed && errno != ESRCH ? ErrnoError(errno) : absl::OkStatus();
}

bool Process::AwaitExit(Duration limit) const {
  pollfd exited = {.fd = pidfd_.get(), .events = POLLIN};
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(limit).count();
  return !pidfd_.valid() || poll(&exited, 1, std::max<int>(milliseconds, 0)) > 0;
}

std::string DescribeExit(int wait_status) {
  if (WIFEXITED(wait_status)) return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  return fmt::format("was ended by signal {} ({})", signal, strsignal(signal));
}

}  // namespace redfs
