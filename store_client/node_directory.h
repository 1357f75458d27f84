// Which data nodes there are, which of them answer, and the connections to them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/sync.h"
#include "proto/cluster_map.h"
#include "rpc/transport.h"

namespace redfs {

// A node that has failed is a suspect: callers are turned away from it at once, while probes in
// the background find out whether it is back. Belongs to one loop.
class NodeDirectory {
 public:
  using MapSource = std::function<Task<absl::StatusOr<ClusterMap>>()>;

  NodeDirectory(const TransportOptions& options, MapSource source);

  // REQUIRES: the map source has been made to fail, if it could wait for long.
  Task<> Stop();
  bool stopping() const { return scope_.stopping(); }

  // The cached map. It changes whenever the caller suspends.
  const ClusterMap& map() const { return map_; }

  // Starts a fetch of the map if it is older than `age`.
  void RefreshIfOlder(Duration age);

  // Waits for a map fetched after this call, but not for long: data must flow while the metadata
  // service is away. Returns whether it came.
  Task<bool> Refresh();

  // The open connection to the device's node, or null.
  std::shared_ptr<Connection> Connected(DeviceId device);

  // The same, connecting first if need be. NotFound if the device is gone for good.
  Task<absl::StatusOr<std::shared_ptr<Connection>>> Connect(DeviceId device);

  // Starts to connect, if need be, and waits until that has ended or is `limit` old. Returns false
  // if it is still under way.
  Task<bool> AwaitDial(DeviceId device, Duration limit);

  // Gives a suspect a moment to answer a probe.
  Task<> AwaitProbe(DeviceId device);

  // Whether a call to the device is expected to fail. Probes its node if that is due.
  bool IsSuspect(DeviceId device);

  // Notes that a call over `connection` to the device came back Unavailable.
  void ReportUnavailable(DeviceId device, const Connection& connection, const absl::Status& cause);

 private:
  struct Node {
    std::string name;
    std::string address;
    bool up = false;  // By the map.
    std::shared_ptr<Connection> connection;
    absl::Status failure;  // Not OK while it is a suspect.
    bool dialling = false;
    Instant dialled_at;
    Instant quarantined_until;
    Condition dialled;
  };

  Node* Find(DeviceId device);
  Task<> Fetch();
  void StartDial(Node& node);
  Task<> Dial(Node& node);
  Task<absl::Status> DialOnce(Node& node);
  static Task<> AwaitDialled(Node& node, Duration limit);
  static void Suspect(Node& node, const absl::Status& cause);

  const std::unique_ptr<Transport> transport_;
  const MapSource source_;

  ClusterMap map_;
  Instant map_asked_at_;  // When the fetch that brought `map_` began.
  bool fetching_ = false;
  Condition fetched_;

  std::map<std::string, Node> nodes_;  // Never erased from, so references stay good.
  absl::flat_hash_map<DeviceId, Node*> node_of_device_;
  absl::flat_hash_set<DeviceId> gone_;  // Asked for, and not in a map fetched after that.
  TaskScope scope_;
};

}  // namespace redfs
