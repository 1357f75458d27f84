// redfs restore: rebuilds a stopped metadata server's stores from the data nodes, or from a file.

#include "recovery/restore.h"

#include <sys/wait.h>

#include <filesystem>
#include <ranges>
#include <thread>

#include "cli/backup.h"
#include "cli/backup_file.h"
#include "cli/local_cluster.h"
#include "cli/process.h"
#include "cli/subcommands.h"
#include "cli/values.h"
#include "recovery/roll_call.h"
#include "server/meta/backup_shards.h"

namespace redfs {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr Duration kNodeStartLimit = 5min;  // A node may have a long log to replay.
constexpr Duration kNodeStartPoll = 20ms;

struct RestoreCommand {
  std::string target;
  std::optional<std::string> file;
  std::optional<std::string> backup;
  std::string wait = "10";
  bool list = false;

  absl::Status Run() const;
};

// Starts the nodes that have state and are not running. Returns how many then serve.
absl::StatusOr<size_t> StartNodes(const LocalCluster& cluster) {
  std::vector<std::pair<RunDirectory, pid_t>> starting;
  size_t serving = 0;
  for (const LocalServer& node : cluster.Nodes()) {
    if (!fs::exists(node.config_file()) || !fs::exists(node.directory + "/state")) continue;
    ASSIGN_OR_RETURN(const std::optional<pid_t> owner, node.run_directory().Owner());
    if (owner) {
      ++serving;
      continue;
    }
    node.run_directory().ForgetAddress();
    ASSIGN_OR_RETURN(const pid_t child,
                     SpawnDetached({"store", node.config_file()}, node.log_file()));
    starting.emplace_back(node.run_directory(), child);
  }
  const Instant deadline = Clock::now() + kNodeStartLimit;
  for (const auto& [directory, child] : starting) {
    while (!directory.AnnouncedAddress().ok() && waitpid(child, nullptr, WNOHANG) == 0 &&
           Clock::now() < deadline) {
      std::this_thread::sleep_for(kNodeStartPoll);
    }
    serving += directory.AnnouncedAddress().ok();
  }
  return serving;
}

class Restorer {
 public:
  Restorer(const RestoreCommand& command, MetaOptions options, Loop& loop)
      : command_(command), options_(std::move(options)), loop_(loop) {}
  Restorer(const Restorer&) = delete;
  Restorer& operator=(const Restorer&) = delete;

  ~Restorer() {
    loop_.Run(store_.Stop());
    loop_.Run(roll_call_.Stop());
  }

  // With a one-machine cluster, first starts them.
  absl::Status FindNodes(const std::optional<LocalCluster>& cluster, Duration wait) {
    RETURN_IF_ERROR(roll_call_.Listen());
    size_t expected = SIZE_MAX;
    if (cluster) {
      ASSIGN_OR_RETURN(expected, StartNodes(*cluster));
    }
    loop_.Run(roll_call_.Await(expected, wait));
    fmt::print("Data nodes that answer: {}\n", roll_call_.nodes());
    return absl::OkStatus();
  }

  void List() {
    const meta::StoredBackups backups = loop_.Run(meta::FindBackups(store_));
    if (backups.empty()) fmt::print("They hold no backup.\n");
    for (const auto& [id, backup] : backups) {
      const auto seal = loop_.Run(meta::ShardSource(store_, backup).ReadSeal());
      fmt::print("{}\n", seal.ok() ? Describe(*seal)
                                   : fmt::format("{} cannot be used: {}", id, seal.status()));
    }
  }

  absl::Status FromFile() {
    FileSource source(*command_.file);
    return Restore(source);
  }

  // The newest that can be read, unless one is named.
  absl::Status FromNodes() {
    const meta::StoredBackups backups = loop_.Run(meta::FindBackups(store_));
    for (const auto& [number, shards] : std::views::reverse(backups)) {
      if (command_.backup && *command_.backup != std::to_string(number)) continue;
      meta::ShardSource trial(store_, shards);
      const auto seal = loop_.Run(trial.ReadSeal());
      absl::Status usable =
          seal.ok() ? loop_.Run(recovery::VerifyBackup(trial, options_.cluster)).status()
                    : seal.status();
      if (usable.ok()) {
        fmt::print("Restoring backup {}.\n", Describe(*seal));
        meta::ShardSource source(store_, shards);
        return Restore(source);
      }
      if (!absl::IsDataLoss(usable)) return usable;
      fmt::print("Backup {} cannot be used: {}\n", number, usable);
    }
    return absl::NotFoundError(fmt::format(
        "the data nodes that answer hold no usable backup{}\nStart more of them, give them longer "
        "with --wait, see --list, or restore a file with --from.",
        command_.backup ? " called " + Printable(*command_.backup) : ""));
  }

