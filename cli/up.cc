// redfs up: starts whatever is not running of a one-machine cluster, and waits until it serves.

#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/loop.h"
#include "cli/ask_cluster.h"
#include "cli/backup.h"
#include "cli/commands.h"
#include "cli/files.h"
#include "cli/local_cluster.h"
#include "cli/local_database.h"
#include "cli/process.h"
#include "cli/values.h"
#include "recovery/meta_link.h"

namespace redfs {
namespace {

using namespace std::chrono_literals;

constexpr Duration kStartLimit = 5min;  // A server may have a long log to replay.
constexpr Duration kAnswerLimit = 20s;  // From when it says that it serves.
constexpr Duration kPollPeriod = 20ms;

// The kernel can keep a killed server's device for a moment after it drops its lock.
constexpr int kStartAttempts = 3;
constexpr Duration kRetryPause = 300ms;

// Sees one server through its start.
class Launcher {
 public:
  explicit Launcher(LocalServer server) : server_(std::move(server)) {}

  const LocalServer& server() const { return server_; }
  bool started() const { return attempts_ > 0; }

  // Starts the server unless it runs. Returns its address once it has announced one.
  absl::StatusOr<std::optional<Address>> Poll() {
    const RunDirectory run = server_.run_directory();
    int wait_status = 0;
    if (child_ != 0 && waitpid(child_, &wait_status, WNOHANG) != 0) {
      if (attempts_ == kStartAttempts) return Failure(DescribeExit(wait_status));
      child_ = 0;
      next_attempt_ = Clock::now() + kRetryPause;
    }
    ASSIGN_OR_RETURN(const std::optional<pid_t> owner, run.Owner());
    if (!owner && child_ == 0 && Clock::now() >= next_attempt_) RETURN_IF_ERROR(Spawn());

    const absl::StatusOr<Address> address = run.AnnouncedAddress();
    if (owner && address.ok()) return std::optional(*address);
    if (Clock::now() > start_deadline_) return Failure("is still starting");
    answer_deadline_ = Clock::now() + kAnswerLimit;
    return std::optional<Address>();
  }

  // Notes that the server, though announced, is of no use yet. An error if that has lasted.
  absl::Status KeepWaiting(const absl::Status& reason) const {
    if (Clock::now() < answer_deadline_) return absl::OkStatus();
    return absl::DeadlineExceededError(
        fmt::format("{} is running but does not serve: {}\nSee {}. To restart it, kill the process "
                    "in {} and run `redfs up` again.",
                    server_.name, reason, server_.log_file(), server_.run_directory().pid_file()));
  }

 private:
  absl::Status Spawn() {
    server_.run_directory().ForgetAddress();
    ASSIGN_OR_RETURN(log_, OpenFile(server_.log_file(), O_RDONLY | O_CREAT));
    lseek(log_.get(), 0, SEEK_END);
    const char* command = server_.is_meta() ? "meta" : "store";
    ASSIGN_OR_RETURN(child_, SpawnDetached({command, server_.config_file()}, server_.log_file()));
    ++attempts_;
    return absl::OkStatus();
  }

  absl::Status Failure(std::string_view what) const {
    std::string said = ReadRest(log_).value_or("");
    absl::StripTrailingAsciiWhitespace(&said);
    return absl::UnknownError(fmt::format("{} {}; see {}{}{}", server_.name, what,
                                          server_.log_file(), said.empty() ? "" : ":\n", said));
  }

