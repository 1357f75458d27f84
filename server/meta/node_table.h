// The data nodes and their devices, as their heartbeats report them.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/units.h"
#include "proto/ids.h"
#include "proto/meta.pb.h"
#include "rpc/connection.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

class NodeTable {
 public:
  explicit NodeTable(KvStore& store) : store_(store) {}

  // Every node counts as up until it has had time to send a heartbeat.
  Task<absl::Status> Load();

  // A change of address or of devices is durable when this returns; usage is stored now and then.
  Task<absl::Status> NoteHeartbeat(const wire::Heartbeat& heartbeat,
                                   std::shared_ptr<Connection> connection);
  void NoteClosed(const Connection& connection);

  // Both are durable when they return. A node that is up cannot be removed, and one that starts
  // again after its removal joins anew.
  Task<absl::Status> SetDraining(std::string name, bool draining);
  Task<absl::Status> Remove(std::string name);

  // Counted from this server's start at the most. REQUIRES: the node is in the map.
  Duration DownFor(const std::string& name) const {
    return Clock::now() - nodes_.at(name).up_until;
  }
  // The same. REQUIRES: the node is being drained.
  Instant DrainingSince(const std::string& name) const { return draining_.at(name); }

  wire::ClusterMap Map() const;
  bool HasDevice(DeviceId device) const { return Owner(device) != nullptr; }
  size_t device_count() const;

  // Whether the usage in the map, of each node that is up, was reported after that moment.
  bool IsUsageNewerThan(Instant moment) const;

  // Whether programs have lately given some node more than a trickle of IO.
  bool foreground_busy() const { return Clock::now() < busy_until_; }

  // Calls the upkeep worker of the device's node, over its heartbeat connection. Unavailable if
  // the node is down or goes down, and NotFound if the device is gone for good.
  template <typename Answer, typename Message>
  Task<absl::StatusOr<Answer>> Call(DeviceId device, MethodId method, const Message& request) {
    CO_ASSIGN_OR_RETURN(const std::shared_ptr<Connection> connection, ConnectionTo(device));
    auto call = connection->Call(method, request.SerializeAsString(), nullptr);
    CO_ASSIGN_OR_RETURN(const std::string answer, co_await call);
    co_return ParseMessage<Answer>(answer);
  }

 private:
  struct Node {
    wire::NodeRecord record;
    std::string stored;  // The record as the store has it.
    Instant stored_at;
    Instant reported_at;
    int storing = 0;  // Heartbeats that are waiting for the store.
    Instant up_until;
    std::shared_ptr<Connection> connection;
  };

  absl::Status CheckKnown(const std::string& name) const;
  const Node* Owner(DeviceId device) const;
  absl::StatusOr<std::shared_ptr<Connection>> ConnectionTo(DeviceId device) const;

  KvStore& store_;
  std::map<std::string, Node> nodes_;
  Instant busy_until_;
  std::map<std::string, Instant> draining_;  // Since when.
};

}  // namespace redfs::meta
