#include "server/meta/rocks_store.h"

#include <rocksdb/cache.h>
#include <rocksdb/snapshot.h>

#include <algorithm>
#include <filesystem>

#include "absl/container/btree_set.h"
#include "base/check.h"
#include "base/directories.h"
#include "base/log.h"
#include "base/threads.h"
#include "server/meta/store_metrics.h"
#include "server/rocks/database.h"

namespace redfs::meta {
namespace {

constexpr std::string_view kSubject = "the metadata store";
constexpr std::string_view kRedundancy = "one copy, in RocksDB on the metadata server's disk";

absl::Status FromRocks(const rocksdb::Status& status) { return rocks::ToStatus(status, kSubject); }

rocksdb::Options MakeOptions(uint64_t memory_bytes) {
  rocksdb::BlockBasedTableOptions table;
  table.block_cache = rocksdb::NewLRUCache(memory_bytes / 2, 2);
  // Indexes and filters come in pieces, so that no size of store outgrows the cache.
  table.pin_l0_filter_and_index_blocks_in_cache = true;
  table.index_type = rocksdb::BlockBasedTableOptions::kTwoLevelIndexSearch;
  table.partition_filters = true;

  rocksdb::Options options = rocks::BaseOptions(table);
  options.create_if_missing = true;
  options.write_buffer_size = std::min(memory_bytes / 8, 32 * kMiB);
  options.max_write_buffer_number = 3;
  options.memtable_whole_key_filtering = true;
  options.memtable_prefix_bloom_size_ratio = 0.02;
  options.level_compaction_dynamic_level_bytes = true;
  options.compression = rocksdb::kLZ4Compression;
  options.manual_wal_flush = true;
  options.max_open_files = 512;
  return options;
}

bool HoldsRocksData(const std::string& directory) {
  std::error_code absent;
  return std::ranges::any_of(std::filesystem::directory_iterator(directory, absent),
                             [](const std::filesystem::directory_entry& entry) {
                               const auto extension = entry.path().extension();
                               return extension == ".sst" || extension == ".log";
                             });
}

// Writes become durable in numbered rounds, one sync each.
class GroupCommit {
 public:
  using Round = uint64_t;

  explicit GroupCommit(rocksdb::DB& db) : db_(db) {}

  // Notes keys that have just been written, and returns the round that will cover them.
  Round Add(std::vector<std::string> keys) {
    for (std::string& key : keys) waiting_.insert(std::move(key));
    if (!std::exchange(active_, true)) Loop::Current().AtEndOfTurn([this] { Spawn(SyncAll()); });
    return started_ + 1;
  }

  // The round after which every key in [from, last] is durable.
  Round RoundFor(const std::string& from, const std::string& last) const {
    const auto touches = [&](const Keys& keys) {
      const auto key = keys.lower_bound(from);
      return key != keys.end() && *key <= last;
    };
    if (touches(waiting_)) return started_ + 1;
    return touches(syncing_) ? started_ : 0;
  }

  // The round after which all that has been written is durable.
  Round latest() const { return waiting_.empty() ? started_ : started_ + 1; }

  Task<absl::Status> Await(Round round) {
    while (finished_ < round) co_await round_finished_.Wait();
    co_return failure_;
  }

  // After a failed sync nobody knows what is durable, so this stays until a restart.
  const absl::Status& failure() const { return failure_; }

 private:
  using Keys = absl::btree_set<std::string>;

  Task<> SyncAll() {
    rocksdb::Status result;
    const std::function<void()> sync = [this, &result] { result = db_.FlushWAL(/*sync=*/true); };
    while (!waiting_.empty()) {
      syncing_.swap(waiting_);
      ++started_;
      store_syncs.Add();
      co_await thread_.Run(sync);
      if (!result.ok() && failure_.ok()) {
        failure_ = FromRocks(result);
        LogError("{}; mend the disk and restart the metadata server", failure_);
      }
      syncing_.clear();
      finished_ = started_;
      round_finished_.NotifyAll();
    }
    active_ = false;
  }

  rocksdb::DB& db_;
  Keys syncing_;
  Keys waiting_;
  Round started_ = 0;
  Round finished_ = 0;
  bool active_ = false;
  absl::Status failure_;
  Condition round_finished_;
  WorkerPool thread_{"meta-sync", 1};
};

absl::StatusOr<std::optional<std::string>> Read(rocksdb::DB& db,
                                                const rocksdb::ReadOptions& options,
                                                const std::string& key) {
  std::optional<std::string> value(std::in_place);
  const rocksdb::Status status = db.Get(options, key, &*value);
  if (status.IsNotFound()) return std::optional<std::string>();
  RETURN_IF_ERROR(FromRocks(status));
  return value;
}

absl::StatusOr<std::vector<KeyValue>> Read(rocksdb::DB& db, rocksdb::ReadOptions options,
                                           const KeyRange& range, size_t limit) {
  const rocksdb::Slice bound(range.to);
  options.iterate_upper_bound = &bound;
  const std::unique_ptr<rocksdb::Iterator> cursor(db.NewIterator(options));
  std::vector<KeyValue> pairs;
  for (cursor->Seek(range.from); cursor->Valid(); cursor->Next()) {
    pairs.push_back({cursor->key().ToString(), cursor->value().ToString()});
    if (pairs.size() == limit) break;
  }
  RETURN_IF_ERROR(FromRocks(cursor->status()));
  return pairs;
}

class RocksSnapshot final : public KvStore {
 public:
  RocksSnapshot(rocksdb::DB& db, GroupCommit& commits,
                std::shared_ptr<rocksdb::ManagedSnapshot> snapshot)
      : db_(db), commits_(commits), needed_(commits.latest()), snapshot_(std::move(snapshot)) {
    options_.snapshot = snapshot_->snapshot();
  }

