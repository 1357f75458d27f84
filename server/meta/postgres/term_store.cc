#include "server/meta/postgres/term_store.h"

#include <algorithm>

#include "base/metrics.h"
#include "server/meta/postgres/snapshot_transaction.h"

namespace redfs::meta::postgres {
namespace {

Counter cache_hits("meta_cache_hits_total");
Counter cache_misses("meta_cache_misses_total");
Counter conflicts("meta_conflicts_total");

constexpr size_t kMaxKeyBytes = 2000;  // PostgreSQL's index takes somewhat more.
constexpr Duration kRetryPause = std::chrono::milliseconds(50);
constexpr Duration kRedundancyPeriod = std::chrono::seconds(1);

// A session has one processor and makes one disk read at a time, so a crowd is spread over several.
constexpr size_t kReaders = 4;
constexpr size_t kCallersToSpill = 32;
// The database may have no more sessions to give.
constexpr Duration kOneReaderAfterFailure = std::chrono::seconds(5);

// The failures of one read after which the term ends, so that another server can try.
constexpr int kMaxReadAttempts = 200;

}  // namespace

class TermStore::Optimistic final : public Transaction {
 public:
  explicit Optimistic(TermStore& store)
      : store_(store), began_at_(store.committer_.durable()), checked_at_(store.version_) {
    ++store_.running_[began_at_];
  }
  ~Optimistic() override { Leave(); }

  Task<absl::StatusOr<std::optional<std::string>>> Get(const std::string& key) override {
    CO_RETURN_IF_ERROR(Validate());
    const Value* value = Find(key);
    (value != nullptr ? cache_hits : cache_misses).Add();
    if (value == nullptr) {
      CO_RETURN_IF_ERROR(co_await Fetch(key));
      CO_RETURN_IF_ERROR(Validate());
      value = Find(key);
    }
    reads_.push_back({key, key + '\0'});
    co_return *value;
  }

  Task<absl::StatusOr<std::vector<KeyValue>>> Scan(const KeyRange& range, size_t limit) override {
    if (limit == 0 || range.from >= range.to) co_return std::vector<KeyValue>();
    Scanned& scanned = scanned_.try_emplace({range.from, range.to}, range).first->second;
    while (true) {
      CO_RETURN_IF_ERROR(Validate());
      std::vector<KeyValue> pairs = Merge(range.from, scanned, limit);
      if (pairs.size() == limit || scanned.rest.from == range.to) {
        reads_.push_back({range.from, pairs.size() == limit ? pairs.back().key + '\0' : range.to});
        co_return pairs;
      }
      // Doubling gets past any number of rows whose deletion is recent.
      CO_RETURN_IF_ERROR(co_await Fetch(scanned, std::max(limit, scanned.pairs.size())));
    }
  }

  void Prefetch(const std::vector<std::string>& keys) override { wanted_ = keys; }

  void Put(const std::string& key, std::string_view value) override { writes_[key] = value; }
  void Delete(const std::string& key) override { writes_[key].reset(); }

  Task<absl::Status> Finish(bool apply) override {
    CO_RETURN_IF_ERROR(store_.tenure_.Check());
    if (const absl::Status valid = Validate(); !valid.ok()) {
      conflicts.Add();
      conflicted_ = false;
      reads_.clear();
      writes_.clear();
      co_return valid;
    }
    if (apply && !writes_.empty()) {
      for (const auto& write : writes_) {
        if (write.first.size() > kMaxKeyBytes) co_return ErrnoError(ENAMETOOLONG);
      }
      needed_ = store_.Apply(std::move(writes_));
    }
    Leave();
    co_return co_await store_.committer_.AwaitDurable(needed_);
  }

 private:
  using Value = std::optional<std::string>;

  // What the database has said of a range.
  struct Scanned {
    explicit Scanned(KeyRange range) : rest(std::move(range)) {}

    std::vector<KeyValue> pairs;
    KeyRange rest;
  };

  void Leave() {
    if (std::exchange(left_, true)) return;
    if (--store_.running_[began_at_] == 0) store_.running_.erase(began_at_);
  }

  // Aborted if something that has been read has been written since.
  absl::Status Validate() {
    const uint64_t since = std::exchange(checked_at_, store_.version_);
    const auto& recent = store_.recent_;
    for (size_t i = 0; since != checked_at_ && !conflicted_ && i < reads_.size(); ++i) {
      for (auto write = recent.lower_bound(reads_[i].from);
           write != recent.end() && write->first < reads_[i].to; ++write) {
        if (write->second.version > since) conflicted_ = true;
      }
    }
    return conflicted_ ? absl::AbortedError("") : absl::OkStatus();
  }

