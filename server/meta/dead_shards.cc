#include "server/meta/dead_shards.h"

#include "proto/meta_wire.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

constexpr size_t kShardsPerPage = 1024;
constexpr int kMaxShardsPerReply = 16 * 1024;

}  // namespace

Task<absl::Status> DeadShards::Load() {
  KeyRange range = keys::AllDeadShards();
  while (true) {
    CO_ASSIGN_OR_RETURN(const auto first, co_await ScanOnce(files_, range, 1));
    if (first.empty()) co_return absl::OkStatus();
    const DeviceId device = keys::LocationOfDeadShard(first.front().key).device;
    cursors_.try_emplace(device);
    range.from = keys::DeadShardsOn(device).to;
  }
}

void DeadShards::NoteQueued(const std::set<DeviceId>& devices) {
  for (const DeviceId device : devices) cursors_.try_emplace(device);
}

Task<absl::StatusOr<std::vector<KeyValue>>> DeadShards::NextPage(DeviceId device) {
  while (cursors_.contains(device)) {
    // Taken out first, so that shards that are queued during the scan put the device back.
    const std::string cursor = cursors_.extract(device).mapped();
    KeyRange range = keys::DeadShardsOn(device);
    if (!cursor.empty()) range.SkipPast(cursor);
    auto page = co_await ScanOnce(files_, range, kShardsPerPage);
    if (page.ok() && !page->empty()) {
      cursors_[device] = page->back().key;
      co_return page;
    }
    if (!cursor.empty() || !page.ok()) cursors_[device].clear();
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
  CO_RETURN_IF_ERROR(co_await DeleteOnce(files_, std::move(deletes)));
  for (const wire::DeviceReport& report : heartbeat.devices()) {
    if (reply.delete_shards_size() >= kMaxShardsPerReply) break;
    const DeviceId device{report.id()};
    CO_ASSIGN_OR_RETURN(const auto page, co_await NextPage(device));
    for (const KeyValue& pair : page) {
      *reply.add_delete_shards() = ToWire(keys::LocationOfDeadShard(pair.key));
    }
  }
  co_return absl::OkStatus();
}

Task<absl::Status> DeadShards::DropSomeUnless(std::function<bool(DeviceId)> exists) {
  std::vector<DeviceId> gone;
  for (const auto& entry : cursors_) {
    if (!exists(entry.first)) gone.push_back(entry.first);
  }
  std::vector<std::string> deletes;
  for (const DeviceId device : gone) {
    CO_ASSIGN_OR_RETURN(auto page, co_await NextPage(device));
    for (KeyValue& pair : page) deletes.push_back(std::move(pair.key));
  }
  co_return co_await DeleteOnce(files_, std::move(deletes));
}

Task<absl::StatusOr<uint64_t>> DeadShards::Count() {
  return CountKeys(files_, keys::AllDeadShards());
}

}  // namespace redfs::meta
