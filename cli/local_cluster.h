// The folder of a one-machine cluster: cluster.toml, cluster.key, meta/ and node1/ to nodeN/.
#pragma once

#include <string>
#include <vector>

#include "base/fd.h"
#include "base/status.h"
#include "cli/config.h"
#include "cli/run_directory.h"

namespace redfs {

struct LocalServer {
  std::string name;
  std::string directory;

  bool is_meta() const { return name == "meta"; }
  std::string config_file() const { return directory + "/config.toml"; }
  std::string log_file() const { return directory + "/log"; }
  RunDirectory run_directory() const { return RunDirectory(directory); }
};

// Returns how many were running.
absl::StatusOr<size_t> StopServers(const std::vector<LocalServer>& servers);

// While this lives, every other `up` and `down` of the same folder waits.
class LocalCluster {
 public:
  static absl::StatusOr<LocalCluster> Open(const std::string& directory);

  // Makes a cluster of this shape if the folder is missing or empty. Refuses any other folder that
  // holds no cluster.
  static absl::StatusOr<LocalCluster> OpenOrCreate(const std::string& directory,
                                                   const LocalShape& shape, const std::string& host,
                                                   TransportKind transport);

  const std::string& directory() const { return directory_; }
  const ClusterConfig& config() const { return config_; }
  const LocalShape& shape() const { return *config_.local; }
  const std::string& host() const { return config_.metadata_servers.front().host; }

  LocalServer Meta() const { return {"meta", directory_ + "/meta"}; }
  std::vector<LocalServer> Nodes() const;  // Without the retired ones.

  // Raises the number of nodes in cluster.toml.
  absl::Status Grow(uint32_t nodes);
  // Keeps `up` from starting the node again. Its folder stays.
  static absl::Status Retire(const LocalServer& node);

  // Makes the server's folder and configuration, if they are missing. Refuses a folder that holds
  // other things, and refuses to replace lost metadata with an empty file system.
  absl::Status Prepare(const LocalServer& server) const;
  // The same for a restore, which is what lost metadata needs.
  absl::Status Configure(const LocalServer& server) const;

  // Root would leave files behind that the owner's servers cannot open.
  absl::Status CheckOwner() const;

 private:
  LocalCluster() = default;

  absl::Status Lock(const std::string& directory);
  absl::Status Create(const LocalShape& shape, const std::string& host,
                      TransportKind transport) const;
  absl::Status Load();

  Fd lock_;
  std::string directory_;
  ClusterConfig config_;
};

}  // namespace redfs
