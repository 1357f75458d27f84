#include "cli/config.h"

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "cli/config_table.h"
#include "cli/hosts.h"
#include "cli/values.h"
#include "proto/policy.h"
#include "server/meta/postgres/target.h"
#include "server/store/locality.h"

namespace redfs {
namespace {

namespace fs = std::filesystem;

constexpr auto kRequired = ConfigTable::Need::kRequired;
constexpr uint32_t kMaxStoreThreads = 256;
constexpr uint32_t kMaxBackupsKept = 1000;
constexpr uint32_t kMaxNumaNode = 1023;
template <typename Options>
constexpr uint64_t kMinServerMemoryBytes = (std::is_same_v<Options, MetaOptions> ? 32 : 128) * kMiB;

auto SizeFrom(uint64_t minimum) {
  return [=](const std::string& text) { return ParseSize(text, minimum); };
}

auto CountIn(uint32_t minimum, uint32_t maximum) {
  return [=](const std::string& text) { return ParseCount(text, minimum, maximum); };
}

absl::StatusOr<Duration> ParseDelay(std::string_view text) {
  return text == "0" ? Duration::zero() : ParseDuration(text);
}

// "10" or "10%", as a part of one.
absl::StatusOr<double> ParsePercent(std::string_view text) {
  if (text.ends_with('%')) text.remove_suffix(1);
  ASSIGN_OR_RETURN(const uint32_t percent, ParseCount(text, 1, 100));
  return percent / 100.0;
}

absl::StatusOr<ClusterId> ParseClusterId(const std::string& text) {
  uint64_t id = 0;
  const char* end = text.data() + text.size();
  if (text.size() != 16 || std::from_chars(text.data(), end, id, 16).ptr != end || id == 0) {
    return BadInput("'{}' is not 16 hexadecimal digits; `openssl rand -hex 8` makes an id", text);
  }
  return ClusterId{id};
}

absl::StatusOr<std::string> ParseDeviceClass(const std::string& text) {
  const Policy policy{.device_class = std::string(absl::StripAsciiWhitespace(text))};
  RETURN_IF_ERROR(policy.Validate());
  return policy.device_class;
}

// A key in the place of its file's name would end up in error messages.
absl::Status RefuseKey(const std::string& path) {
  if (path.size() != 2 * sizeof(ClusterKey) || !std::ranges::all_of(path, absl::ascii_isxdigit)) {
    return absl::OkStatus();
  }
  return BadInput("this looks like the key itself; put it in a file of mode 0600, and name that");
}

absl::StatusOr<Threading> ParseThreading(const std::string& text) {
  const std::string name = absl::StrReplaceAll(NormalizeName(text), {{" ", "_"}});
  if (name == "run_to_completion") return Threading::kRunToCompletion;
  if (name == "split") return Threading::kSplit;
  return BadInput("'{}' is neither run_to_completion nor split", text);
}

absl::StatusOr<uint64_t> ParseDeferredLimit(const std::string& text) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ParseSize(text));
  if (bytes > kMiB) return BadInput("'{}' is more than 1M", text);
  return bytes;
}

absl::Status AddCpus(const std::string& list, std::vector<int>& cpus) {
  ASSIGN_OR_RETURN(const auto more, store::ParseCpuList(absl::StrReplaceAll(list, {{" ", ""}})));
  cpus.insert(cpus.end(), more.begin(), more.end());
  return absl::OkStatus();
}

absl::StatusOr<std::string> ParseDatabase(const std::string& text, const std::string& file) {
  ASSIGN_OR_RETURN(const auto target, meta::postgres::Target::Parse(text));
  const fs::perms others = fs::status(file).permissions() & fs::perms::others_read;
  if (target.has_password() && others != fs::perms::none) {
    return BadInput("every user can read this password; run: chmod 600 {}", ShellQuote(file));
  }
  return text;
}

absl::Status AddServers(const std::string& list, std::vector<Address>& servers) {
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    const std::string text(absl::StripAsciiWhitespace(item));
    ASSIGN_OR_RETURN(Address address, Address::Parse(text));
    if (address.port == 0) return BadInput("'{}' needs the port that the server listens on", text);
    servers.push_back(std::move(address));
  }
  return absl::OkStatus();
}

absl::Status AddHosts(const std::string& list, std::vector<std::string>& hosts) {
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    std::string host = Trimmed(std::string(item));
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    if (host.empty() || std::ranges::count(host, ':') == 1) {
      return BadInput("'{}' is not an address without a port, such as 10.0.1.5", host);
    }
    hosts.push_back(std::move(host));
  }
  return absl::OkStatus();
}

