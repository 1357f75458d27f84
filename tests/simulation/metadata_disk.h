// A metadata store in memory that loses its unsynced writes when the power goes.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/meta/kv_store.h"
#include "tests/simulation/world.h"

namespace redfs::simulation {

// Works as RocksDB does: a transaction is applied at once, and is durable when a sync of the log
// has passed it. It must outlive the stores that it opens, one at a time.
class MetadataDisk {
 public:
  enum class Step : uint8_t { kApplied, kSynced };
  // Keys, and their new values unless they are deleted.
  using Batch = std::vector<std::pair<std::string, std::optional<std::string>>>;

  explicit MetadataDisk(uint64_t seed) : dice_(seed) {}

  std::unique_ptr<meta::KvStore> Open();

  // Fails every transaction from now on.
  void CutPower() { powered_ = false; }

  // Brings the power back. Only a prefix of the unsynced transactions is kept.
  void Restart();

  // Told of each step of a transaction that writes. It may cut the power.
  std::function<void(Step, const Batch&)> on_step = [](Step, const Batch&) {};
  // Makes transactions finish without waiting for their sync.
  bool skip_syncs = false;

 private:
  class Store;
  class Change;

  using Records = std::map<std::string, std::string>;

  static void Apply(const Batch& batch, Records& records);
  Task<absl::Status> Commit(Batch batch);
  void SyncOldest();

  Dice dice_;
  Records current_;
  Records durable_;
  std::deque<Batch> unsynced_;
  uint64_t synced_ = 0;  // How many batches have left `unsynced_`.
  bool powered_ = true;
};

}  // namespace redfs::simulation
