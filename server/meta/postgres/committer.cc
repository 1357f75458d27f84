#include "server/meta/postgres/committer.h"

#include "base/log.h"
#include "server/meta/store_metrics.h"

namespace redfs::meta::postgres {
namespace {

Histogram commit_seconds("meta_database_commit_seconds");
Counter retries("meta_database_commit_retries_total");

constexpr uint64_t kBatchBytes = 1 * kMiB;
constexpr uint64_t kRowOverheadBytes = 64;
constexpr int kRenewalsPerLease = 10;
constexpr Duration kCommitRetryPause = std::chrono::milliseconds(50);

}  // namespace

Committer::Sequence Committer::Add(const Writes& writes) {
  if (batches_.size() == (committing_ ? 1 : 0) || batches_.back().bytes >= kBatchBytes) {
    batches_.emplace_back();
    work_.NotifyAll();
  }
  store_writes.Add();
  Batch& batch = batches_.back();
  for (const auto& [key, value] : writes) {
    batch.bytes += kRowOverheadBytes + key.size() + (value ? value->size() : 0);
    batch.writes.insert_or_assign(key, value);
  }
  return durable() + batches_.size();
}

Task<absl::Status> Committer::AwaitDurable(Sequence sequence) {
  while (durable() < sequence && tenure_.valid()) co_await progress_.Wait();
  co_return tenure_.Check();
}

Committer::Sequence Committer::Pause() {
  ++pauses_;
  return durable() + (committing_ ? 1 : 0);
}

void Committer::Resume() {
  if (--pauses_ == 0) work_.NotifyAll();
}

void Committer::Close() {
  // A primary that has been replaced may still take connections, and never finish a commit.
  if (committing_) link_.DistrustHost();
  link_.Close();
  work_.NotifyAll();
  progress_.NotifyAll();
}

Task<> Committer::Run() {
  while (tenure_.valid()) {
    if (pauses_ > 0) {
      co_await work_.Wait();
      continue;
    }
    if (batches_.empty()) batches_.emplace_back();
    committing_ = true;
    const bool committed = co_await Commit(batches_.front().writes);
    if (!committed) break;
    committing_ = false;
    ++position_.sequence;
    Writes writes = std::move(batches_.front().writes);
    batches_.pop_front();
    listener_.OnDurable(std::move(writes));
    progress_.NotifyAll();
    if (batches_.empty() && tenure_.valid()) {
      co_await work_.WaitFor(tenure_.lease() / kRenewalsPerLease);
    }
    co_await Yield();
  }
}

Task<bool> Committer::Commit(const Writes& writes) {
  Position after = position_;
  ++after.sequence;
  const Histogram::Timer timer(commit_seconds);
  if (!writes.empty()) store_syncs.Add();
  absl::Status last;
  while (tenure_.valid()) {
    const Duration sent_at = BootTime();
    const auto receipt = co_await Apply(link_, after, ++beat_, writes, tenure_.lease());
    if (!receipt.ok()) {
      if (!tenure_.valid()) break;
      if (receipt.status() != last) LogWarning("trying a commit again: {}", receipt.status());
      last = receipt.status();
      retries.Add();
      listener_.OnDisconnected();
      co_await Sleep(kCommitRetryPause);
    } else if (!receipt->applied) {
      tenure_.End(target_.name() + " has passed to another server, or has lost commits");
    } else if (!receipt->fsync) {
      tenure_.End(target_.name() + " now runs with fsync = off");
    } else {
      tenure_.Renew(index_, sent_at);
      if (knocks_ && knocks_ != receipt->knocks) knocked_at_ = Clock::now();
      knocks_ = receipt->knocks;
      co_return true;
    }
  }
  co_return false;
}

}  // namespace redfs::meta::postgres
