// The durable queue of shards to delete, which data nodes drain through their heartbeats.
// Shards join it in the transaction that frees them: see file_table.h.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "proto/ids.h"
#include "proto/store.pb.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

class DeadShards {
 public:
  explicit DeadShards(KvStore& files) : files_(files) {}

  Task<absl::Status> Load();

  // Says that a finished transaction has queued shards on these devices.
  void NoteQueued(const std::set<DeviceId>& devices);

  // Takes what the node has deleted off the queue, and orders some more.
  Task<absl::Status> Serve(const wire::Heartbeat& heartbeat, wire::HeartbeatReply& reply);

  // Takes some shards off the queue whose devices are gone for good.
  Task<absl::Status> DropSomeUnless(std::function<bool(DeviceId)> exists);

  Task<absl::StatusOr<uint64_t>> Count();

 private:
  Task<absl::StatusOr<std::vector<KeyValue>>> NextPage(DeviceId device);

  KvStore& files_;
  // The devices that may have shards in the queue, with the last key that was handed out. Going on
  // from there avoids scanning the store's tombstones again and again.
  std::map<DeviceId, std::string> cursors_;
};

}  // namespace redfs::meta
