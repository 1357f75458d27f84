#include "server/store/committer.h"

#include <algorithm>
#include <iterator>

#include "base/metrics.h"

namespace redfs::store {
namespace {

Counter commits("store_commits_total");

constexpr Duration kPatience = std::chrono::milliseconds(15);
constexpr uint64_t kMaxPatientBytes = 8 * kMiB;

}  // namespace

Task<absl::Status> Committer::Commit(IndexBatch batch, FlushDevice flush, uint64_t patient_bytes) {
  if (!failure().ok()) co_return failure();
  const uint64_t number = ++last_number_;
  if (!waiting_) waiting_ = std::make_unique<Group>();
  Group& group = *waiting_;
  std::ranges::move(batch, std::back_inserter(group.batch));
  group.flush |= flush == FlushDevice::kFirst;
  group.patient_bytes += patient_bytes;
  group.due |= patient_bytes == 0 || group.patient_bytes >= kMaxPatientBytes;
  if (group.due) became_due_.NotifyAll();
  if (!std::exchange(syncing_, true)) Loop::Current().AtEndOfTurn([this] { Spawn(SyncGroups()); });
  co_await group.ended.Wait();
  if (!IsDurable(number)) co_return failure();
  co_return absl::OkStatus();
}

// Runs only while a commit waits, which keeps this object alive.
Task<> Committer::SyncGroups() {
  while (waiting_) {
    if (!waiting_->due) co_await became_due_.WaitFor(kPatience);
    const std::unique_ptr<Group> group = std::move(waiting_);
    const uint64_t last_number = last_number_;
    absl::Status status = failure();
    std::function<void()> sync = [&] {
      if (status.ok() && group->flush) status = device_.Flush();
      if (status.ok()) status = index_.Commit(group->batch);
    };
    const DeviceHealth::Operation operation(health_);
    co_await sync_thread_.Run(std::move(sync));
    if (status.ok()) {
      durable_number_ = last_number;
      commits.Add();
    } else {
      health_.Fail(status);
    }
    group->ended.NotifyAll();
  }
  syncing_ = false;
}

}  // namespace redfs::store
