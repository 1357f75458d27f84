// redfs mount and mount.redfuse: the daemon that serves one mount.

#include "fuse/mount.h"

#include <fcntl.h>

#include <filesystem>
#include <functional>

#include "base/log.h"
#include "base/loop.h"
#include "base/signals.h"
#include "cli/ask_cluster.h"
#include "cli/checkups.h"
#include "cli/commands.h"
#include "cli/files.h"
#include "cli/mount_settings.h"
#include "cli/process.h"
#include "cli/values.h"
#include "proto/standby.h"
#include "usrbio/service.h"

namespace redfs {
namespace {

struct MountPlan {
  ClusterConfig cluster;
  MountSettings settings;
  std::string path;  // Canonical.
};

// Called once the mount answers. An error ends the mount.
using OnMounted = std::function<absl::Status()>;

// Makes every check that needs no server.
absl::StatusOr<MountPlan> Plan(const MountCommand& command) {
  MountPlan plan;
  MountSettings& settings = plan.settings;
  settings.mount.allow_other = geteuid() == 0;
  for (const std::string& list : command.options) {
    RETURN_IF_ERROR(settings.Apply(list, command.sloppy));
  }
  ASSIGN_OR_RETURN(plan.cluster, ResolveCluster(command.source, settings.key_file));
  plan.cluster.encrypt = plan.cluster.encrypt && settings.encrypt;
  ASSIGN_OR_RETURN(settings.file_system.transport, plan.cluster.LoadTransport());
  settings.file_system.transport.kind = settings.transport.value_or(plan.cluster.transport);
  settings.file_system.metadata_servers = plan.cluster.metadata_servers;
  settings.mount.source = plan.cluster.source;

  RETURN_IF_ERROR(CheckMountPoint(command.path));
  plan.path = std::filesystem::canonical(command.path);
  for (const MountEntry& mount : ListRedfsMounts()) {
    if (mount.path == plan.path) {
      return BadInput("{} is already mounted on {}; unmount it, or choose another folder",
                      mount.source, plan.path);
    }
  }
  if (plan.cluster.local && plan.cluster.source.starts_with(plan.path + "/")) {
    return BadInput("a mount on {} would hide the cluster's own files; choose another folder",
                    plan.path);
  }
  return plan;
}

class MountDaemon {
 public:
  explicit MountDaemon(const MountPlan& plan) : plan_(plan) {}

  absl::Status Run(const OnMounted& on_mounted) {
    PrepareToServe();
    // The lock tells `redfs down` to wait for us. A key's file system need not support it.
    ASSIGN_OR_RETURN(const Fd key, OpenFile(plan_.cluster.key_file, O_RDONLY));
    TryLock(key, F_RDLCK);

    ASSIGN_OR_RETURN(const std::unique_ptr<Loop> loop, Loop::Create());
    ASSIGN_OR_RETURN(const auto signals, OnStopSignal([this] { RequestStop(); }));
    if (const MetricsAddress& address = plan_.settings.metrics) {
      ASSIGN_OR_RETURN(metrics_, MetricsEndpoint::Start(*address, "mount", ExamineMount));
    }
    absl::Status status = loop->Run(Serve(on_mounted));
    if (metrics_) loop->Run(metrics_->Stop());
    return status;
  }

 private:
  void RequestStop() {
    stop_requested_ = true;
    if (mount_ != nullptr) mount_->RequestStop();
  }

  Task<absl::Status> Serve(const OnMounted& on_mounted) {
    const MountSettings& settings = plan_.settings;
    CO_RETURN_IF_ERROR(Transport::Prepare(settings.file_system.transport));
    const auto reached =
        co_await AskCluster(plan_.cluster, settings.file_system.transport, kLongestTakeover);
    CO_RETURN_IF_ERROR(reached.status());
    CO_ASSIGN_OR_RETURN(const std::unique_ptr<FileSystem> file_system,
                        co_await FileSystem::Start(settings.file_system));
    const auto mount = co_await Mount::Start(*file_system, plan_.path, settings.mount);
    if (!mount.ok()) {
      (co_await file_system->Stop()).IgnoreError();  // Nothing was written.
      co_return mount.status();
    }

    mount_ = mount->get();
    const auto rings = usrbio::Service::Start(*file_system, mount_->page_cache());
    mount_->SetControlHandler(rings.get());
    absl::Status status = stop_requested_ ? absl::CancelledError("interrupted") : on_mounted();
    if (status.ok()) {
      LogInfo("mounted {} on {}", plan_.cluster.source, plan_.path);
      if (metrics_) LogInfo("metrics are on {}", metrics_->address().ToString());
      co_await mount_->WaitUntilUnmounted();
    }
    rings->Close();
    status.Update(co_await mount_->Stop());
    co_await rings->Join();
    mount_ = nullptr;
    if (status.ok()) LogInfo("unmounted {}", plan_.path);
    co_return status;
  }

  const MountPlan& plan_;
  std::unique_ptr<MetricsEndpoint> metrics_;
  Mount* mount_ = nullptr;
  bool stop_requested_ = false;
};

// Not valid if the plan names none.
absl::StatusOr<Fd> OpenLog(const MountPlan& plan) {
  if (plan.settings.log_file.empty()) return Fd();
  return OpenFile(plan.settings.log_file, O_WRONLY | O_CREAT | O_APPEND, 0600);
}

absl::Status RunInForeground(const MountPlan& plan) {
  ASSIGN_OR_RETURN(const Fd log, OpenLog(plan));
  return MountDaemon(plan).Run([&] {
    return log.valid() && dup2(log.get(), STDERR_FILENO) < 0 ? ErrnoError(errno) : absl::OkStatus();
  });
}

absl::Status RunInBackground(const MountPlan& plan) {
  ASSIGN_OR_RETURN(DaemonFork fork, DaemonFork::Fork());
  if (fork.in_parent()) return fork.AwaitReport();

  const absl::StatusOr<Fd> log = OpenLog(plan);
  absl::Status status = log.status();
  if (log.ok()) {
    if (!log->valid()) LogToSyslog();
    status = MountDaemon(plan).Run([&] { return fork.Report(absl::OkStatus(), *log); });
  }
  if (!status.ok()) {
    fork.Report(status, Fd()).IgnoreError();  // Reaches the parent if it still waits.
    LogError("{}: {}", plan.path, status);
  }
  return absl::OkStatus();  // Nobody reads a daemon's exit status.
}

}  // namespace

absl::Status MountCommand::Run() const {
  ASSIGN_OR_RETURN(const MountPlan plan, Plan(*this));
  if (fake) return absl::OkStatus();
  return foreground ? RunInForeground(plan) : RunInBackground(plan);
}

}  // namespace redfs
