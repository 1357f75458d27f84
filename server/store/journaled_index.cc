#include "server/store/journaled_index.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "absl/container/flat_hash_map.h"
#include "base/metrics.h"
#include "base/random.h"
#include "server/store/format.h"
#include "server/store/journal.h"

namespace redfs::store {
namespace {

// Bounds how long a checkpoint holds up the next commit.
constexpr size_t kMaxRecentKeys = 8192;

Counter checkpoints("store_checkpoints_total");

class JournaledIndex final : public Index {
 public:
  JournaledIndex(std::unique_ptr<Index> database, Journal journal)
      : database_(std::move(database)), journal_(std::move(journal)) {}

  absl::Status Recover(std::string_view stored_lap) {
    if (stored_lap.empty()) return Checkpoint({});
    ASSIGN_OR_RETURN(const uint64_t lap, DecodeLap(stored_lap));
    ASSIGN_OR_RETURN(const IndexBatch changes, journal_.Read(Journal::Lap{lap}));
    Remember(changes);
    return Checkpoint({});
  }

  absl::StatusOr<std::string> Get(std::string_view key) override {
    if (std::optional<std::string> value = GetRecent(key)) return *std::move(value);
    return database_->Get(key);
  }

  std::optional<std::string> GetFromMemory(std::string_view key) override {
    if (std::optional<std::string> value = GetRecent(key)) return value;
    return database_->GetFromMemory(key);
  }

  absl::Status ScanFrom(std::string_view prefix, std::string_view from,
                        const Visitor& visit) override {
    std::map<std::string, std::string, std::less<>> newer;
    {
      const std::lock_guard lock(recent_mutex_);
      for (const auto& [key, value] : recent_) {
        if (key.starts_with(prefix) && key >= from) newer.emplace(key, value);
      }
    }
    const auto visit_first_newer = [&] {
      const auto entry = newer.extract(newer.begin());
      return entry.mapped().empty() ? absl::OkStatus() : visit(entry.key(), entry.mapped());
    };
    const Visitor merge = [&](std::string_view key, std::string_view value) {
      while (!newer.empty() && newer.begin()->first < key) RETURN_IF_ERROR(visit_first_newer());
      if (!newer.empty() && newer.begin()->first == key) return visit_first_newer();
      return key == kLapKey ? absl::OkStatus() : visit(key, value);
    };
    RETURN_IF_ERROR(database_->ScanFrom(prefix, from, merge));
    while (!newer.empty()) RETURN_IF_ERROR(visit_first_newer());
    return absl::OkStatus();
  }

  absl::Status Commit(const IndexBatch& batch) override {
    const std::lock_guard lock(commit_mutex_);
    RETURN_IF_ERROR(failure_);
    if (!journal_.HasRoom(batch) || recent_.size() + batch.size() > kMaxRecentKeys) {
      failure_ = Checkpoint(batch);
    } else {
      failure_ = journal_.Append(batch);
      if (failure_.ok()) Remember(batch);
    }
    return failure_;
  }

 private:
  std::optional<std::string> GetRecent(std::string_view key) {
    const std::lock_guard lock(recent_mutex_);
    const auto found = recent_.find(absl::string_view(key.data(), key.size()));
    return found == recent_.end() ? std::nullopt : std::optional(found->second);
  }

  void Remember(const IndexBatch& batch) {
    for (const auto& [key, value] : batch) {
      std::string copy = value.value_or("");
      const std::lock_guard lock(recent_mutex_);
      recent_[key].swap(copy);
    }
  }

  // One write gives the database the recent changes and `more`, and ends the journal's lap.
  absl::Status Checkpoint(const IndexBatch& more) {
    const uint64_t lap = RandomId();
    IndexBatch batch;
    batch.reserve(recent_.size() + more.size() + 1);
    for (const auto& [key, value] : recent_) {
      batch.push_back({key, value.empty() ? std::nullopt : std::optional(value)});
    }
    std::ranges::sort(batch, {}, &IndexChange::key);  // The database takes them faster so.
    batch.insert(batch.end(), more.begin(), more.end());
    batch.push_back({std::string(kLapKey), EncodeLap(lap)});
    RETURN_IF_ERROR(database_->Commit(batch));
    journal_.Begin(Journal::Lap{lap});
    checkpoints.Add();
    Recent old;
    const std::lock_guard lock(recent_mutex_);
    old.swap(recent_);
    return absl::OkStatus();
  }

  using Recent = absl::flat_hash_map<std::string, std::string>;

  const std::unique_ptr<Index> database_;

  std::mutex commit_mutex_;
  Journal journal_;
  absl::Status failure_;

  // What the journal holds; an empty value is a deletion. Changing it needs both mutexes, and
  // reading it either. This one is never held across IO.
  std::mutex recent_mutex_;
  Recent recent_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Index>> AddJournal(std::unique_ptr<Index> database,
                                                  const std::string& path, uint64_t journal_bytes) {
  ASSIGN_OR_RETURN(const std::string lap, database->Get(kLapKey));
  // Once there is a lap, a missing journal may have held commits.
  const IndexMode mode = lap.empty() ? IndexMode::kCreate : IndexMode::kExisting;
  ASSIGN_OR_RETURN(Journal journal, Journal::Open(path, mode, journal_bytes));
  auto index = std::make_unique<JournaledIndex>(std::move(database), std::move(journal));
  RETURN_IF_ERROR(index->Recover(lap));
  return index;
}

}  // namespace redfs::store
