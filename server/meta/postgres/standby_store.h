// One database as a read-only KvStore, for a server whose term it is not. It caches nothing.
#pragma once

#include "server/meta/postgres/snapshot_transaction.h"

namespace redfs::meta::postgres {

// Transactions go in waves that share a snapshot. Those that come during one wait for the next.
class StandbyStore final : public KvStore {
 public:
  explicit StandbyStore(Target& target) : reader_(target, Reader::Mode::kSnapshot, least_) {}

  // Reads fail from now on unless the database is this one, and has come this far.
  void Expect(const Head& head) { least_ = {.identity = head.identity, .sequence = head.sequence}; }
  void Close() { reader_.Close(); }

  std::unique_ptr<Transaction> Begin() override { return std::make_unique<Reading>(*this); }

  // Only the active server answers the calls that need these.
  std::unique_ptr<KvStore> Snapshot() override { CheckFailed("active", __FILE__, __LINE__); }
  std::string DescribeRedundancy() const override { CheckFailed("active", __FILE__, __LINE__); }

 private:
  class Reading final : public SnapshotTransaction {
   public:
    explicit Reading(StandbyStore& store) : SnapshotTransaction(store.reader_), store_(store) {}

    Task<absl::Status> Finish(bool /*apply*/) override {
      if (joined_) co_await store_.LeaveWave();
      co_return absl::OkStatus();
    }

   private:
    Task<absl::Status> AwaitSnapshot() override {
      if (!std::exchange(joined_, true)) co_await store_.JoinWave();
      co_return absl::OkStatus();
    }

    StandbyStore& store_;
    bool joined_ = false;
  };

  Task<> JoinWave() {
    ++waiting_;
    const uint64_t wanted = wave_ + 1;
    if (running_ == 0) StartWave();
    while (wave_ < wanted) co_await started_.Wait();
  }

  Task<> LeaveWave() {
    if (running_ > 1) {
      --running_;
      co_return;
    }
    co_await reader_.EndSnapshot();
    StartWave();
  }

  void StartWave() {
    running_ = std::exchange(waiting_, 0);
    ++wave_;
    started_.NotifyAll();
  }

  Position least_;
  Reader reader_;
  uint64_t wave_ = 0;
  size_t running_ = 0;
  size_t waiting_ = 0;
  Condition started_;
};

}  // namespace redfs::meta::postgres
