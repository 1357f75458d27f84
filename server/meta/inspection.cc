#include "server/meta/inspection.h"

#include <algorithm>

#include "server/meta/key_pager.h"

namespace redfs::meta {
namespace {

// A snapshot keeps the store from dropping old versions, so there are few, and not for ever.
constexpr size_t kMaxSnapshots = 8;
constexpr Duration kIdleLimit = std::chrono::minutes(10);
constexpr Duration kWatchPeriod = std::chrono::seconds(1);

constexpr size_t kReplyBytes = kMiB;  // Passed only by a reply of one pair.

}  // namespace

Task<> Inspection::Stop() {
  co_await watcher_.Stop();
  snapshots_.clear();
}

Task<absl::StatusOr<wire::SnapshotOpened>> Inspection::OpenSnapshot(
    std::shared_ptr<Connection> connection, const wire::Empty& /*request*/) {
  DropAbandoned();
  if (snapshots_.size() >= kMaxSnapshots) {
    co_return absl::ResourceExhaustedError(fmt::format(
        "{} checks and backups are reading the metadata; wait for one to end", kMaxSnapshots));
  }
  snapshots_.insert_or_assign(std::move(connection), Snapshot{stores_.Snapshot()});
  if (watcher_.size() == 0 && !watcher_.stopping()) watcher_.Spawn(Watch());
  wire::SnapshotOpened reply;
  reply.set_stores(stores_.all().size());
  co_return reply;
}

Task<absl::StatusOr<wire::Pairs>> Inspection::Scan(std::shared_ptr<Connection> connection,
                                                   const wire::ScanRequest& request) {
  Stores stores = stores_;
  if (request.snapshot()) {
    const auto found = snapshots_.find(connection);
    if (found == snapshots_.end()) {
      co_return absl::DeadlineExceededError("the snapshot of the metadata lay unread for too long");
    }
    found->second.read_at = Clock::now();
    stores = found->second.stores;
  }
  if (request.store() >= stores.all().size() || request.limit() == 0 ||
      request.limit() > KeyPager::kPagePairs || request.from() > request.to()) {
    co_return absl::InvalidArgumentError("a scan needs a store, a range and a small limit");
  }
  KvStore& store = *stores.all()[request.store()];
  const KeyRange range{request.from(), request.to()};
  CO_ASSIGN_OR_RETURN(auto page, co_await ScanOnce(store, range, request.limit()));
  wire::Pairs reply;
  size_t bytes = 0;
  for (KeyValue& pair : page) {
    bytes += pair.key.size() + pair.value.size();
    reply.set_cut_short(bytes > kReplyBytes && reply.keys_size() > 0);
    if (reply.cut_short()) break;
    reply.add_keys(std::move(pair.key));
    reply.add_values(std::move(pair.value));
  }
  co_return reply;
}

Task<absl::StatusOr<wire::WriterState>> Inspection::CheckWriter(const wire::WriterState& request) {
  wire::WriterState reply = request;
  reply.set_live(is_live_writer_(MountId{request.id()}));
  co_return reply;
}

void Inspection::DropAbandoned() {
  std::erase_if(snapshots_, [](const auto& entry) {
    return entry.first->closed() || Clock::now() - entry.second.read_at > kIdleLimit;
  });
}

Task<> Inspection::Watch() {
  bool running = true;
  while (running && !snapshots_.empty()) {
    running = co_await watcher_.Sleep(kWatchPeriod);
    DropAbandoned();
  }
}

}  // namespace redfs::meta
