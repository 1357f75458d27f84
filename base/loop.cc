#include "base/loop.h"

#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "base/check.h"
#include "base/simulator.h"

namespace redfs {
namespace {

constexpr unsigned kSubmissionEntries = 512;
constexpr unsigned kCompletionEntries = 2048;  // The kernel keeps any more until there is room.

// The most that the kernel registers as one buffer.
constexpr size_t kRegisteredPieceBytes = kGiB;

thread_local Loop* current_loop = nullptr;

// A coroutine that nobody awaits, and that frees itself.
struct Detached {
  struct promise_type {
    Detached get_return_object() { return {}; }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

Detached RunDetached(Task<> task) { co_await task; }

Task<> SetWhenDone(Task<> task, bool& done) {
  co_await task;
  done = true;
}

struct TimerAwaiter : std::suspend_always {
  void await_suspend(std::coroutine_handle<> waiter) const {
    timer->Set(delay, [waiter] { Loop::Current().Schedule(waiter); });
  }

  Timer* timer;
  Duration delay;
};

absl::Status SetupError(int error_number) {
  const absl::Status status = ErrnoError(error_number, "cannot set up io_uring");
  if (error_number == EPERM || error_number == ENOSYS || error_number == EACCES) {
    return absl::FailedPreconditionError(fmt::format(
        "{}. io_uring is blocked here: run `sysctl kernel.io_uring_disabled=0`, or, in a "
        "container, use a seccomp profile that allows the io_uring calls",
        status));
  }
  if (error_number == EINVAL) {
    return absl::FailedPreconditionError(fmt::format("{}. Use Linux 6.1 or later", status));
  }
  return absl::ResourceExhaustedError(
      fmt::format("{}. Raise the limits on locked memory and open files (ulimit -l, -n)", status));
}

}  // namespace

void Spawn(Task<> task) { RunDetached(std::move(task)); }

// Lets other threads end the loop's sleep. The poll is edge-triggered, so the count is never read.
class Loop::Wakeup final : public IoCompletion {
 public:
  Wakeup(Loop& loop, Fd event) : loop_(loop), event_(std::move(event)) { Arm(); }

  void Signal() const { eventfd_write(event_.get(), 1); }

 private:
  void Arm() { io_uring_prep_poll_multishot(loop_.NewSubmission(this), event_.get(), POLLIN); }

  void OnComplete(int /*result*/, uint32_t flags) override {
    if ((flags & IORING_CQE_F_MORE) == 0) Arm();
    loop_.RunPosted();
  }