  // Null if only the database knows.
  const Value* Find(const std::string& key) {
    if (const auto recent = store_.recent_.find(key); recent != store_.recent_.end()) {
      needed_ = std::max(needed_, recent->second.batch);
      return &recent->second.value;
    }
    const auto fetched = fetched_.find(key);
    return fetched != fetched_.end() ? &fetched->second : store_.cache_.Find(key);
  }

  // The first pairs of the part of a range that has been fetched, as they are now.
  std::vector<KeyValue> Merge(const std::string& from, const Scanned& scanned, size_t limit) {
    std::vector<KeyValue> pairs;
    auto stored = scanned.pairs.begin();
    auto recent = store_.recent_.lower_bound(from);
    const auto recent_end = store_.recent_.lower_bound(scanned.rest.from);
    while (pairs.size() < limit && (stored != scanned.pairs.end() || recent != recent_end)) {
      if (recent == recent_end || (stored != scanned.pairs.end() && stored->key < recent->first)) {
        pairs.push_back(*stored++);
        continue;
      }
      if (stored != scanned.pairs.end() && stored->key == recent->first) ++stored;
      needed_ = std::max(needed_, recent->second.batch);
      if (recent->second.value) pairs.push_back({recent->first, *recent->second.value});
      ++recent;
    }
    return pairs;
  }

  Task<absl::Status> Fetch(const std::string& key) {
    std::vector<std::string> keys(1, key);
    for (std::string& wanted : std::exchange(wanted_, {})) {
      if (wanted != key && Find(wanted) == nullptr) keys.push_back(std::move(wanted));
    }
    for (int attempt = 1;; ++attempt) {
      auto values = co_await store_.PickReader().Get(keys);
      if (!values.ok()) {
        CO_RETURN_IF_ERROR(co_await store_.PauseAfter(values.status(), attempt));
        continue;
      }
      for (size_t i = 0; i < keys.size(); ++i) {
        if (!store_.recent_.contains(keys[i])) store_.cache_.Store(keys[i], (*values)[i]);
        fetched_[keys[i]] = std::move((*values)[i]);
      }
      co_return absl::OkStatus();
    }
  }

  Task<absl::Status> Fetch(Scanned& scanned, size_t limit) {
    for (int attempt = 1;; ++attempt) {
      auto page = co_await store_.PickReader().Scan(scanned.rest, limit);
      if (!page.ok()) {
        CO_RETURN_IF_ERROR(co_await store_.PauseAfter(page.status(), attempt));
        continue;
      }
      scanned.rest.from = page->size() < limit ? scanned.rest.to : page->back().key + '\0';
      std::ranges::move(*page, std::back_inserter(scanned.pairs));
      co_return absl::OkStatus();
    }
  }

  TermStore& store_;
  const Sequence began_at_;
  uint64_t checked_at_;  // The store's version at which `reads_` were last known to be current.
  bool conflicted_ = false;
  bool left_ = false;
  std::vector<KeyRange> reads_;
  Writes writes_;
  Sequence needed_ = 0;
  std::vector<std::string> wanted_;

  // These outlive a conflict, so that the next run need not suspend, and cannot have another.
  absl::flat_hash_map<std::string, Value> fetched_;
  std::map<std::pair<std::string, std::string>, Scanned> scanned_;
};

struct TermStore::View {
  View(Target& target, const Position& least) : reader(target, Reader::Mode::kSnapshot, least) {}

  Reader reader;
  std::optional<absl::Status> opened;
  Condition changed;
  std::string redundancy;
};

class TermStore::Frozen final : public KvStore {
 public:
  explicit Frozen(std::shared_ptr<View> view) : view_(std::move(view)) {}

  std::unique_ptr<Transaction> Begin() override { return std::make_unique<Reading>(*view_); }
  std::unique_ptr<KvStore> Snapshot() override { return std::make_unique<Frozen>(view_); }
  std::string DescribeRedundancy() const override { return view_->redundancy; }

 private:
  class Reading final : public SnapshotTransaction {
   public:
    explicit Reading(View& view) : SnapshotTransaction(view.reader), view_(view) {}

   private:
    Task<absl::Status> AwaitSnapshot() override {
      while (!view_.opened) co_await view_.changed.Wait();
      co_return *view_.opened;
    }

    View& view_;
  };