  LocalServer server_;
  pid_t child_ = 0;
  int attempts_ = 0;
  Fd log_;  // Positioned where the latest attempt began to write.
  Instant next_attempt_ = Clock::now();
  Instant start_deadline_ = Clock::now() + kStartLimit;
  Instant answer_deadline_ = Clock::now() + kAnswerLimit;
};

Task<absl::Status> Greet(const TransportOptions& options, const Address& address) {
  const std::unique_ptr<Transport> transport = Transport::Tcp(options, nullptr);
  const auto connection = co_await transport->Connect(address, nullptr);
  co_await transport->Stop();
  co_return connection.status();
}

Task<absl::StatusOr<wire::RecoveryStatus>> AskGuard(const ClusterConfig& config,
                                                    const TransportOptions& options) {
  const std::unique_ptr<Transport> transport = Transport::Tcp(options, nullptr);
  const auto link = co_await recovery::MetaLink::Connect(*transport, config.metadata_servers);
  absl::StatusOr<wire::RecoveryStatus> status;
  if (link.ok()) {
    status = co_await link->Status();
  } else {
    status = link.status();
  }
  co_await transport->Stop();
  co_return status;
}

class Starter {
 public:
  Starter(const LocalCluster& cluster, TransportOptions transport, Loop& loop)
      : cluster_(cluster), transport_(std::move(transport)), loop_(loop) {}

  // Returns once all of `servers` serve.
  absl::Status Start(const std::vector<LocalServer>& servers) {
    for (const LocalServer& server : servers) RETURN_IF_ERROR(cluster_.Prepare(server));
    std::vector<Launcher> launchers(servers.begin(), servers.end());
    for (Launcher& launcher : launchers) RETURN_IF_ERROR(launcher.Poll().status());
    for (Launcher& launcher : launchers) {
      RETURN_IF_ERROR(Await(launcher));
      if (launcher.started()) started_.push_back(launcher.server().name);
    }
    return absl::OkStatus();
  }

  const std::vector<std::string>& started() const { return started_; }

 private:
  absl::Status Await(Launcher& launcher) {
    for (;; std::this_thread::sleep_for(kPollPeriod)) {
      ASSIGN_OR_RETURN(const std::optional<Address> address, launcher.Poll());
      if (!address) continue;
      absl::Status serving = loop_.Run(CheckServing(launcher.server(), *address));
      if (!absl::IsUnavailable(serving)) return serving;
      RETURN_IF_ERROR(launcher.KeepWaiting(serving));
    }
  }

  // Unavailable means "not yet".
  Task<absl::Status> CheckServing(const LocalServer& server, const Address& address) {
    CO_ASSIGN_OR_RETURN(const ClusterStatus status,
                        co_await AskCluster(cluster_.config(), transport_));
    if (server.is_meta()) co_return absl::OkStatus();

    // The map takes seconds to notice a death, so it alone proves nothing.
    CO_RETURN_IF_ERROR(co_await Greet(transport_, address));
    for (const DeviceInfo& device : status.map.devices) {
      if (device.up && device.address == address.ToString()) co_return absl::OkStatus();
    }
    co_return absl::UnavailableError("it has not reported to the metadata server");
  }