  Loop& loop_;
  Fd event_;
};

Loop::Loop(std::unique_ptr<io_uring> ring, Fd event) : ring_(std::move(ring)) {
  current_loop = this;
  wakeup_ = std::make_unique<Wakeup>(*this, std::move(event));
}

absl::StatusOr<std::unique_ptr<Loop>> Loop::Create() {
  REDFS_CHECK(current_loop == nullptr);
  Fd event(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!event.valid()) return ErrnoError(errno, "eventfd");

  // Completions are processed only when the loop asks for them, so they never interrupt it.
  io_uring_params params{};
  params.flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_SUBMIT_ALL |
                 IORING_SETUP_CQSIZE;
  params.flags |= IORING_SETUP_SQE128 | IORING_SETUP_CQE32;  // NVMe commands need the room.
  params.cq_entries = kCompletionEntries;
  auto ring = std::make_unique<io_uring>();
  const int result = io_uring_queue_init_params(kSubmissionEntries, ring.get(), &params);
  if (result < 0) return SetupError(-result);
  return std::unique_ptr<Loop>(new Loop(std::move(ring), std::move(event)));
}

Loop::~Loop() {
  // Lets abandoned watches free themselves.
  RunReady();
  SubmitAndWait(/*may_sleep=*/false);
  io_uring_queue_exit(ring_.get());
  for (const auto& [when, timer] : timers_) timer->loop_ = nullptr;
  current_loop = nullptr;
}

Loop& Loop::Current() {
  REDFS_CHECK(current_loop != nullptr);
  return *current_loop;
}

bool Loop::IsCurrent() const { return current_loop == this; }

void Loop::Post(std::function<void()> action) {
  // Signals under the lock: once the action can run, the loop may be destroyed.
  const std::lock_guard lock(posted_mutex_);
  posted_.push_back(std::move(action));
  if (posted_.size() == 1) wakeup_->Signal();
}

void Loop::RunPosted() {
  std::vector<std::function<void()>> actions;
  {
    const std::lock_guard lock(posted_mutex_);
    actions.swap(posted_);
  }
  for (const auto& action : actions) action();
}

io_uring_sqe* Loop::NewSubmission(IoCompletion* completion) {
  io_uring_sqe* entry = io_uring_get_sqe(ring_.get());
  while (entry == nullptr) {
    io_uring_submit(ring_.get());
    entry = io_uring_get_sqe(ring_.get());
  }
  io_uring_sqe_set_data(entry, completion);
  return entry;
}

absl::Status Loop::RegisterMemory(std::span<char> region) {
  std::vector<iovec> pieces;
  for (size_t done = 0; done < region.size(); done += kRegisteredPieceBytes) {
    pieces.push_back({&region[done], std::min(region.size() - done, kRegisteredPieceBytes)});
  }
  const int result = io_uring_register_buffers(ring_.get(), pieces.data(), pieces.size());
  if (result < 0) return ErrnoError(-result, "cannot register memory with io_uring");
  registered_ = region;
  return absl::OkStatus();
}

void Loop::UnregisterMemory() {
  registered_ = {};
  io_uring_unregister_buffers(ring_.get());
}

std::optional<uint16_t> Loop::RegisteredIndexOf(std::span<const char> bytes) const {
  // For bytes below the region, this wraps around to far beyond it.
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(registered_.data());
  if (offset >= registered_.size()) return std::nullopt;
  const size_t index = offset / kRegisteredPieceBytes;
  const size_t end = std::min(registered_.size(), (index + 1) * kRegisteredPieceBytes);
  if (offset + bytes.size() > end) return std::nullopt;
  return index;
}

void Loop::RunToEnd(Task<> task) {
  REDFS_CHECK(IsCurrent());
  now_ = Clock::now();
  bool done = false;
  Spawn(SetWhenDone(std::move(task), done));
  for (RunReady(); !done; RunReady()) {
    SubmitAndWait(/*may_sleep=*/true);
    FireTimers();
  }
}

void Loop::RunReady() {
  while (!ready_.empty() || !end_of_turn_.empty()) {
    if (ready_.empty()) {
      for (const auto& action : std::exchange(end_of_turn_, {})) action();
      continue;
    }
    resuming_.swap(ready_);
    for (const std::coroutine_handle<> coroutine : resuming_) coroutine.resume();
    resuming_.clear();
  }
}

void Loop::SubmitAndWait(bool may_sleep) {
  const Duration limit = timers_.empty() ? Duration::max() : timers_.begin()->first - Clock::now();
  io_uring_cqe* entry = nullptr;
  int result = 0;
  if (!may_sleep || limit <= Duration::zero()) {
    result = io_uring_submit_and_get_events(ring_.get());
  } else if (Simulator::current != nullptr) {
    result = io_uring_submit_and_get_events(ring_.get());
    if (io_uring_cq_ready(ring_.get()) == 0) {
      REDFS_CHECK(!timers_.empty());  // Or nothing could ever happen again.
      Simulator::current->Skip(limit);
    }
  } else if (timers_.empty()) {
    result = io_uring_submit_and_wait(ring_.get(), 1);
  } else {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
    __kernel_timespec timeout{seconds.count(), std::chrono::nanoseconds(limit - seconds).count()};
    result = io_uring_submit_and_wait_timeout(ring_.get(), &entry, 1, &timeout, nullptr);
  }
  REDFS_CHECK(result >= 0 || result == -ETIME || result == -EINTR || result == -EAGAIN ||
              result == -EBUSY);
  now_ = Clock::now();

  while (io_uring_peek_cqe(ring_.get(), &entry) == 0) {
    auto* completion = static_cast<IoCompletion*>(io_uring_cqe_get_data(entry));
    const int outcome = entry->res;
    const uint32_t flags = entry->flags;
    io_uring_cqe_seen(ring_.get(), entry);
    if (completion != nullptr) completion->OnComplete(outcome, flags);
  }
}

void Loop::FireTimers() {
  while (!timers_.empty() && timers_.begin()->first <= now_) {
    Timer& timer = *timers_.begin()->second;
    const std::function<void()> action = std::move(timer.action_);
    timer.Cancel();
    action();
  }
}

void Timer::Set(Duration delay, std::function<void()> action) {
  constexpr Duration kLongest = std::chrono::years(100);  // Keeps the sum from overflowing.
  Cancel();
  loop_ = &Loop::Current();
  entry_ = loop_->timers_.emplace(Clock::now() + std::min(delay, kLongest), this);
  action_ = std::move(action);
}

void Timer::Cancel() {
  if (loop_ == nullptr) return;
  std::exchange(loop_, nullptr)->timers_.erase(entry_);
  const std::function<void()> dropped = std::exchange(action_, nullptr);  // May own this timer.
}

void IoOperation::OnComplete(int result, uint32_t /*flags*/) {
  result_ = result;
  done_ = true;
  if (waiter_) Loop::Current().Schedule(std::exchange(waiter_, nullptr));
}

Task<> Sleep(Duration delay) {
  Timer timer;
  const TimerAwaiter expiry{{}, &timer, delay};
  co_await expiry;
}

Task<> Yield() { return Sleep(Duration::zero()); }

}  // namespace redfs
