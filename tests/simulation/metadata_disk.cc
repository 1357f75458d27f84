#include "tests/simulation/metadata_disk.h"

#include "base/loop.h"

namespace redfs::simulation {

// Without a disk, it reads a snapshot.
class MetadataDisk::Change final : public meta::Transaction {
 public:
  Change(const Records& records, MetadataDisk* disk) : records_(records), disk_(disk) {}

  Task<absl::StatusOr<std::optional<std::string>>> Get(const std::string& key) override {
    const auto found = records_.find(key);
    std::optional<std::string> value;
    if (found != records_.end()) value = found->second;
    co_return value;
  }

  Task<absl::StatusOr<std::vector<meta::KeyValue>>> Scan(const meta::KeyRange& range,
                                                         size_t limit) override {
    std::vector<meta::KeyValue> pairs;
    for (auto at = records_.lower_bound(range.from);
         at != records_.end() && at->first < range.to && pairs.size() < limit; ++at) {
      pairs.push_back({at->first, at->second});
    }
    co_return pairs;
  }

  void Put(const std::string& key, std::string_view value) override {
    batch_.emplace_back(key, value);
  }
  void Delete(const std::string& key) override { batch_.emplace_back(key, std::nullopt); }

  Task<absl::Status> Finish(bool apply) override {
    if (!apply) batch_.clear();
    if (disk_ != nullptr) co_return co_await disk_->Commit(std::exchange(batch_, {}));
    REDFS_CHECK(batch_.empty());
    co_return absl::OkStatus();
  }

 private:
  const Records& records_;
  MetadataDisk* const disk_;
  Batch batch_;
};

class MetadataDisk::Store final : public meta::KvStore {
 public:
  explicit Store(MetadataDisk& disk) : disk_(&disk) {}
  explicit Store(Records snapshot) : snapshot_(std::move(snapshot)) {}

  std::unique_ptr<meta::Transaction> Begin() override {
    return std::make_unique<Change>(disk_ != nullptr ? disk_->current_ : snapshot_, disk_);
  }

  std::unique_ptr<meta::KvStore> Snapshot() override {
    return std::make_unique<Store>(disk_ != nullptr ? disk_->durable_ : snapshot_);
  }

  std::string DescribeRedundancy() const override { return "one copy, on a simulated disk"; }

 private:
  MetadataDisk* const disk_ = nullptr;
  const Records snapshot_;
};

std::unique_ptr<meta::KvStore> MetadataDisk::Open() { return std::make_unique<Store>(*this); }

void MetadataDisk::Restart() {
  for (uint64_t kept = dice_.Between(0, unsynced_.size()); kept > 0; --kept) SyncOldest();
  unsynced_.clear();
  current_ = durable_;
  powered_ = true;
}

void MetadataDisk::Apply(const Batch& batch, Records& records) {
  for (const auto& [key, value] : batch) {
    if (value) {
      records[key] = *value;
    } else {
      records.erase(key);
    }
  }
}

void MetadataDisk::SyncOldest() {
  Apply(unsynced_.front(), durable_);
  unsynced_.pop_front();
  ++synced_;
}

Task<absl::Status> MetadataDisk::Commit(Batch batch) {
  const bool writes = !batch.empty();
  if (powered_ && writes) {
    Apply(batch, current_);
    unsynced_.push_back(batch);
    on_step(Step::kApplied, batch);
  }
  const uint64_t needed = synced_ + unsynced_.size();
  if (!unsynced_.empty() && !skip_syncs) {
    co_await Sleep(std::chrono::microseconds(dice_.Between(100, 2000)));
    while (powered_ && synced_ < needed) SyncOldest();
    if (powered_ && writes) on_step(Step::kSynced, batch);
  }
  co_return powered_ ? absl::OkStatus() : absl::InternalError("simulated power cut");
}

}  // namespace redfs::simulation