  std::unique_ptr<Transaction> Begin() override { return std::make_unique<Reader>(*this); }
  std::unique_ptr<KvStore> Snapshot() override { return std::make_unique<RocksSnapshot>(*this); }
  std::string DescribeRedundancy() const override { return std::string(kRedundancy); }

 private:
  class Reader final : public ReadOnlyTransaction {
   public:
    explicit Reader(RocksSnapshot& view) : view_(view) {}

    Task<absl::StatusOr<std::optional<std::string>>> Get(const std::string& key) override {
      co_return Read(view_.db_, view_.options_, key);
    }
    Task<absl::StatusOr<std::vector<KeyValue>>> Scan(const KeyRange& range, size_t limit) override {
      co_return Read(view_.db_, view_.options_, range, limit);
    }
    Task<absl::Status> Finish(bool /*apply*/) override {
      return view_.commits_.Await(view_.needed_);
    }

   private:
    RocksSnapshot& view_;
  };

  rocksdb::DB& db_;
  GroupCommit& commits_;
  GroupCommit::Round needed_;
  std::shared_ptr<rocksdb::ManagedSnapshot> snapshot_;
  rocksdb::ReadOptions options_;
};

class RocksTransaction final : public Transaction {
 public:
  RocksTransaction(rocksdb::DB& db, GroupCommit& commits, bool& running)
      : db_(db), commits_(commits), running_(running) {
    REDFS_CHECK(!running_);
    running_ = true;
  }

  Task<absl::StatusOr<std::optional<std::string>>> Get(const std::string& key) override {
    DependOn(key, key);
    co_return Read(db_, rocksdb::ReadOptions(), key);
  }

  Task<absl::StatusOr<std::vector<KeyValue>>> Scan(const KeyRange& range, size_t limit) override {
    CO_ASSIGN_OR_RETURN(auto pairs, Read(db_, rocksdb::ReadOptions(), range, limit));
    DependOn(range.from, pairs.size() == limit ? pairs.back().key : range.to);
    co_return pairs;
  }

  void Put(const std::string& key, std::string_view value) override {
    REDFS_CHECK(batch_.Put(key, value).ok());
    written_.push_back(key);
  }

  void Delete(const std::string& key) override {
    REDFS_CHECK(batch_.Delete(key).ok());
    written_.push_back(key);
  }

  Task<absl::Status> Finish(bool apply) override {
    running_ = false;
    CO_RETURN_IF_ERROR(commits_.failure());
    if (apply && !written_.empty()) {
      CO_RETURN_IF_ERROR(FromRocks(db_.Write(rocksdb::WriteOptions(), &batch_)));
      store_writes.Add();
      needed_ = commits_.Add(std::move(written_));
    }
    co_return co_await commits_.Await(needed_);
  }

 private:
  void DependOn(const std::string& from, const std::string& last) {
    needed_ = std::max(needed_, commits_.RoundFor(from, last));
  }

  rocksdb::DB& db_;
  GroupCommit& commits_;
  bool& running_;
  rocksdb::WriteBatch batch_;
  std::vector<std::string> written_;
  GroupCommit::Round needed_ = 0;
};

class RocksStore final : public KvStore {
 public:
  explicit RocksStore(std::shared_ptr<rocksdb::DB> db) : db_(std::move(db)), commits_(*db_) {}

  std::unique_ptr<Transaction> Begin() override {
    return std::make_unique<RocksTransaction>(*db_, commits_, running_);
  }

  std::unique_ptr<KvStore> Snapshot() override {
    return std::make_unique<RocksSnapshot>(*db_, commits_,
                                           std::make_shared<rocksdb::ManagedSnapshot>(db_.get()));
  }

  std::string DescribeRedundancy() const override { return std::string(kRedundancy); }

 private:
  const std::shared_ptr<rocksdb::DB> db_;
  GroupCommit commits_;
  bool running_ = false;  // A transaction has begun and not reached Finish().
};

}  // namespace

absl::StatusOr<std::optional<std::string>> PeekRocksStore(const std::string& directory,
                                                          const std::string& key) {
  std::optional<std::string> value;
  if (!HoldsRocksData(directory)) return value;
  rocksdb::DB* opened = nullptr;
  rocksdb::Options options = MakeOptions(64 * kMiB);
  options.create_if_missing = false;
  RETURN_IF_ERROR(FromRocks(rocksdb::DB::OpenForReadOnly(options, directory, &opened)));
  const std::unique_ptr<rocksdb::DB> db(opened);
  const std::unique_ptr<rocksdb::Iterator> cursor(db->NewIterator(rocksdb::ReadOptions()));
  cursor->Seek(key);
  if (cursor->Valid() && cursor->key() == key) return value = cursor->value().ToString();
  RETURN_IF_ERROR(FromRocks(cursor->status()));
  cursor->SeekToFirst();
  if (cursor->Valid()) return absl::FailedPreconditionError("this is another program's database");
  return value;
}

absl::StatusOr<std::unique_ptr<KvStore>> OpenRocksStore(const std::string& directory,
                                                        uint64_t memory_bytes) {
  RETURN_IF_ERROR(MakeDirectory(directory));
  ASSIGN_OR_RETURN(auto db, rocks::Open(MakeOptions(memory_bytes), directory, kSubject));
  return std::make_unique<RocksStore>(std::move(db));
}

}  // namespace redfs::meta
