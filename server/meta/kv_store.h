// The ordered, transactional key-value store that both namespaces sit on.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/check.h"
#include "base/status.h"
#include "base/task.h"

namespace redfs::meta {

// The keys in [from, to), compared as unsigned bytes.
struct KeyRange {
  std::string from;
  std::string to;

  // Leaves out `key` and all before it.
  void SkipPast(const std::string& key) { from = key + '\0'; }
};

struct KeyValue {
  std::string key;
  std::string value;
};

// Serializable. It sees every transaction that was applied before it, durable yet or not, so
// changes to one key follow each other without a sync in between. It does not see its own writes.
// Between its start and Finish(), its user must await nothing else.
//
// A read may suspend, and fails with Aborted if what was read before has changed meanwhile. So all
// that has been read is current whenever the user runs, and what the user does after its last
// read is done once.
class Transaction {
 public:
  virtual ~Transaction() = default;

  virtual Task<absl::StatusOr<std::optional<std::string>>> Get(const std::string& key) = 0;
  // The first `limit` pairs of the range.
  virtual Task<absl::StatusOr<std::vector<KeyValue>>> Scan(const KeyRange& range, size_t limit) = 0;

  // Says that these keys are about to be read, so that a remote store can fetch them together.
  virtual void Prefetch(const std::vector<std::string>& /*keys*/) {}

  virtual void Put(const std::string& key, std::string_view value) = 0;
  virtual void Delete(const std::string& key) = 0;

  // Applies the writes or drops them, and waits until they and all that was read are durable.
  // Aborted means that a conflict left it without effect; it is then empty, and should be run
  // again. Unavailable means that the server's term has ended, and the outcome is unknown.
  virtual Task<absl::Status> Finish(bool apply) = 0;
};

// For stores that cannot be changed.
class ReadOnlyTransaction : public Transaction {
 public:
  void Put(const std::string& /*key*/, std::string_view /*value*/) final { REDFS_CHECK(false); }
  void Delete(const std::string& /*key*/) final { REDFS_CHECK(false); }
};

// Belongs to the loop that opened it. Every transaction must have finished before destruction.
class KvStore {
 public:
  virtual ~KvStore() = default;

  virtual std::unique_ptr<Transaction> Begin() = 0;

  // A read-only view of the store as it is now, which must not outlive it. Snapshots of several
  // stores that are taken with no suspension in between never show a transaction without those
  // that had finished before it began.
  virtual std::unique_ptr<KvStore> Snapshot() = 0;

  // How many copies there are and where, as a phrase for an operator.
  virtual std::string DescribeRedundancy() const = 0;
};

// Runs the coroutine `body(transaction, args...)`, more than once if need be, and applies its
// writes unless it fails. No result, not even an error, rests on anything that is not durable.
template <typename Body, typename... Args>
std::invoke_result_t<Body, Transaction&, Args&...> Transact(KvStore& store, Body body,
                                                            Args&&... args) {
  const std::unique_ptr<Transaction> transaction = store.Begin();
  while (true) {
    auto result = co_await body(*transaction, args...);
    const absl::Status finished = co_await transaction->Finish(result.ok());
    if (finished.ok()) co_return result;
    if (!absl::IsAborted(finished)) co_return finished;
  }
}

// Helpers for values that are protobuf records.

template <typename Record>
absl::StatusOr<Record> ParseRecord(const std::string& value) {
  Record record;
  if (!record.ParseFromString(value)) {
    return absl::DataLossError("the metadata holds a damaged " + record.GetTypeName());
  }
  return record;
}

template <typename Record>
Task<absl::StatusOr<std::optional<Record>>> GetRecord(Transaction& transaction, std::string key) {
  CO_ASSIGN_OR_RETURN(const std::optional<std::string> value, co_await transaction.Get(key));
  if (!value) co_return std::optional<Record>();
  CO_ASSIGN_OR_RETURN(std::optional<Record> record, ParseRecord<Record>(*value));
  co_return record;
}

template <typename Record>
void PutRecord(Transaction& transaction, const std::string& key, const Record& record) {
  transaction.Put(key, record.SerializeAsString());
}

// Transactions of one step.

Task<absl::StatusOr<std::vector<KeyValue>>> ScanOnce(KvStore& store, KeyRange range, size_t limit);
Task<absl::Status> WriteOnce(KvStore& store, std::vector<KeyValue> puts,
                             std::vector<std::string> deletes);
Task<absl::Status> PutOnce(KvStore& store, std::string key, std::string value);
Task<absl::Status> DeleteOnce(KvStore& store, std::vector<std::string> keys);

// Counts a page at a time, letting other work run in between, so the result is approximate.
Task<absl::StatusOr<uint64_t>> CountKeys(KvStore& store, KeyRange range);

}  // namespace redfs::meta