  const std::shared_ptr<View> view_;
};

TermStore::TermStore(Target& target, Position start, Tenure& tenure, size_t index,
                     uint64_t cache_bytes)
    : target_(target),
      tenure_(tenure),
      committer_(target, start, tenure, index, *this),
      cache_(cache_bytes) {
  while (readers_.size() < kReaders) {
    readers_.emplace_back(target, Reader::Mode::kLatest, committer_.position());
  }
}

Task<absl::Status> TermStore::Start() {
  tasks_.Spawn(committer_.Run());
  CO_RETURN_IF_ERROR(co_await AskRedundancy());
  tasks_.Spawn(WatchRedundancy());
  co_return co_await committer_.AwaitDurable(committer_.Add({}));
}

void TermStore::Close() {
  committer_.Close();
  for (Reader& reader : readers_) reader.Close();
  for (const std::weak_ptr<View>& listed : views_) {
    if (const std::shared_ptr<View> view = listed.lock()) view->reader.Close();
  }
}

std::unique_ptr<Transaction> TermStore::Begin() { return std::make_unique<Optimistic>(*this); }

std::unique_ptr<KvStore> TermStore::Snapshot() {
  const Sequence last = committer_.Pause();
  const auto view = std::make_shared<View>(target_, committer_.position());
  view->redundancy = redundancy_;
  std::erase_if(views_, [](const std::weak_ptr<View>& listed) { return listed.expired(); });
  views_.push_back(view);
  tasks_.Spawn(Open(view, last));
  return std::make_unique<Frozen>(view);
}

// Commits wait meanwhile, so that the snapshots of several databases fit together.
Task<> TermStore::Open(std::shared_ptr<View> view, Sequence last) {
  absl::Status status = co_await committer_.AwaitDurable(last);
  if (status.ok())
    status =
        (co_await view->reader.Get(std::vector<std::string>())).status();  // Begins the snapshot.
  committer_.Resume();
  view->opened = status;
  view->changed.NotifyAll();
}

void TermStore::OnDisconnected() {
  for (Reader& reader : readers_) reader.Disconnect();
}

Reader& TermStore::PickReader() {
  if (Loop::Current().now() < one_reader_until_) return readers_.front();
  const auto roomy = std::ranges::find_if(
      readers_, [](const Reader& reader) { return reader.callers() < kCallersToSpill; });
  return roomy != readers_.end() ? *roomy
                                 : *std::ranges::min_element(readers_, {}, &Reader::callers);
}

TermStore::Sequence TermStore::Apply(Writes writes) {
  const Sequence batch = committer_.Add(writes);
  ++version_;
  for (auto& [key, value] : writes) recent_[key] = {std::move(value), version_, batch};
  return batch;
}

void TermStore::OnDurable(Writes writes) {
  if (!writes.empty()) durable_batches_.emplace_back(committer_.durable(), std::move(writes));
  const Sequence settled = running_.empty() ? committer_.durable() : running_.begin()->first;
  while (!durable_batches_.empty() && durable_batches_.front().first <= settled) {
    for (auto& [key, value] : durable_batches_.front().second) {
      const auto recent = recent_.find(key);
      if (recent->second.batch != durable_batches_.front().first) continue;
      recent_.erase(recent);
      cache_.Store(key, std::move(value));
    }
    durable_batches_.pop_front();
  }
}

Task<absl::Status> TermStore::PauseAfter(absl::Status failure, int attempts) {
  one_reader_until_ = Loop::Current().now() + kOneReaderAfterFailure;
  if (attempts == kMaxReadAttempts) tenure_.End(std::string(failure.message()));
  CO_RETURN_IF_ERROR(tenure_.Check());
  if (retry_log_.Allow()) LogWarning("trying a read again: {}", failure);
  co_await Sleep(kRetryPause);
  co_return absl::OkStatus();
}

Task<absl::Status> TermStore::AskRedundancy() {
  CO_ASSIGN_OR_RETURN(const Rows rows, co_await readers_.front().Query(SelectReplication()));
  redundancy_ = DescribeReplication(rows, target_);
  co_return absl::OkStatus();
}

Task<> TermStore::WatchRedundancy() {
  while (true) {
    const bool running = co_await tasks_.Sleep(kRedundancyPeriod);
    if (!running) break;
    const absl::Status asked = co_await AskRedundancy();
    if (!asked.ok()) redundancy_ = fmt::format("unknown: {}", asked);
  }
}

}  // namespace redfs::meta::postgres
