// redfs scrub, drain and remove-node. The metadata server does the work, so interrupting one of
// these commands only ends the wait.

#include <unistd.h>

#include <algorithm>
#include <thread>

#include "cli/admin_session.h"
#include "cli/local_cluster.h"
#include "cli/subcommands.h"
#include "cli/upkeep_report.h"
#include "cli/values.h"
#include "proto/meta.pb.h"

namespace redfs {
namespace {

using namespace std::chrono_literals;

constexpr Duration kProgressPeriod = 200ms;
constexpr Duration kOutageLimit = 1min;
constexpr Duration kStuckLimit = 5s;  // Long enough for several attempts.
constexpr Duration kNoticeLimit = 10s;

// Follows upkeep, also across a restart of the metadata server.
class Watcher {
 public:
  Watcher(std::string source, std::string key_file)
      : source_(std::move(source)), key_file_(std::move(key_file)) {}
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher() { Show(""); }

  template <typename Answer, typename Message>
  absl::StatusOr<Answer> Call(MethodId method, const Message& request) {
    if (!session_) {
      ASSIGN_OR_RETURN(session_, AdminSession::Open(source_, key_file_));
    }
    absl::StatusOr<Answer> answer = session_->Await(session_->link().Ask<Answer>(method, request));
    if (absl::IsUnavailable(answer.status())) session_.reset();
    return answer;
  }

  absl::StatusOr<wire::UpkeepStatus> Next() {
    const Instant deadline = Clock::now() + kOutageLimit;
    while (true) {
      std::this_thread::sleep_for(kProgressPeriod);
      auto status = Call<wire::UpkeepStatus>(wire::META_UPKEEP_STATUS, wire::Empty());
      if (status.ok() && !IsStandingStill(*status)) moving_at_ = Clock::now();
      if (!absl::IsUnavailable(status.status()) || Clock::now() > deadline) return status;
    }
  }

  // Whether repair has for a while had nothing that it can do.
  bool stuck() const { return Clock::now() - moving_at_ > kStuckLimit; }

  // A line of progress, which the next one replaces. Only on a terminal.
  void Show(const std::string& line) {
    if (isatty(STDERR_FILENO) != 0 && std::exchange(shown_, line) != line) {
      fmt::print(stderr, "\r\033[K{}", line);
    }
  }

 private:
  static bool IsStandingStill(const wire::UpkeepStatus& status) {
    return status.surveyed() && status.due_groups() == status.stuck_groups();
  }

  const std::string source_;
  const std::string key_file_;
  std::unique_ptr<AdminSession> session_;
  Instant moving_at_ = Clock::now();
  std::string shown_;
};

absl::Status RefuseIfHeld(const wire::UpkeepStatus& status) {
  if (!status.held()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "upkeep waits until the metadata has been confirmed; `redfs status` says what to do");
}

std::string Obstacle(const wire::UpkeepStatus& status) {
  const std::vector<std::string> problems = UpkeepProblems(status);
  return problems.empty() ? "Some nodes are down; see `redfs status`." : problems.front();
}

const wire::DrainStatus* FindDrain(const wire::UpkeepStatus& status, const std::string& node) {
  const auto found = std::ranges::find(status.drains(), node, &wire::DrainStatus::node);
  return found != status.drains().end() ? &*found : nullptr;
}

struct ScrubCommand {
  absl::Status Run() const {
    Watcher watcher(source, key_file);
    ASSIGN_OR_RETURN(const auto started,
                     watcher.Call<wire::ScrubReply>(wire::META_SCRUB, wire::Empty()));
    if (no_wait) {
      if (json) PrintJson(JsonObject{{"round", JsonInteger(started.round())}});
      if (!json) fmt::print("Scrub has begun. `redfs status` shows its progress.\n");
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const wire::UpkeepStatus status, AwaitMends(watcher, started.round()));
    watcher.Show("");
    const wire::ScrubTotals& totals = status.scrub().last();
    const bool sound = IsProtected(status) && totals.skipped_devices() == 0;
    if (json) {
      JsonObject report = ScrubAsJson(totals);
      report.insert("ok", sound);
      PrintJson(report);
    } else {
      fmt::print("{}{}.\n", ScrubAsText(totals),
                 sound && totals.damaged_shards() > 0 ? " and mended" : "");
    }
    if (sound) return absl::OkStatus();
    return absl::DataLossError("not all data is fully protected. " + Obstacle(status));
  }

  static absl::StatusOr<wire::UpkeepStatus> AwaitMends(Watcher& watcher, uint64_t round) {
    while (true) {
      ASSIGN_OR_RETURN(wire::UpkeepStatus status, watcher.Next());
      RETURN_IF_ERROR(RefuseIfHeld(status));
      if (status.scrub().finished_round() < round) {
        watcher.Show(ScrubAsText(status.scrub().current()));
      } else if (IsProtected(status) || watcher.stuck()) {
        return status;
      } else {
        watcher.Show(fmt::format("{} to mend", Counted(status.due_groups(), "group")));
      }
    }
  }

