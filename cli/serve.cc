// redfs meta and redfs store: one server in the foreground, until a signal stops it.

#include <sys/stat.h>

#include "base/log.h"
#include "base/signals.h"
#include "base/sync.h"
#include "cli/checkups.h"
#include "cli/commands.h"
#include "cli/config.h"
#include "cli/hosts.h"
#include "cli/process.h"
#include "cli/run_directory.h"

namespace redfs {
namespace {

constexpr Duration kPidFileCheckPeriod = std::chrono::seconds(2);

const char* RoleOf(const MetaServer& /*server*/) { return "meta"; }
const char* RoleOf(const StoreServer& /*server*/) { return "store"; }

Task<Checkup> Examine(const MetaServer& server, const MetaOptions& options) {
  return ExamineMetaServer(server, options.transport);
}

Task<Checkup> Examine(const StoreServer& /*server*/, const StoreOptions& /*options*/) {
  return ExamineDataNode();
}

template <typename Server, typename Options>
class ServerProcess {
 public:
  explicit ServerProcess(ServerConfig<Options> config) : config_(std::move(config)) {
    if (!config_.run_directory.empty()) run_directory_.emplace(config_.run_directory);
  }

  absl::Status Run() {
    PrepareToServe();
    if (const absl::Status own = CheckOwnHost(config_.options.listen.host);
        absl::IsFailedPrecondition(own)) {
      LogWarning("{}", own);
    }
    if (run_directory_) {
      ASSIGN_OR_RETURN(pid_file_, run_directory_->Claim());
    }
    ASSIGN_OR_RETURN(const std::unique_ptr<Loop> loop, Loop::Create());
    ASSIGN_OR_RETURN(const auto signals, OnStopSignal([this] {
                       stop_requested_ = true;
                       changed_.NotifyAll();
                     }));
    return loop->Run(Serve());
  }

 private:
  Task<absl::Status> Serve() {
    CO_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                        co_await Server::Start(config_.options));
    absl::Status status = StartMetrics(*server);
    if (status.ok() && run_directory_) status = run_directory_->Announce(server->address());
    if (status.ok()) {
      LogInfo("redfs {} serves on {}", REDFS_VERSION, server->address().ToString());
      status = co_await AwaitStop();
    }
    if (metrics_) co_await metrics_->Stop();
    co_await server->Stop();
    LogInfo("stopped");
    co_return status;
  }

  absl::Status StartMetrics(const Server& server) {
    if (!config_.metrics) return absl::OkStatus();
    const auto examine = [this, &server] { return Examine(server, config_.options); };
    ASSIGN_OR_RETURN(metrics_, MetricsEndpoint::Start(*config_.metrics, RoleOf(server), examine));
    LogInfo("metrics are on {}", metrics_->address().ToString());
    return run_directory_ ? run_directory_->AnnounceMetrics(metrics_->address()) : absl::OkStatus();
  }

  // A server whose folder was deleted must not go on taking writes into files that nobody can
  // find, out of the reach of `redfs down`.
  Task<absl::Status> AwaitStop() {
    while (!stop_requested_) {
      struct stat file = {};
      if (pid_file_.valid() && fstat(pid_file_.get(), &file) == 0 && file.st_nlink == 0) {
        co_return absl::AbortedError(run_directory_->pid_file() + " was deleted");
      }
      co_await changed_.WaitFor(kPidFileCheckPeriod);
    }
    co_return absl::OkStatus();
  }

  ServerConfig<Options> config_;
  std::optional<RunDirectory> run_directory_;
  Fd pid_file_;
  std::unique_ptr<MetricsEndpoint> metrics_;
  bool stop_requested_ = false;
  Condition changed_;
};

}  // namespace

absl::Status MetaCommand::Run() const {
  ASSIGN_OR_RETURN(auto loaded, LoadMetaConfig(config));
  return ServerProcess<MetaServer, MetaOptions>(std::move(loaded)).Run();
}

absl::Status StoreCommand::Run() const {
  ASSIGN_OR_RETURN(auto loaded, LoadStoreConfig(config));
  return ServerProcess<StoreServer, StoreOptions>(std::move(loaded)).Run();
}

}  // namespace redfs
