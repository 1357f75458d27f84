#include "usrbio/lib/ring.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>

namespace redfs::job {
namespace {

// How long a waiter may take to notice that the daemon has gone.
constexpr auto kDaemonCheckInterval = std::chrono::milliseconds(250);

// Returns EINTR if a signal handler ran, and otherwise 0, whatever ended the sleep.
int SleepWhileSet(std::atomic<uint32_t>& flag, std::chrono::nanoseconds limit) {
  const timespec timeout = {.tv_sec = limit / std::chrono::seconds(1),
                            .tv_nsec = (limit % std::chrono::seconds(1)).count()};
  const bool failed = syscall(SYS_futex, &flag, FUTEX_WAIT, 1, &timeout, nullptr, 0) != 0;
  return failed && errno == EINTR ? -EINTR : 0;
}

}  // namespace

Clock::time_point DeadlineOf(const timespec* time, clockid_t clock) {
  constexpr time_t kFarSeconds = time_t{1} << 32;  // Not much more fits in 64 bits of nanoseconds.
  if (time == nullptr || time->tv_sec > kFarSeconds) return kNoDeadline;
  timespec now{};
  clock_gettime(clock, &now);
  return Clock::now() + std::chrono::seconds(std::max<time_t>(time->tv_sec, 0) - now.tv_sec) +
         std::chrono::nanoseconds(time->tv_nsec - now.tv_nsec);
}

int Ring::Create(std::shared_ptr<Connection> connection, uint32_t entries, uint64_t flags,
                 std::unique_ptr<Ring>& ring) {
  if (entries == 0 || entries > usrbio::kMaxRingEntries) return -EINVAL;
  auto made = std::make_unique<Ring>();
  const size_t bytes = usrbio::RingLayout::BytesFor(entries);
  if (const int error = made->memory_.Create("redfs-ring", bytes, made->file_)) return error;
  usrbio::CreateRing message = {.memory_fd = made->file_.get(), .entries = entries, .flags = flags};
  if (const int error = connection->Call(message)) return error;
  made->connection_ = std::move(connection);
  made->id_ = message.ring;
  made->layout_.emplace(made->memory_.data(), entries);
  made->entries_ = entries;
  ring = std::move(made);
  return 0;
}

Ring::~Ring() {
  usrbio::RemoveRing message = {.ring = id_};
  if (connection_ != nullptr) connection_->Call(message);
}

int Ring::Submit() {
  if (connection_->inherited()) return -ECHILD;
  usrbio::RingHeader& header = layout_->header();
  header.submitted.store(pushed_);
  if (header.daemon_asleep.load() == 0 || header.daemon_asleep.exchange(0) == 0) return 0;
  usrbio::WakeRing message = {.ring = id_};
  return connection_->Call(message);
}

int Ring::Wait(std::span<Completion> completions, uint32_t minimum, Clock::time_point deadline) {
  if (connection_->inherited()) return -ECHILD;
  const uint32_t capacity = std::min<size_t>(completions.size(), entries_);
  int error = pipe_.valid() ? RearmPipe() : 0;
  if (error == 0) error = SleepUntilReady(std::min(minimum, capacity), deadline);
  if (IsBroken()) return -EPROTO;

  const uint32_t count = std::min(Ready(), capacity);
  if (count == 0) return error != 0 ? error : CheckDaemon(Clock::now());
  const uint32_t first = collected_.load(std::memory_order_relaxed);
  for (uint32_t i = 0; i < count; ++i) completions[i] = layout_->completion(first + i);
  collected_.store(first + count, std::memory_order_release);
  return static_cast<int>(count);
}

uint32_t Ring::Ready() const {
  return layout_->header().completed.load() - collected_.load(std::memory_order_relaxed);
}

int Ring::SleepUntilReady(uint32_t minimum, Clock::time_point deadline) {
  usrbio::RingHeader& header = layout_->header();
  int error = 0;
  while (error == 0 && Ready() < minimum) {
    const Clock::time_point now = Clock::now();
    if (now >= deadline) break;
    header.wake_at.store(collected_.load(std::memory_order_relaxed) + minimum);
    header.job_asleep.store(1);
    error = IsBroken() ? -EPROTO : CheckDaemon(now);
    if (error == 0 && Ready() < minimum) {
      error = SleepWhileSet(header.job_asleep, std::min(deadline, next_daemon_check_) - now);
    }
    header.job_asleep.store(0, std::memory_order_relaxed);
  }
  return error;
}

int Ring::CheckDaemon(Clock::time_point now) {
  if (now < next_daemon_check_) return 0;
  struct flock lock = {.l_type = F_WRLCK};
  if (fcntl(file_.get(), F_OFD_GETLK, &lock) != 0) return -errno;
  if (lock.l_type == F_UNLCK) return -ENOTCONN;
  next_daemon_check_ = now + kDaemonCheckInterval;
  return 0;
}

int Ring::PollFd() {
  if (pipe_.valid()) return pipe_.get();
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_NONBLOCK | O_CLOEXEC) != 0) return -errno;
  PrivateFd write_end;
  pipe_.Adopt(ends[0]);
  write_end.Adopt(ends[1]);
  usrbio::AttachPipe message = {.ring = id_, .pipe_fd = ends[1]};
  int error = connection_->Call(message);
  if (error == 0) error = RearmPipe();
  if (error == 0 && Ready() > 0 && write(ends[1], "", 1) < 0) error = -errno;
  if (error == 0) return pipe_.get();
  pipe_.Close();
  return error;
}

int Ring::RearmPipe() {
  std::array<char, 64> stale{};
  if (read(pipe_.get(), stale.data(), stale.size()) == 0) return -ENOTCONN;
  layout_->header().job_polling.store(1);
  return 0;
}

}  // namespace redfs::job