  const LocalCluster& cluster_;
  TransportOptions transport_;
  Loop& loop_;
  std::vector<std::string> started_;
};

absl::StatusOr<LocalShape> WantedShape(const UpCommand& command) {
  LocalShape shape;
  if (command.nodes) {
    const auto nodes = ParseCount(*command.nodes, LocalShape::kMinNodes, LocalShape::kMaxNodes);
    RETURN_IF_ERROR(Annotate(nodes.status(), "--nodes"));
    shape.nodes = *nodes;
  }
  if (command.size) {
    const auto size = ParseSize(*command.size, LocalShape::kMinNodeBytes);
    RETURN_IF_ERROR(Annotate(size.status(), "--size"));
    shape.node_bytes = *size;
  }
  return shape;
}

absl::StatusOr<std::string> WantedHost(const UpCommand& command) {
  std::string host = command.listen.value_or("127.0.0.1");
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (std::ranges::count(host, ':') == 1) {
    return BadInput("--listen takes an address without a port: free ports are chosen");
  }
  const Address any_port = {host, 0};
  RETURN_IF_ERROR(Annotate(ParseReachableAddress(any_port.ToString()).status(), "--listen"));
  return host;
}

// Fails before a cluster is made that could never start.
absl::StatusOr<TransportKind> WantedTransport(const UpCommand& command, const std::string& host) {
  const auto kind = ParseTransport(command.transport.value_or("tcp"));
  RETURN_IF_ERROR(Annotate(kind.status(), "--transport"));
  TransportOptions options{.kind = *kind};
  if (command.listen) options.rdma_hosts = {host};
  RETURN_IF_ERROR(Transport::Prepare(options));
  const bool is_new =
      !std::filesystem::exists(std::filesystem::path(command.directory) / kClusterFileName);
  if (*kind == TransportKind::kRdma && !command.listen && is_new) {
    return BadInput("--transport rdma needs --listen with the address of an RDMA device");
  }
  return *kind;
}

absl::Status Contradiction(const LocalCluster& cluster, std::string_view flag,
                           std::string_view value) {
  return BadInput(
      "the cluster in {} was made with {} {}\nLeave the flag out, or use a new folder for a new "
      "cluster.",
      cluster.directory(), flag, value);
}

}  // namespace

absl::Status UpCommand::Run() const {
  if (metadata) RETURN_IF_ERROR(AcceptDatabaseArgument(*metadata));
  ASSIGN_OR_RETURN(const LocalShape wanted, WantedShape(*this));
  ASSIGN_OR_RETURN(const std::string host, WantedHost(*this));
  ASSIGN_OR_RETURN(const TransportKind kind, WantedTransport(*this, host));
  ASSIGN_OR_RETURN(const std::unique_ptr<Loop> loop, Loop::Create());
  ASSIGN_OR_RETURN(LocalCluster cluster, LocalCluster::OpenOrCreate(directory, wanted, host, kind));

  const LocalShape shape = cluster.shape();
  if (nodes && wanted.nodes < shape.nodes) {
    return BadInput(
        "the cluster in {} was made with --nodes {}\nLeave the flag out. To take a node away, use "
        "`redfs drain` and then `redfs remove-node`.",
        cluster.directory(), shape.nodes);
  }
  if (size && wanted.node_bytes != shape.node_bytes) {
    return Contradiction(cluster, "--size", FormatSize(shape.node_bytes));
  }
  if (listen && host != cluster.host()) return Contradiction(cluster, "--listen", cluster.host());
  if (transport && kind != cluster.config().transport) {
    return Contradiction(cluster, "--transport", NameOf(cluster.config().transport));
  }

  const std::string& key_file = cluster.config().key_file;
  if (access(key_file.c_str(), F_OK) != 0 && errno == ENOENT) {
    return BadInput(
        "the cluster's key {} is missing\nRestore it. Or, to change the key, run `redfs down` and "
        "then: (umask 077; openssl rand -hex 32 > {})",
        key_file, ShellQuote(key_file));
  }
  ASSIGN_OR_RETURN(const TransportOptions options, cluster.config().LoadTransport());

  if (nodes && wanted.nodes > shape.nodes) RETURN_IF_ERROR(cluster.Grow(wanted.nodes));
  if (metadata) RETURN_IF_ERROR(UseDatabase(cluster, *metadata));
  Starter starter(cluster, options, *loop);
  RETURN_IF_ERROR(starter.Start({cluster.Meta()}));
  RETURN_IF_ERROR(starter.Start(cluster.Nodes()));

  if (starter.started().empty()) {
    fmt::print("All servers were already running.\n");
  } else {
    fmt::print("Started {}.\n", absl::StrJoin(starter.started(), ", "));
  }
  fmt::print("The cluster is up: {} data nodes of {} each.\n", cluster.Nodes().size(),
             FormatSize(shape.node_bytes));
  fmt::print("Mount it with: redfs mount {} MOUNTPOINT\n", ShellQuote(cluster.config().source));
  ASSIGN_OR_RETURN(const auto guard, loop->Run(AskGuard(cluster.config(), options)));
  for (const std::string& problem : ProblemsOf(guard)) fmt::print("Problem: {}\n", problem);
  return absl::OkStatus();
}

}  // namespace redfs
