#include "server/store/committer.h"

#include <algorithm>
#include <iterator>

#include "base/log.h"
#include "base/metrics.h"

namespace redfs::store {
namespace {

Counter commits("store_commits_total");

}  // namespace

Task<absl::Status> Committer::Commit(IndexBatch batch, FlushDevice flush) {
  if (!failure_.ok()) co_return failure_;
  const uint64_t number = ++last_number_;
  {
    const std::lock_guard lock(mutex_);
    std::ranges::move(batch, std::back_inserter(waiting_.batch));
    waiting_.flush |= flush == FlushDevice::kFirst;
    waiting_.last_number = number;
  }
  absl::Status status;
  std::function<void()> sync = [&] { status = SyncThrough(number); };
  co_await sync_thread_.Run(std::move(sync));
  if (status.ok()) {
    durable_number_ = std::max(durable_number_, number);
  } else if (failure_.ok()) {
    failure_ = status;
    LogError("{}; the device is read-only until this node is restarted", status);
  }
  co_return status;
}

absl::Status Committer::SyncThrough(uint64_t number) {
  if (number <= synced_number_) return absl::OkStatus();  // It went with an earlier one.
  Group group;
  {
    const std::lock_guard lock(mutex_);
    std::swap(group, waiting_);
  }
  if (sync_failure_.ok() && group.flush) sync_failure_ = device_.Flush();
  if (sync_failure_.ok()) sync_failure_ = index_.Commit(group.batch);
  RETURN_IF_ERROR(sync_failure_);
  synced_number_ = group.last_number;
  commits.Add();
  return absl::OkStatus();
}

}  // namespace redfs::store