  std::string source;
  std::string key_file;
  bool no_wait = false;
  bool json = false;
};

struct DrainCommand {
  absl::Status Run() const {
    Watcher watcher(source, key_file);
    wire::DrainRequest request;
    request.set_node(node);
    request.set_undo(undo);
    RETURN_IF_ERROR(watcher.Call<wire::Empty>(wire::META_DRAIN, request).status());
    if (undo || no_wait) {
      fmt::print("{} {}.\n", node,
                 undo ? "takes shards again" : "is being drained. `redfs status` shows how far");
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(AwaitEmpty(watcher));
    watcher.Show("");
    fmt::print("{} holds no file data now. Take it out with: redfs remove-node {} {}\n", node,
               ShellQuote(source), ShellQuote(node));
    return absl::OkStatus();
  }

  absl::Status AwaitEmpty(Watcher& watcher) const {
    while (true) {
      ASSIGN_OR_RETURN(const wire::UpkeepStatus status, watcher.Next());
      const wire::DrainStatus* const drain = FindDrain(status, node);
      if (drain == nullptr) return absl::AbortedError(node + " is no longer being drained");
      if (drain->done()) return absl::OkStatus();
      RETURN_IF_ERROR(RefuseIfHeld(status));
      if (drain->groups_left() > 0 && watcher.stuck()) {
        return absl::FailedPreconditionError(
            fmt::format("{} is still in {}. {}\nThe drain goes on when it can.", node,
                        Counted(drain->groups_left(), "group"), Obstacle(status)));
      }
      watcher.Show(fmt::format("{} to go", Counted(drain->groups_left(), "group")));
    }
  }

  std::string source;
  std::string key_file;
  std::string node;
  bool undo = false;
  bool no_wait = false;
};

struct RemoveNodeCommand {
  absl::Status Run() const {
    Watcher watcher(source, key_file);
    ASSIGN_OR_RETURN(const ClusterConfig config, ResolveCluster(source, key_file));
    RETURN_IF_ERROR(config.local ? RemoveLocal(watcher, config) : Remove(watcher));
    fmt::print("{} is out of the cluster. Whatever it still held is rebuilt elsewhere.\n", node);
    return absl::OkStatus();
  }

  absl::Status Remove(Watcher& watcher) const {
    wire::RemoveNodeRequest request;
    request.set_node(node);
    return watcher.Call<wire::Empty>(wire::META_REMOVE_NODE, request).status();
  }

  // A drained node of `redfs up` is stopped too, and stays stopped.
  absl::Status RemoveLocal(Watcher& watcher, const ClusterConfig& config) const {
    ASSIGN_OR_RETURN(const LocalCluster cluster, LocalCluster::Open(config.source));
    const std::vector<LocalServer> nodes = cluster.Nodes();
    const auto server = std::ranges::find(nodes, node, &LocalServer::name);
    if (server == nodes.end()) return Remove(watcher);
    ASSIGN_OR_RETURN(const auto status,
                     watcher.Call<wire::UpkeepStatus>(wire::META_UPKEEP_STATUS, wire::Empty()));
    const wire::DrainStatus* const drain = FindDrain(status, node);
    if (drain != nullptr && drain->done()) RETURN_IF_ERROR(StopServers({*server}).status());
    ASSIGN_OR_RETURN(const std::optional<pid_t> running, server->run_directory().Owner());
    if (running) {
      return BadInput("{} is up, and has not been drained\nRun this first: redfs drain {} {}", node,
                      ShellQuote(source), ShellQuote(node));
    }
    // The metadata server may take a moment to notice that the node has stopped.
    absl::Status removed = Remove(watcher);
    for (const Instant deadline = Clock::now() + kNoticeLimit;
         absl::IsFailedPrecondition(removed) && Clock::now() < deadline;) {
      std::this_thread::sleep_for(kProgressPeriod);
      removed = Remove(watcher);
    }
    if (!absl::IsNotFound(removed)) RETURN_IF_ERROR(removed);
    return LocalCluster::Retire(*server);
  }

  std::string source;
  std::string key_file;
  std::string node;
};

constexpr const char* kNodeHelp = "A data node's name, as `redfs status` shows it";
constexpr const char* kNoWaitHelp = "Return at once; `redfs status` shows the progress";

}  // namespace

void AddUpkeep(CommandLine& program) {
  CommandLine& scrub_line = program.AddSubcommand(
      "scrub", "Read every shard, and mend those that are damaged",
      R"(It also runs by itself, every 14 days by default. The exit status is 0 if everything was read,
and is sound or has been mended.

Example:
  redfs scrub /srv/redfs/cluster.toml)");
  auto& scrub = scrub_line.Bind<ScrubCommand>();
  scrub_line.AddCluster(&scrub.source, &scrub.key_file);
  scrub_line.AddFlag("--no-wait", &scrub.no_wait, kNoWaitHelp);
  scrub_line.AddJsonFlag(&scrub.json);

  CommandLine& drain_line =
      program.AddSubcommand("drain", "Move all shards off a data node, while the cluster is in use",
                            R"(Examples:
  redfs drain /srv/redfs/cluster.toml node3
  redfs drain /srv/redfs/cluster.toml node3 --undo)");
  auto& drain = drain_line.Bind<DrainCommand>();
  drain_line.AddCluster(&drain.source, &drain.key_file);
  drain_line.AddPositional("NODE", &drain.node, kNodeHelp);
  drain_line.AddFlag("--undo", &drain.undo, "End the drain, and give the node its share again");
  drain_line.AddFlag("--no-wait", &drain.no_wait, kNoWaitHelp);

  CommandLine& remove_line = program.AddSubcommand(
      "remove-node", "Take a drained or dead data node out of the cluster",
      R"(The node must be stopped; one that `redfs up` runs is stopped for you once it is drained.
Shards that it still holds are rebuilt at once. Nothing on its devices is erased.

Example:
  redfs remove-node /srv/redfs/cluster.toml node3)");
  auto& remove = remove_line.Bind<RemoveNodeCommand>();
  remove_line.AddCluster(&remove.source, &remove.key_file);
  remove_line.AddPositional("NODE", &remove.node, kNodeHelp);
}

}  // namespace redfs
