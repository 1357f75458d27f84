// redfs down: stops the servers of a one-machine cluster. Its files stay.

#include <thread>

#include "cli/commands.h"
#include "cli/files.h"
#include "cli/local_cluster.h"
#include "cli/process.h"
#include "cli/values.h"

namespace redfs {
namespace {

using namespace std::chrono_literals;

constexpr Duration kDrainLimit = 15s;
constexpr const char* kOrForce = "With --force the servers stop anyway, and the mount stalls.";

absl::Status CheckUnmounted(const ClusterConfig& config) {
  const std::string by_address = JoinAddresses(config.metadata_servers);
  for (const MountEntry& mount : ListRedfsMounts()) {
    if (mount.source != config.source && mount.source != by_address) continue;
    return BadInput("the cluster is still mounted on {}\nUnmount it first: {} {}\n{}", mount.path,
                    geteuid() == 0 ? "umount" : "fusermount3 -u", ShellQuote(mount.path), kOrForce);
  }

  // A daemon outlives its mount by the time that it takes to commit, and locks the key meanwhile.
  for (const Instant deadline = Clock::now() + kDrainLimit;; std::this_thread::sleep_for(20ms)) {
    ASSIGN_OR_RETURN(const std::optional<pid_t> daemon, LockHolder(config.key_file));
    if (!daemon) return absl::OkStatus();
    if (Clock::now() > deadline) {
      return BadInput(
          "process {} still serves a mount of the cluster, in a container or after a lazy unmount\n"
          "Close that mount's files and unmount it, or send the process SIGTERM.\n{}",
          *daemon, kOrForce);
    }
  }
}

}  // namespace

absl::Status DownCommand::Run() const {
  ASSIGN_OR_RETURN(const LocalCluster cluster, LocalCluster::Open(directory));
  if (!force) RETURN_IF_ERROR(CheckUnmounted(cluster.config()));
  ASSIGN_OR_RETURN(const size_t metas, StopServers({cluster.Meta()}));
  ASSIGN_OR_RETURN(const size_t nodes, StopServers(cluster.Nodes()));
  fmt::print("{} Its files stay in {}.\n",
             metas + nodes == 0 ? "The cluster was not running." : "The cluster has stopped.",
             cluster.directory());
  return absl::OkStatus();
}

}  // namespace redfs
