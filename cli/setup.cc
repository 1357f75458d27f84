// redfs init and redfs join: the files from which a cluster of several machines runs.

#include <toml++/toml.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <sstream>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "base/loop.h"
#include "base/random.h"
#include "cli/ask_cluster.h"
#include "cli/files.h"
#include "cli/hosts.h"
#include "cli/subcommands.h"
#include "cli/values.h"
#include "server/meta/postgres/target.h"

namespace redfs {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPackagedDirectory = "/etc/redfs";  // Where the systemd units look.
constexpr uint16_t kMetaPort = 7400;
constexpr uint16_t kStorePort = 7401;

std::string Quoted(const std::string& text) {
  std::ostringstream quoted;
  quoted << toml::toml_formatter(toml::value(text), toml::format_flags::allow_unicode_strings);
  return quoted.str();
}

std::string Line(std::string_view key, const std::string& value) {
  return fmt::format("{} = {}\n", key, Quoted(value));
}

struct InitCommand {
  std::string directory;
  std::vector<std::string> metadata;

  absl::StatusOr<std::vector<std::string>> QuotedServers() const {
    if (metadata.empty()) {
      return BadInput("name the metadata servers, as in: --metadata meta1,meta2");
    }
    std::vector<std::string> servers;
    for (const std::string& text : metadata) {
      ASSIGN_OR_RETURN(const Address address, ParseHost(text, kMetaPort));
      RETURN_IF_ERROR(ParseReachableAddress(address.ToString()).status());
      if (address.port == 0) return BadInput("'{}' needs a port that stays the same", text);
      const std::string server = Quoted(address.ToString());
      if (std::ranges::count(servers, server) > 0) return BadInput("'{}' is named twice", text);
      servers.push_back(server);
    }
    return servers;
  }

  absl::Status Run() const {
    const auto servers = QuotedServers();
    RETURN_IF_ERROR(Annotate(servers.status(), "--metadata"));
    const fs::path file = fs::absolute(directory) / kClusterFileName;
    const fs::path key_file = fs::absolute(directory) / kKeyFileName;
    if (fs::exists(file)) {
      return BadInput(
          "{} exists, and was left alone\nTo add this machine to that cluster, run "
          "`redfs join`. A new cluster needs another folder.",
          file.string());
    }
    fs::create_directories(directory);
    RETURN_IF_ERROR(EnsureKeyFile(key_file));
    RETURN_IF_ERROR(ReplaceFile(
        file,
        fmt::format("# What servers and mounts need to know of this cluster.\n"
                    "id = \"{:016x}\"\nmetadata = [{}]\n{}",
                    RandomId(), absl::StrJoin(*servers, ", "), Line("key_file", kKeyFileName))));
    fmt::print(
        "Made {} and {}.\nCopy both to every server and client. Whoever has the key can read and "
        "change every file.\nThen run `redfs join meta` or `redfs join store` on each server.\n",
        file.string(), key_file.string());
    return absl::OkStatus();
  }
};

// What joining is for both kinds of server.
struct Joining {
  std::string directory;
  std::optional<std::string> listen;
  std::string state;
  std::string metrics;

  void Describe(CommandLine& line, const char* listen_help) {
    line.AddPositional("DIR", &directory, "The folder with cluster.toml and cluster.key");
    line.AddOption("--listen", "HOST[:PORT]", &listen, listen_help);
    line.AddOption("--state", "DIR", &state, "Where the server keeps its database");
    line.AddOption("--metrics", "ADDR", &metrics, "PORT, HOST:PORT or off, for Prometheus");
  }

  absl::StatusOr<ClusterConfig> LoadCluster() const {
    const fs::path file = fs::path(directory) / kClusterFileName;
    if (!fs::exists(file)) {
      return BadInput("{} does not exist\nCopy it, with cluster.key, from where `redfs init` ran.",
                      file.string());
    }
    return LoadClusterConfig(file);
  }

  absl::StatusOr<std::string> CommonLines(const Address& address) const {
    RETURN_IF_ERROR(Annotate(ParseMetricsAddress(metrics).status(), "--metrics"));
    if (state.empty()) return BadInput("--state: it is empty");
    return Line("cluster", kClusterFileName) + Line("listen", address.ToString()) +
           Line("state", fs::absolute(state)) + Line("metrics", metrics);
  }

