#include "cli/local_cluster.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/random.h"
#include "cli/files.h"
#include "cli/hosts.h"
#include "cli/process.h"
#include "cli/values.h"

namespace redfs {
namespace {

namespace fs = std::filesystem;

constexpr Duration kStopLimit = std::chrono::seconds(30);

// Beside the node's folder, so that it outlasts that.
constexpr const char* kRetiredSuffix = ".removed";

constexpr const char* kClusterTemplate = R"(# What servers and mounts need to know of this cluster.
id = "{:016x}"
metadata = ["{}"]
key_file = "{}"
transport = "{}"

# The data nodes that `redfs up` runs.
[local]
nodes = {}
size = "{}"
)";

constexpr const char* kMetaTemplate = R"(cluster = "../cluster.toml"
state = "state"
run_directory = "."
data_shards = {}
parity_shards = {}
)";

constexpr const char* kNodeTemplate = R"(cluster = "../cluster.toml"
name = "{}"
listen = "{}"
state = "state"
run_directory = "."

[[device]]
path = "device"
size = "{}"
)";

// Unlike FormatSize(), this reads back as the same number.
std::string ExactSize(uint64_t bytes) {
  if (bytes % kGiB == 0) return fmt::format("{}G", bytes / kGiB);
  if (bytes % kMiB == 0) return fmt::format("{}M", bytes / kMiB);
  return fmt::format("{}", bytes);
}

absl::Status RefuseStrangers(const std::string& directory, const std::set<std::string>& ours) {
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    const fs::path name = entry.path().filename();
    const bool unfinished = name.extension() == kUnfinishedSuffix && ours.contains(name.stem());
    if (!ours.contains(name) && !unfinished && name != "lost+found") {
      return BadInput(
          "{} holds other data ({}), so it was left alone\nA cluster needs a new or empty folder.",
          directory, name.string());
    }
  }
  return absl::OkStatus();
}

// The metadata server keeps its port for life. It lies below the range that the kernel hands out,
// so that no outgoing connection takes it while the server is down.
absl::StatusOr<Address> PickLastingAddress(const std::string& host) {
  constexpr uint16_t kFirstPort = 10000;
  constexpr uint16_t kEndPort = 30000;
  absl::Status status;
  for (int attempt = 0; attempt < 100; ++attempt) {
    const uint16_t port = kFirstPort + RandomId() % (kEndPort - kFirstPort);
    status = TryToListen({host, port}).status();
    if (status.ok()) return Address{host, port};
    if (ErrnoOf(status) != EADDRINUSE) break;
  }
  return BadInput("cannot listen on {}: {}\nGive --listen an address of this machine.", host,
                  status);
}

bool HasContents(const fs::path& directory) {
  return fs::exists(directory) && !fs::is_empty(directory);
}

}  // namespace

absl::StatusOr<size_t> StopServers(const std::vector<LocalServer>& servers) {
  std::vector<std::pair<std::string, Process>> stopping;
  for (const LocalServer& server : servers) {
    ASSIGN_OR_RETURN(const std::optional<pid_t> pid, server.run_directory().Owner());
    if (!pid) continue;
    if (*pid == 0) return BadInput("{} runs in another container; stop it there", server.name);
    ASSIGN_OR_RETURN(Process process, Process::Open(*pid));
    RETURN_IF_ERROR(Annotate(process.Signal(SIGTERM), "cannot stop " + server.name));
    RETURN_IF_ERROR(process.Signal(SIGCONT));
    stopping.emplace_back(server.name, std::move(process));
  }
  const Instant deadline = Clock::now() + kStopLimit;
  for (const auto& [name, process] : stopping) {
    if (process.AwaitExit(deadline - Clock::now())) continue;
    fmt::print(stderr, "{} did not stop in time, and is killed. What it stored is safe.\n", name);
    RETURN_IF_ERROR(process.Signal(SIGKILL));
    if (!process.AwaitExit(kStopLimit)) {
      return absl::DeadlineExceededError(name + " is stuck in the kernel; check its disk");
    }
  }
  return stopping.size();
}

absl::StatusOr<LocalCluster> LocalCluster::Open(const std::string& directory) {
  LocalCluster cluster;
  RETURN_IF_ERROR(cluster.Lock(directory));
  RETURN_IF_ERROR(cluster.Load());
  return cluster;
}

absl::StatusOr<LocalCluster> LocalCluster::OpenOrCreate(const std::string& directory,
                                                        const LocalShape& shape,
                                                        const std::string& host,
                                                        TransportKind transport) {
  if (!fs::exists(directory)) fs::create_directories(directory);
  LocalCluster cluster;
  RETURN_IF_ERROR(cluster.Lock(directory));
  if (!fs::exists(fs::path(cluster.directory_) / kClusterFileName)) {
    RETURN_IF_ERROR(cluster.Create(shape, host, transport));
  }
  RETURN_IF_ERROR(cluster.Load());
  RETURN_IF_ERROR(cluster.CheckOwner());
  return cluster;
}

