// Appends straight to one device's store, with no network.
#include <random>

#include "server/store/drive.h"
#include "server/store/shard_store.h"
#include "tests/store/load/load.h"

namespace redfs::store::load {
namespace {

// Shards are deleted once they take this much, so that writes reuse space, as they do on a drive.
constexpr uint64_t kCycleBytes = 32 * kMiB;

class AppendLoad {
 public:
  AppendLoad(ShardStore& store, uint64_t bytes)
      : store_(store), payload_(AllocatePages(bytes / kPageBytes)) {
    std::ranges::generate(payload_.span(), std::minstd_rand());
  }

  // Returns how long the appends took.
  Task<absl::StatusOr<Duration>> Round(uint64_t count, bool together) {
    std::vector<std::vector<uint32_t>> checksums;
    std::vector<Task<absl::Status>> appends;
    for (uint64_t i = 0; i < count; ++i) {
      const ShardId id = shards_.emplace_back(ShardId{payload_.size(), ++serial_});
      checksums.push_back(ChecksumsOf(id, 0, payload_.view()));
      appends.push_back(store_.Append({id, 0, payload_, checksums.back()}));
    }
    const Instant start = Clock::now();
    if (together) {
      CO_RETURN_IF_ERROR(co_await AllOf(std::move(appends)));
    } else {
      for (Task<absl::Status>& append : appends) CO_RETURN_IF_ERROR(co_await append);
    }
    const Duration time = Clock::now() - start;
    if (shards_.size() * payload_.size() >= kCycleBytes) {
      auto deletion = store_.Delete(std::exchange(shards_, {}));
      CO_RETURN_IF_ERROR(co_await deletion);
    }
    co_return time;
  }

 private:
  ShardStore& store_;
  Buffer payload_;
  std::vector<ShardId> shards_;
  uint64_t serial_ = 0;
};

Task<absl::StatusOr<Figures>> Measure(ShardStore& store, const Settings& settings) {
  const uint64_t count = settings["count"];
  const bool together = settings["together"] != 0;
  // A file system is slow to take the first write to each block.
  AppendLoad first(store, 4 * kMiB);
  const uint64_t first_bytes = (2 * kCycleBytes) + (count * settings["bytes"]);
  CO_RETURN_IF_ERROR((co_await first.Round(first_bytes / (4 * kMiB), true)).status());

  AppendLoad load(store, settings["bytes"]);
  Duration time{};
  uint64_t appends = 0;
  for (; time < settings.time(); appends += count) {
    CO_ASSIGN_OR_RETURN(const Duration round, co_await load.Round(count, together));
    time += round;
  }
  // What is still deferred is part of the cost.
  const Instant start = Clock::now();
  co_await store.Stop();
  Figures figures;
  figures["per_s"] = appends / Seconds(time + (Clock::now() - start));
  co_return figures;
}

}  // namespace

Task<absl::StatusOr<Figures>> Appends(Settings settings) {
  CO_ASSIGN_OR_RETURN(auto drive, OpenDrive(settings.folder + "/device", kGiB));
  CO_ASSIGN_OR_RETURN(auto index,
                      OpenRocksIndex(settings.folder + "/index", IndexMode::kCreate, 36 * kMiB));
  ShardStoreOptions options{.trim_period = std::chrono::hours(1)};
  if (settings.numbers.contains("deferred_limit")) {
    options.deferred_limit_bytes = settings["deferred_limit"];
  }
  CO_ASSIGN_OR_RETURN(auto store, ShardStore::Open(std::move(drive), std::move(index), options));
  absl::StatusOr<Figures> figures = co_await Measure(*store, settings);
  if (!figures.ok()) co_await store->Stop();
  co_return figures;
}

}  // namespace redfs::store::load