  // Writes ROLE.toml if `load` accepts it. A different one that is there already may be all that
  // names a node's devices, so it is never replaced.
  template <typename Load>
  absl::Status Save(const std::string& role, const std::string& text, Load load) const {
    const fs::path file = fs::canonical(directory) / (role + ".toml");
    if (fs::exists(file)) {
      ASSIGN_OR_RETURN(const std::string old_text, ReadSmallFile(file));
      if (old_text != text) {
        return BadInput("{} exists, and was left alone\nEdit it, and restart the server.",
                        file.string());
      }
    }
    const fs::path draft = file.string() + ".draft";
    const absl::Cleanup remove_draft = [&draft] { unlink(draft.c_str()); };
    RETURN_IF_ERROR(ReplaceFile(draft, text));
    RETURN_IF_ERROR(load(draft).status());
    if (fs::create_directories(state)) fs::permissions(state, fs::perms::owner_all);
    RETURN_IF_ERROR(ReplaceFile(file, text));
    fmt::print("Made {}.\nStart the server with: {}\n", file.string(),
               file.parent_path() == kPackagedDirectory
                   ? "systemctl enable --now redfs-" + role
                   : fmt::format("redfs {} {}", role, ShellQuote(file.string())));
    return absl::OkStatus();
  }
};

absl::StatusOr<Address> OwnAddress(const std::string& text, uint16_t default_port) {
  ASSIGN_OR_RETURN(Address address, ParseHost(text, default_port));
  const absl::Status own = CheckOwnHost(address.host);
  if (own.ok()) return address;
  return BadInput("{}\nOr give --listen the address at which the other machines reach this one.",
                  own);
}

struct JoinMetaCommand {
  Joining joining = {.state = "/var/lib/redfs/meta", .metrics = "9740"};
  std::optional<std::string> database;

  absl::StatusOr<Address> ListenAddress(const std::vector<Address>& servers) const {
    if (joining.listen) return OwnAddress(*joining.listen, servers.front().port);
    std::vector<Address> own;
    std::ranges::copy_if(servers, std::back_inserter(own),
                         [](const Address& server) { return TryToListen({server.host, 0}).ok(); });
    if (own.size() != 1) {
      return BadInput("{} of the metadata servers ({}) {} this machine; say which with --listen",
                      own.empty() ? "none" : "several", JoinAddresses(servers),
                      own.empty() ? "is" : "are");
    }
    return OwnAddress(own.front().ToString(), kMetaPort);
  }

  absl::Status Run() const {
    const auto target = meta::postgres::Target::Parse(database.value_or(""));
    if (database) RETURN_IF_ERROR(Annotate(target.status(), "--database"));
    if (database && target->has_password()) {
      return BadInput(
          "--database: every user can see a command line; keep the password in a "
          "file of mode 0600, and name that with ?passfile=FILE");
    }
    ASSIGN_OR_RETURN(const ClusterConfig cluster, joining.LoadCluster());
    ASSIGN_OR_RETURN(const Address address, ListenAddress(cluster.metadata_servers));
    ASSIGN_OR_RETURN(std::string text, joining.CommonLines(address));
    if (database) text += Line("database", *database);
    return joining.Save("meta", text, LoadMetaConfig);
  }
};

struct JoinStoreCommand {
  Joining joining = {.state = "/var/lib/redfs/store", .metrics = "9741"};
  std::vector<std::string> devices;
  std::optional<std::string> name;
  std::optional<std::string> domain;
  std::optional<std::string> device_class;
  std::optional<std::string> size;

  absl::StatusOr<std::string> DeviceSections() const {
    if (size) {
      RETURN_IF_ERROR(Annotate(ParseSize(*size, LocalShape::kMinNodeBytes).status(), "--size"));
    }
    std::string text;
    std::set<fs::path> seen;
    for (const std::string& device : devices) {
      const fs::path path = fs::absolute(device).lexically_normal();
      if (!fs::exists(path) && (path.string().starts_with("/dev/") || !size)) {
        return BadInput("{} does not exist; name a block device, or a new file and its --size",
                        device);
      }
      if (fs::is_directory(path)) {
        return BadInput("{} is a folder; name a block device, or a file in it", device);
      }
      if (!seen.insert(fs::weakly_canonical(path)).second) {
        return BadInput("{} is named twice", device);
      }
      text += "\n[[device]]\n" + Line("path", path);
      if (size) text += Line("size", *size);
      if (device_class) text += Line("class", *device_class);
    }
    return text;
  }