// Reads a server's file: the keys that all servers share, and the rest through `read_own`.
template <typename Options>
absl::StatusOr<ClusterConfig> ReadServerFile(const std::string& path, ServerConfig<Options>& config,
                                             const ConfigTable::Reader& read_own) {
  Options& options = config.options;
  std::string cluster_file;
  RETURN_IF_ERROR(ConfigTable::ReadFile(path, [&](ConfigTable& table) {
    table.ReadPath("cluster", cluster_file, kRequired);
    table.ReadPath("state", options.state_directory, kRequired);
    table.ReadPath("run_directory", config.run_directory);
    table.Read("memory", options.memory_bytes, SizeFrom(kMinServerMemoryBytes<Options>));
    table.Read("metrics", config.metrics, ParseMetricsAddress);
    read_own(table);
  }));
  ASSIGN_OR_RETURN(ClusterConfig cluster, LoadClusterConfig(cluster_file));
  ASSIGN_OR_RETURN(options.transport, cluster.LoadTransport());
  options.cluster = *cluster.id;
  return cluster;
}

}  // namespace

absl::StatusOr<TransportOptions> ClusterConfig::LoadTransport() const {
  ASSIGN_OR_RETURN(const ClusterKey key, ClusterKey::Load(key_file));
  return TransportOptions{.key = key, .encrypt = encrypt};
}

absl::StatusOr<ClusterConfig> LoadClusterConfig(const std::string& path) {
  ClusterConfig config;
  RETURN_IF_ERROR(ConfigTable::ReadFile(path, [&](ConfigTable& table) {
    table.Read("id", config.id, ParseClusterId, kRequired);
    table.ForEachValue("metadata", kRequired, /*allow_list=*/true, [&](const std::string& text) {
      return AddServers(text, config.metadata_servers);
    });
    table.ForEachValue("key_file", ConfigTable::Need::kOptional, /*allow_list=*/false, RefuseKey);
    table.ReadPath("key_file", config.key_file, kRequired);
    table.ReadFlag("encrypt", config.encrypt);
    table.Read("transport", config.transport, ParseTransport);
    table.ForEachTable("local", ConfigTable::Need::kOptional, [&](ConfigTable& local) {
      LocalShape& shape = config.local.emplace();
      local.Read("nodes", shape.nodes, CountIn(LocalShape::kMinNodes, LocalShape::kMaxNodes),
                 kRequired);
      local.Read("size", shape.node_bytes, SizeFrom(LocalShape::kMinNodeBytes), kRequired);
    });
  }));
  config.source = fs::canonical(path);
  return config;
}

absl::StatusOr<ServerConfig<MetaOptions>> LoadMetaConfig(const std::string& path) {
  ServerConfig<MetaOptions> config;
  MetaOptions& options = config.options;
  const auto parse_database = [&](const std::string& text) { return ParseDatabase(text, path); };
  const auto read_own = [&](ConfigTable& table) {
    table.Read("listen", options.listen, Address::Parse);
    table.Read("data_shards", options.geometry.k, CountIn(1, kMaxDataShards));
    table.Read("parity_shards", options.geometry.m, CountIn(1, kMaxParityShards));
    table.Read("lease", options.lease, ParseDuration);
    table.Read("term_lease", options.term_lease, ParseDuration);
    table.Read("database", options.database, parse_database);
    table.ForEachValue("file_databases", ConfigTable::Need::kOptional, /*allow_list=*/true,
                       [&](const std::string& text) {
                         return parse_database(options.file_databases.emplace_back(text)).status();
                       });
    table.Read("repair_delay", options.upkeep.repair_delay, ParseDelay);
    table.Read("scrub_period", options.upkeep.scrub_period, ParsePeriod);
    table.Read("upkeep_share", options.upkeep.busy_share, ParsePercent);
    table.ReadFlag("rebalance", options.upkeep.rebalance);
    table.Read("compaction_delay", options.upkeep.compaction_delay, ParseDuration);
    table.Read("sweep_period", options.upkeep.sweep_period, ParsePeriod);
    table.Read("backup_interval", options.backup_interval, ParsePeriod);
    table.Read("backups_kept", options.backups_kept, CountIn(1, kMaxBackupsKept));
  };
  ASSIGN_OR_RETURN(const ClusterConfig cluster, ReadServerFile(path, config, read_own));
  if (options.listen.host.empty()) {
    if (cluster.metadata_servers.size() > 1) {
      return BadInput("{}: add a listen key, to say which of {} this server is", path,
                      JoinAddresses(cluster.metadata_servers));
    }
    options.listen = cluster.metadata_servers.front();
  }
  // Each would be active, with a file system of its own on the same data nodes.
  if (cluster.metadata_servers.size() > 1 && options.database.empty()) {
    return BadInput(
        "{} names several metadata servers, and they can share only PostgreSQL\nGive each the same "
        "`database` (`redfs join meta --database URL`), or name one server in `metadata`.",
        cluster.source);
  }
  return config;
}

