// The metadata server: both namespaces, the mounts' leases and the cluster map.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task.h"
#include "proto/group.h"
#include "proto/ids.h"
#include "rpc/transport.h"

namespace redfs {
namespace meta {
class KvStore;
}  // namespace meta

struct UpkeepOptions {
  // How long a node may be down before its shards are rebuilt elsewhere.
  Duration repair_delay = std::chrono::minutes(5);
  // From the start of one scrub to that of the next. With zero, scrubs run only on demand.
  Duration scrub_period = std::chrono::days(14);
  // The part of the time for which upkeep runs while programs read or write.
  double busy_share = 0.1;
  bool rebalance = true;
  // How long a file must be left alone before it is compacted, unless space is short.
  Duration compaction_delay = std::chrono::seconds(10);
  // Between sweeps for orphaned shards, when no fault calls for one.
  Duration sweep_period = std::chrono::hours(1);
};

struct MetaOptions {
  ClusterId cluster{};
  std::string state_directory;
  Address listen;
  TransportOptions transport;
  Geometry geometry;
  Duration lease = std::chrono::seconds(10);
  uint64_t memory_bytes = 512 * kMiB;
  UpkeepOptions upkeep;

  // How often the metadata is backed up to the data nodes, if it has changed. With zero, only on
  // demand.
  Duration backup_interval = std::chrono::minutes(10);
  uint32_t backups_kept = 4;

  // PostgreSQL connection strings, which may hold passwords. With no `database`, the metadata is in
  // RocksDB under `state_directory`. With no `file_databases`, it holds both namespaces.
  std::string database;
  std::vector<std::string> file_databases;
  // How long the active server goes on without reaching its databases, and a standby waits for it.
  Duration term_lease = std::chrono::seconds(5);

  // If set, it makes the store, and `state_directory` is not used.
  std::function<std::unique_ptr<meta::KvStore>()> open_store;
};

class MetaServer {
 public:
  // Opens or creates the store, and serves on the current loop. A new root directory belongs to
  // the user who runs the server. Refuses, untouched, another cluster's state or a newer format.
  static Task<absl::StatusOr<std::unique_ptr<MetaServer>>> Start(MetaOptions options);

  virtual ~MetaServer() = default;

  virtual const Address& address() const = 0;

  // False for a standby, which answers layout fetches and is Unavailable for everything else.
  virtual bool active() const = 0;

  // Must be awaited before destruction.
  virtual Task<> Stop() = 0;
};

}  // namespace redfs