  // A node that took another's name would tell the cluster that the other's devices are gone.
  static absl::Status CheckWithCluster(const ClusterConfig& cluster, const std::string& node,
                                       const Address& address) {
    ASSIGN_OR_RETURN(const TransportOptions transport, cluster.LoadTransport());
    ASSIGN_OR_RETURN(const std::unique_ptr<Loop> loop, Loop::Create());
    const absl::StatusOr<ClusterStatus> status = loop->Run(AskCluster(cluster, transport));
    if (absl::IsUnavailable(status.status())) {
      fmt::print("No metadata server answers yet; the node will keep trying.\n");
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(status.status());
    std::string namesake;
    for (const DeviceInfo& device : status->map.devices) {
      if (device.node != node) continue;
      if (device.address == address.ToString()) return absl::OkStatus();
      namesake = device.address;
    }
    if (namesake.empty()) return absl::OkStatus();
    return BadInput("the node at {} is already called {}; choose another with --name", namesake,
                    node);
  }

  absl::Status Run() const {
    ASSIGN_OR_RETURN(const ClusterConfig cluster, joining.LoadCluster());
    const std::string& metadata_host = cluster.metadata_servers.front().host;
    const std::string host = IsLoopback(metadata_host) ? metadata_host : HostName();
    ASSIGN_OR_RETURN(const Address address, OwnAddress(joining.listen.value_or(host), kStorePort));
    ASSIGN_OR_RETURN(const std::string common, joining.CommonLines(address));
    ASSIGN_OR_RETURN(const std::string sections, DeviceSections());
    const std::string node = name.value_or(HostName());
    RETURN_IF_ERROR(CheckWithCluster(cluster, node, address));
    const std::string own =
        Line("name", node) + Line("failure_domain", domain.value_or(HostName()));
    return joining.Save("store", common + own + sections, LoadStoreConfig);
  }
};

}  // namespace

void AddSetup(CommandLine& program) {
  CommandLine& init_line =
      program.AddSubcommand("init", "Make the key and the file of a cluster of several machines",
                            "Example:\n  redfs init /etc/redfs --metadata meta1,meta2");
  auto& init = init_line.Bind<InitCommand>();
  init_line.AddPositional("DIR", &init.directory, "Where cluster.toml and cluster.key go");
  init_line.AddOption("--metadata", "LIST", &init.metadata,
                      "The metadata servers, as HOST or HOST:PORT (default port 7400)");

  CommandLine& join = program.AddSubcommand("join", "Set this machine up as a server", "");
  CommandLine& meta_line = join.AddSubcommand("meta", "Write DIR/meta.toml, for a metadata server",
                                              "Example:\n  redfs join meta /etc/redfs");
  auto& meta = meta_line.Bind<JoinMetaCommand>();
  meta.joining.Describe(meta_line, "Address to serve on (default: this machine's in cluster.toml)");
  meta_line.AddOption("--database", "URL", &meta.database, "PostgreSQL, in place of RocksDB");

  CommandLine& line = join.AddSubcommand("store", "Write DIR/store.toml, for a data node",
                                         R"(Examples:
  redfs join store /etc/redfs /dev/nvme1n1 /dev/nvme2n1
  redfs join store /etc/redfs /srv/redfs.img --size 2T --domain rack3)");
  auto& store = line.Bind<JoinStoreCommand>();
  store.joining.Describe(line, "Address to serve on (default: the host name, port 7401)");
  line.AddPositional("DEVICE", &store.devices, "Blank block devices, or files to create");
  line.AddOption("--name", "NAME", &store.name, "Unique in the cluster (default: the host name)");
  line.AddOption("--domain", "NAME", &store.domain, "Its failure domain (default: the host name)");
  line.AddOption("--class", "NAME", &store.device_class, "The devices' class, for policies");
  line.AddOption("--size", "SIZE", &store.size, "Capacity of each device; a file needs it");
}

}  // namespace redfs