 private:
  absl::Status Restore(meta::BackupSource& source) {
    ASSIGN_OR_RETURN(
        const recovery::Restored restored,
        loop_.Run(recovery::Restore(options_, source, store_.nodes(), roll_call_.LastInode())));
    fmt::print("Restored {}, and found {} that moved after the backup.\n",
               Counted(restored.inodes, "inode"), Counted(restored.moved_shards, "shard"));
    return absl::OkStatus();
  }

  const RestoreCommand& command_;
  const MetaOptions options_;
  Loop& loop_;
  recovery::RollCall roll_call_{options_};
  StoreClient store_{options_.transport, [this] { return roll_call_.Map(); }};
};

// The metadata server's configuration. For a one-machine cluster, this locks it and makes the
// server's folder if that has gone.
absl::StatusOr<MetaOptions> OptionsOf(const std::string& target,
                                      std::optional<LocalCluster>& cluster) {
  std::string config = target;
  if (fs::is_directory(target) || fs::path(target).filename() == kClusterFileName) {
    auto opened = LocalCluster::Open(target);
    if (!opened.ok()) {
      return BadInput("{}\nFor a cluster of several machines, name the metadata server's own file.",
                      opened.status());
    }
    cluster = *std::move(opened);
    RETURN_IF_ERROR(cluster->CheckOwner());
    RETURN_IF_ERROR(cluster->Configure(cluster->Meta()));
    config = cluster->Meta().config_file();
  }
  ASSIGN_OR_RETURN(auto loaded, LoadMetaConfig(config));
  return std::move(loaded.options);
}

absl::Status RestoreCommand::Run() const {
  if (file.has_value() + backup.has_value() + list > 1) {
    return BadInput("--from, --backup and --list do not go together");
  }
  const absl::StatusOr<Duration> patience = ParseDuration(wait);
  RETURN_IF_ERROR(Annotate(patience.status(), "--wait"));
  std::optional<LocalCluster> cluster;
  ASSIGN_OR_RETURN(const MetaOptions options, OptionsOf(target, cluster));
  PrepareToServe();
  ASSIGN_OR_RETURN(const std::unique_ptr<Loop> loop, Loop::Create());
  if (file) {
    FileSource source(*file);
    const auto header = loop->Run(recovery::VerifyBackup(source, options.cluster));
    RETURN_IF_ERROR(Annotate(header.status(), Printable(*file)));
    fmt::print("Restoring the backup of {}.\n", FormatTime(header->taken_at()));
  }

  Restorer restorer(*this, options, *loop);
  RETURN_IF_ERROR(restorer.FindNodes(cluster, *patience));
  if (list) {
    restorer.List();
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(file ? restorer.FromFile() : restorer.FromNodes());
  const std::string source = cluster ? ShellQuote(cluster->directory()) : "CLUSTER.toml";
  fmt::print("Next:\n  {}\n", cluster ? "redfs up " + source : "Start the metadata server.");
  fmt::print("  redfs fsck {0}\n  redfs confirm {0}\n", source);
  fmt::print("No shard is deleted until you confirm. Mounts from before must be made again.\n");
  return absl::OkStatus();
}

}  // namespace

void AddRestore(CommandLine& program) {
  CommandLine& line = program.AddSubcommand(
      "restore", "Rebuild lost metadata from the data nodes, or from a file",
      R"(Run it on the metadata server's host, as its user, while that server is stopped and the data
nodes run. It fills the store that the server's configuration names, which must hold no files.

Examples:
  redfs restore /srv/redfs
  redfs restore /etc/redfs/meta.toml --from /backups/redfs.bak)");
  auto& restore = line.Bind<RestoreCommand>();
  line.AddPositional("TARGET", &restore.target,
                     "The folder of `redfs up`, or a metadata server's CONFIG");
  line.AddOption("--from", "FILE", &restore.file, "A file that `redfs backup --to` wrote");
  line.AddOption("--backup", "ID", &restore.backup,
                 "This one of the nodes' backups, not the newest");
  line.AddFlag("--list", &restore.list, "Only list the backups on the data nodes");
  line.AddOption("--wait", "TIME", &restore.wait, "How long to listen for data nodes");
}

}  // namespace redfs
