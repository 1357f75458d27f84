// The durable queue of shards to delete, which data nodes drain through their heartbeats.
// Shards join it in the transaction that frees them: see file_table.h.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "proto/ids.h"
#include "proto/store.pb.h"
#include "server/meta/stores.h"

namespace redfs::meta {

class DeadShards {
 public:
  explicit DeadShards(Stores& stores) : stores_(stores) {}

  Task<absl::Status> Load();

  // Says that a finished transaction has queued shards on these devices.
  void NoteQueued(const std::set<DeviceId>& devices);

  // Takes what the node has deleted off the queue, and orders some more.
  Task<absl::Status> Serve(const wire::Heartbeat& heartbeat, wire::HeartbeatReply& reply);

  // Takes some shards off the queue whose devices are gone for good.
  Task<absl::Status> DropSomeUnless(std::function<bool(DeviceId)> exists);

  Task<absl::StatusOr<uint64_t>> Count();

 private:
  using Queue = std::pair<DeviceId, KvStore*>;  // Each store has a part of each device's queue.

  Task<absl::StatusOr<std::vector<KeyValue>>> NextPage(Queue queue);

  Stores& stores_;
  // The queues that may hold shards, with the last key that was handed out. Going on from there
  // avoids scanning the store's tombstones again and again.
  std::map<Queue, std::string> cursors_;
};

}  // namespace redfs::meta