absl::Status LocalCluster::CheckOwner() const {
  struct stat file = {};
  if (stat(config_.source.c_str(), &file) == 0 && file.st_uid != geteuid()) {
    return BadInput("the cluster in {} belongs to user {}; run this as that user", directory_,
                    file.st_uid);
  }
  return absl::OkStatus();
}

std::vector<LocalServer> LocalCluster::Nodes() const {
  std::vector<LocalServer> nodes;
  for (uint32_t number = 1; number <= shape().nodes; ++number) {
    const std::string name = fmt::format("node{}", number);
    const LocalServer node{name, directory_ + "/" + name};
    if (!fs::exists(node.directory + kRetiredSuffix)) nodes.push_back(node);
  }
  return nodes;
}

// Changes only the one line, and so keeps what the user has added to the file.
absl::Status LocalCluster::Grow(uint32_t nodes) {
  ASSIGN_OR_RETURN(const Fd file, OpenFile(config_.source, O_RDONLY));
  ASSIGN_OR_RETURN(const std::string text, ReadRest(file));
  std::vector<std::string> lines = absl::StrSplit(text, '\n');
  const auto line = std::ranges::find_if(lines, [](const std::string& one) {
    return NormalizeName(one.substr(0, one.find('='))) == "nodes";
  });
  if (line == lines.end()) {
    return BadInput("set nodes = {} under [local] in {}, and run this again", nodes,
                    config_.source);
  }
  *line = fmt::format("nodes = {}", nodes);
  RETURN_IF_ERROR(ReplaceFile(config_.source, absl::StrJoin(lines, "\n")));
  return Load();
}

absl::Status LocalCluster::Retire(const LocalServer& node) {
  return ReplaceFile(node.directory + kRetiredSuffix,
                     "Delete this file to have `redfs up` start the node again.\n");
}

absl::Status LocalCluster::Prepare(const LocalServer& server) const {
  if (server.is_meta() && !HasContents(server.directory + "/state")) {
    for (const LocalServer& node : Nodes()) {
      if (!HasContents(node.directory + "/state")) continue;
      return BadInput(
          "the metadata in {0}/state is gone, but {1} still has its state\nPut {0} back, or "
          "bring the latest backup back from the data nodes with: redfs restore {2}\nTo start "
          "again with no files, delete {2}. If the metadata is in PostgreSQL, give --metadata "
          "again.",
          server.directory, node.name, ShellQuote(directory_));
    }
  }
  return Configure(server);
}

absl::Status LocalCluster::Configure(const LocalServer& server) const {
  if (fs::exists(server.config_file())) return absl::OkStatus();

  // The devices hold file contents, which only the key may unlock.
  if (mkdir(server.directory.c_str(), 0700) != 0 && errno != EEXIST) {
    return ErrnoError(errno, server.directory);
  }
  RETURN_IF_ERROR(RefuseStrangers(
      server.directory, {"config.toml", "state", "device", "log", "pid", "address", "metrics"}));
  if (server.is_meta()) {
    const Geometry usual;
    const uint32_t k = std::min(usual.k, shape().nodes - usual.m);
    return ReplaceFile(server.config_file(), fmt::format(kMetaTemplate, k, usual.m));
  }
  const Address any_port = {host(), 0};
  return ReplaceFile(
      server.config_file(),
      fmt::format(kNodeTemplate, server.name, any_port.ToString(), ExactSize(shape().node_bytes)));
}

absl::Status LocalCluster::Lock(const std::string& directory) {
  const fs::path given(directory);
  const bool names_file = given.filename() == kClusterFileName && fs::is_regular_file(given);
  const fs::path path = names_file ? fs::canonical(given).parent_path() : given;
  ASSIGN_OR_RETURN(lock_, OpenFile(path, O_RDONLY | O_DIRECTORY));
  if (flock(lock_.get(), LOCK_EX) != 0) return ErrnoError(errno, directory);
  directory_ = fs::canonical(path);
  return absl::OkStatus();
}

absl::Status LocalCluster::Create(const LocalShape& shape, const std::string& host,
                                  TransportKind transport) const {
  RETURN_IF_ERROR(RefuseStrangers(directory_, {kClusterFileName, kKeyFileName}));
  ASSIGN_OR_RETURN(const Address address, PickLastingAddress(host));
  RETURN_IF_ERROR(EnsureKeyFile(fs::path(directory_) / kKeyFileName));
  return ReplaceFile(fs::path(directory_) / kClusterFileName,
                     fmt::format(kClusterTemplate, RandomId(), address.ToString(), kKeyFileName,
                                 NameOf(transport), shape.nodes, ExactSize(shape.node_bytes)));
}

absl::Status LocalCluster::Load() {
  const fs::path file = fs::path(directory_) / kClusterFileName;
  if (!fs::exists(file)) {
    return BadInput("{} holds no cluster; name the folder that was given to `redfs up`",
                    directory_);
  }
  ASSIGN_OR_RETURN(config_, LoadClusterConfig(file));
  if (!config_.local) {
    return BadInput(
        "{} has no [local] section, so `redfs up` did not make it\nIts servers are run one by one, "
        "with `redfs meta` and `redfs store`.",
        file.string());
  }
  return absl::OkStatus();
}

}  // namespace redfs
