// One database as a KvStore, for the server whose term it is.
#pragma once

#include <map>
#include <memory>

#include "absl/container/btree_map.h"
#include "base/log.h"
#include "server/meta/postgres/committer.h"
#include "server/meta/postgres/reader.h"
#include "server/meta/postgres/record_cache.h"

namespace redfs::meta::postgres {

// Nobody else writes during the term, so transactions are ordered here and not in the database: a
// transaction is applied in memory the moment it finishes, and the next one builds on it while it
// is being committed. A thousand creates in one directory are one commit, and hold no row lock.
//
// A read looks at the recent writes, then at the cache, and then asks the database. A write stays
// among the recent ones until it is durable and every transaction from before then has finished.
// So the recent writes correct whatever a running transaction has fetched, and show its conflicts.
class TermStore final : public KvStore, private Committer::Listener {
 public:
  TermStore(Target& target, Position start, Tenure& tenure, size_t index, uint64_t cache_bytes);

  // Begins to commit, and to renew the lease.
  Task<absl::Status> Start();
  // Ends every wait. REQUIRES: the tenure has ended.
  void Close();
  // Must be awaited after Close(), before destruction.
  Task<> Join() { return tasks_.Stop(); }

  std::unique_ptr<Transaction> Begin() override;
  std::unique_ptr<KvStore> Snapshot() override;
  std::string DescribeRedundancy() const override { return redundancy_; }

  const Committer& committer() const { return committer_; }

 private:
  class Optimistic;
  class Frozen;
  struct View;
  using Sequence = Committer::Sequence;

  struct Recent {
    std::optional<std::string> value;
    uint64_t version = 0;
    Sequence batch = 0;
  };

  void OnDurable(Writes writes) override;
  void OnDisconnected() override;
  Reader& PickReader();

  Sequence Apply(Writes writes);
  Task<absl::Status> PauseAfter(absl::Status failure, int attempts);
  Task<absl::Status> AskRedundancy();
  Task<> WatchRedundancy();
  Task<> Open(std::shared_ptr<View> view, Sequence last);

  Target& target_;
  Tenure& tenure_;
  Committer committer_;
  std::deque<Reader> readers_;  // Each connects when it is first used.
  Instant one_reader_until_;
  RecordCache cache_;
  uint64_t version_ = 0;  // Counts the transactions that have been applied.
  absl::btree_map<std::string, Recent> recent_;
  std::deque<std::pair<Sequence, Writes>> durable_batches_;  // Whose writes are still recent.
  std::map<Sequence, size_t> running_;  // Transactions, by what was durable when they began.
  std::vector<std::weak_ptr<View>> views_;
  std::string redundancy_;
  LogLimiter retry_log_;
  TaskScope tasks_;
};

}  // namespace redfs::meta::postgres
