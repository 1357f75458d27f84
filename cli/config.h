// The configuration files, which docs/usage.md describes. An error names the file and the line.
// A relative path in a file starts at the file's folder; every path that comes back is absolute.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "cli/metrics_endpoint.h"
#include "server/meta/meta_server.h"
#include "server/store/store_server.h"

namespace redfs {

inline constexpr const char* kClusterFileName = "cluster.toml";
inline constexpr const char* kKeyFileName = "cluster.key";

// The data nodes of a cluster that `redfs up` made.
struct LocalShape {
  static constexpr uint32_t kMinNodes = 3;  // A 1+2 stripe.
  static constexpr uint32_t kMaxNodes = 64;
  static constexpr uint64_t kMinNodeBytes = 64 * kMiB;

  uint32_t nodes = 6;
  uint64_t node_bytes = 64 * kGiB;
};

// What every member and client of a cluster needs to know.
struct ClusterConfig {
  std::string source;           // The file's canonical path, or else HOST:PORT[,HOST:PORT].
  std::optional<ClusterId> id;  // Known if there is a file.
  std::vector<Address> metadata_servers;
  std::string key_file;
  bool encrypt = true;
  TransportKind transport = TransportKind::kTcp;  // For nodes and mounts that name none.
  std::optional<LocalShape> local;

  // Reads the key. The result is for TCP, which every server speaks.
  absl::StatusOr<TransportOptions> LoadTransport() const;
};

template <typename Options>
struct ServerConfig {
  Options options;
  std::string run_directory;  // See RunDirectory. Empty if the server is to keep none.
  MetricsAddress metrics = DefaultMetricsAddress();
};

absl::StatusOr<ClusterConfig> LoadClusterConfig(const std::string& path);
absl::StatusOr<ServerConfig<MetaOptions>> LoadMetaConfig(const std::string& path);
absl::StatusOr<ServerConfig<StoreOptions>> LoadStoreConfig(const std::string& path);

// `source` is a cluster file, its folder, or HOST:PORT[,HOST:PORT]. The last needs `key_file`,
// which otherwise may be empty, or replaces the cluster file's.
absl::StatusOr<ClusterConfig> ResolveCluster(const std::string& source,
                                             const std::string& key_file);

// Makes a new key, unless the file holds one.
absl::Status EnsureKeyFile(const std::string& path);

// HOST:PORT, where HOST is no wildcard.
absl::StatusOr<Address> ParseReachableAddress(const std::string& text);

// "tcp" or "rdma".
absl::StatusOr<TransportKind> ParseTransport(const std::string& text);
std::string_view NameOf(TransportKind kind);

std::string JoinAddresses(const std::vector<Address>& addresses);

}  // namespace redfs
