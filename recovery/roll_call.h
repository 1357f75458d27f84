// Finds the data nodes when there is no metadata to list them: by listening where the metadata
// server would, to which they go on sending their heartbeats.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "base/sync.h"
#include "proto/cluster_map.h"
#include "proto/store.pb.h"
#include "server/meta/meta_server.h"

namespace redfs::recovery {

// It answers every call with Unavailable, so it changes nothing on the nodes.
class RollCall final : private Service {
 public:
  explicit RollCall(const MetaOptions& options) : options_(options) {}

  // Fails if the address is taken, as it is while the server runs.
  absl::Status Listen();
  // Must be awaited before destruction.
  Task<> Stop() { return transport_->Stop(); }

  // Returns once `nodes` have been heard, or after `limit`.
  Task<> Await(size_t nodes, Duration limit);

  size_t nodes() const { return heard_.size(); }
  Task<absl::StatusOr<ClusterMap>> Map() const;
  // The highest inode number that a node has been told of.
  uint64_t LastInode() const;

 private:
  Task<absl::StatusOr<Reply>> Handle(Request request) override;

  const MetaOptions& options_;
  const std::unique_ptr<Transport> transport_ = Transport::Tcp(options_.transport, nullptr);
  std::map<std::string, wire::Heartbeat> heard_;
  Condition changed_;
};

}  // namespace redfs::recovery
