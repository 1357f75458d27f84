#include "server/meta/dead_shards.h"

#include "base/sync.h"
#include "proto/meta_wire.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

constexpr size_t kShardsPerPage = 1024;
constexpr int kMaxShardsPerReply = 16 * 1024;

}  // namespace

Task<absl::Status> DeadShards::Load() {
  for (KvStore* const store : stores_.files()) {
    KeyRange range = keys::AllDeadShards();
    while (true) {
      CO_ASSIGN_OR_RETURN(const auto first, co_await ScanOnce(*store, range, 1));
      if (first.empty()) break;
      const DeviceId device = keys::LocationOfDeadShard(first.front().key).device;
      cursors_.try_emplace({device, store});
      range.from = keys::DeadShardsOn(device).to;
    }
  }
  co_return absl::OkStatus();
}

void DeadShards::NoteQueued(const std::set<DeviceId>& devices) {
  for (const DeviceId device : devices) {
    for (KvStore* const store : stores_.files()) cursors_.try_emplace({device, store});
  }
}

Task<absl::StatusOr<std::vector<KeyValue>>> DeadShards::NextPage(Queue queue) {
  while (cursors_.contains(queue)) {
    // Taken out first, so that shards that are queued during the scan put the queue back.
    const std::string cursor = cursors_.extract(queue).mapped();
    KeyRange range = keys::DeadShardsOn(queue.first);
    if (!cursor.empty()) range.SkipPast(cursor);
    auto page = co_await ScanOnce(*queue.second, range, kShardsPerPage);
    if (page.ok() && !page->empty()) {
      cursors_[queue] = page->back().key;
      co_return page;
    }
    if (!cursor.empty() || !page.ok()) cursors_[queue].clear();
    CO_RETURN_IF_ERROR(page.status());
  }
  co_return std::vector<KeyValue>();
}

Task<absl::Status> DeadShards::Serve(const wire::Heartbeat& heartbeat,
                                     wire::HeartbeatReply& reply) {
  std::vector<std::string> deletes;
  for (const wire::ShardOnDevice& shard : heartbeat.deleted()) {
    deletes.push_back(keys::DeadShard(FromWire(shard)));
  }
  // A shard's id does not say which store queued it.
  std::vector<Task<absl::Status>> removals;
  for (KvStore* const store : stores_.files()) removals.push_back(DeleteOnce(*store, deletes));
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(removals)));
  for (const wire::DeviceReport& report : heartbeat.devices()) {
    // It would delete nothing, and its orders would crowd out those for the node's other devices.
    if (!report.failure().empty()) continue;
    for (KvStore* const store : stores_.files()) {
      if (reply.delete_shards_size() >= kMaxShardsPerReply) break;
      const Queue queue(DeviceId{report.id()}, store);
      CO_ASSIGN_OR_RETURN(const auto page, co_await NextPage(queue));
      for (const KeyValue& pair : page) {
        *reply.add_delete_shards() = ToWire(keys::LocationOfDeadShard(pair.key));
      }
    }
  }
  co_return absl::OkStatus();
}

Task<absl::Status> DeadShards::DropSomeUnless(std::function<bool(DeviceId)> exists) {
  std::vector<Queue> gone;
  for (const auto& entry : cursors_) {
    if (!exists(entry.first.first)) gone.push_back(entry.first);
  }
  for (const Queue& queue : gone) {
    CO_ASSIGN_OR_RETURN(auto page, co_await NextPage(queue));
    std::vector<std::string> deletes;
    for (KeyValue& pair : page) deletes.push_back(std::move(pair.key));
    CO_RETURN_IF_ERROR(co_await DeleteOnce(*queue.second, std::move(deletes)));
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<uint64_t>> DeadShards::Count() {
  uint64_t total = 0;
  for (KvStore* const store : stores_.files()) {
    CO_ASSIGN_OR_RETURN(const uint64_t count, co_await CountKeys(*store, keys::AllDeadShards()));
    total += count;
  }
  co_return total;
}

}  // namespace redfs::meta
