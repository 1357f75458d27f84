#include "base/sync.h"

#include <algorithm>

#include "base/check.h"

namespace redfs {
namespace {

Task<> KeepFirstError(Task<absl::Status> task, absl::Status& first) {
  const absl::Status status = co_await task;
  first.Update(status);
}

}  // namespace

Task<> Condition::WaitFor(Duration limit) {
  TimedWaiter waiter;
  timed_waiters_.push_back(&waiter);
  waiter.timer.Set(limit, [this, &waiter] {
    std::erase(timed_waiters_, &waiter);
    Loop::Current().Schedule(waiter.coroutine);
  });
  const TimedWaiter::Awaiter woken{{}, &waiter};
  co_await woken;
}

void Condition::NotifyAll() {
  for (const std::coroutine_handle<> waiter : waiters_) Loop::Current().Schedule(waiter);
  waiters_.clear();
  for (TimedWaiter* waiter : timed_waiters_) {
    waiter->timer.Cancel();
    Loop::Current().Schedule(waiter->coroutine);
  }
  timed_waiters_.clear();
}

void Mutex::Unlock() {
  if (waiters_.empty()) {
    locked_ = false;
    return;
  }
  Loop::Current().Schedule(waiters_.front());
  waiters_.pop_front();
}

TaskScope::~TaskScope() { REDFS_CHECK(running_ == 0); }

void TaskScope::Spawn(Task<> task) { redfs::Spawn(Run(std::move(task))); }

Task<> TaskScope::Join() {
  while (running_ > 0) co_await emptied_.Wait();
}

Task<> TaskScope::Stop() {
  stopping_ = true;
  stopped_.NotifyAll();
  co_await Join();
}

Task<bool> TaskScope::Sleep(Duration delay) {
  if (!stopping_) co_await stopped_.WaitFor(delay);
  co_return !stopping_;
}

Task<absl::Status> AllOf(std::vector<Task<absl::Status>> tasks) {
  if (tasks.size() == 1) co_return co_await tasks.front();
  absl::Status first;
  TaskScope scope;
  for (Task<absl::Status>& task : tasks) scope.Spawn(KeepFirstError(std::move(task), first));
  co_await scope.Join();
  co_return first;
}

Task<bool> Backoff::Pause() {
  constexpr Duration kLongestDelay = std::chrono::milliseconds(500);
  const Duration left = deadline_ - Clock::now();
  if (left <= Duration::zero()) co_return false;
  co_await Sleep(std::min(delay_, left));
  delay_ = std::min(2 * delay_, kLongestDelay);
  co_return true;
}

}  // namespace redfs