absl::StatusOr<ServerConfig<StoreOptions>> LoadStoreConfig(const std::string& path) {
  ServerConfig<StoreOptions> config;
  StoreOptions& options = config.options;
  std::optional<TransportKind> transport;
  std::vector<std::string> rdma_hosts;
  const auto read_own = [&](ConfigTable& table) {
    options.name = HostName();
    table.ReadText("name", options.name);
    table.ReadText("failure_domain", options.failure_domain);
    table.Read("listen", options.listen, ParseReachableAddress, kRequired);
    table.Read("transport", transport, ParseTransport);
    table.ForEachValue("rdma_listen", ConfigTable::Need::kOptional, /*allow_list=*/true,
                       [&](const std::string& text) { return AddHosts(text, rdma_hosts); });
    table.Read("threads", options.threads, CountIn(1, kMaxStoreThreads));
    table.Read("deferred_limit", options.deferred_limit_bytes, ParseDeferredLimit);
    table.Read("threading", options.threading, ParseThreading);
    table.ForEachValue("cpus", ConfigTable::Need::kOptional, /*allow_list=*/true,
                       [&](const std::string& text) { return AddCpus(text, options.cpus); });
    table.ForEachTable("device", kRequired, [&](ConfigTable& section) {
      DeviceOptions& device = options.devices.emplace_back();
      section.ReadPath("path", device.path, kRequired);
      section.Read("size", device.capacity_bytes, SizeFrom(LocalShape::kMinNodeBytes));
      section.Read("class", device.device_class, ParseDeviceClass);
      section.Read("numa_node", device.numa_node, CountIn(0, kMaxNumaNode));
    });
  };
  ASSIGN_OR_RETURN(const ClusterConfig cluster, ReadServerFile(path, config, read_own));
  options.metadata_servers = cluster.metadata_servers;
  options.transport.kind =
      transport.value_or(rdma_hosts.empty() ? cluster.transport : TransportKind::kRdma);
  if (options.transport.kind == TransportKind::kRdma) {
    options.transport.rdma_hosts =
        rdma_hosts.empty() ? std::vector{options.listen.host} : rdma_hosts;
  }
  if (options.failure_domain.empty()) {
    // The nodes of `redfs up` play separate hosts.
    options.failure_domain = cluster.local ? options.name : HostName();
  }
  return config;
}

absl::StatusOr<ClusterConfig> ResolveCluster(const std::string& source,
                                             const std::string& key_file) {
  ClusterConfig config;
  const bool has_colon = source.find(':') != std::string::npos;
  if (has_colon && source.find('/') == std::string::npos && !fs::exists(source)) {
    RETURN_IF_ERROR(AddServers(source, config.metadata_servers));
    if (key_file.empty()) {
      return BadInput("{} needs the cluster's key: add -o keyfile=FILE (status: --keyfile FILE)",
                      source);
    }
    config.source = JoinAddresses(config.metadata_servers);
  } else {
    fs::path path = source;
    if (fs::is_directory(path)) path /= kClusterFileName;
    if (!fs::exists(path)) {
      return BadInput(
          "{} does not exist\nName the cluster.toml that `redfs up DIR` makes, or HOST:PORT.",
          path.string());
    }
    ASSIGN_OR_RETURN(config, LoadClusterConfig(path));
  }
  RETURN_IF_ERROR(Annotate(RefuseKey(key_file), "keyfile"));
  if (!key_file.empty()) config.key_file = fs::absolute(key_file);
  return config;
}

absl::Status EnsureKeyFile(const std::string& path) {
  return fs::exists(path) ? ClusterKey::Load(path).status() : ClusterKey::Generate().Save(path);
}

absl::StatusOr<Address> ParseReachableAddress(const std::string& text) {
  ASSIGN_OR_RETURN(Address address, Address::Parse(text));
  if (address.host == "0.0.0.0" || address.host == "::") {
    return BadInput("clients are sent to this address, so it must be one of the machine's, not {}",
                    address.host);
  }
  return address;
}

absl::StatusOr<TransportKind> ParseTransport(const std::string& text) {
  for (const TransportKind kind : {TransportKind::kTcp, TransportKind::kRdma}) {
    if (NormalizeName(text) == NameOf(kind)) return kind;
  }
  return BadInput("'{}' is not a transport: write tcp or rdma", text);
}

std::string_view NameOf(TransportKind kind) {
  return kind == TransportKind::kRdma ? "rdma" : "tcp";
}

std::string JoinAddresses(const std::vector<Address>& addresses) {
  return absl::StrJoin(addresses, ",", [](std::string* text, const Address& address) {
    *text += address.ToString();
  });
}

}  // namespace redfs
