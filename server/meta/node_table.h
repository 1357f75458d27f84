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

  wire::ClusterMap Map() const;
  bool HasDevice(DeviceId device) const;

 private:
  struct Node {
    wire::NodeRecord record;
    std::string stored;  // The record as the store has it.
    Instant stored_at;
    Instant up_until;
    std::shared_ptr<Connection> connection;
  };

  KvStore& store_;
  std::map<std::string, Node> nodes_;
};

}  // namespace redfs::meta
