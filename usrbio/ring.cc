#include "usrbio/ring.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <tuple>

#include "base/metrics.h"

namespace redfs::usrbio {
namespace {

using std::chrono::microseconds;

// What one ring may start before the loop's other users get a turn.
constexpr uint32_t kRequestsPerTurn = 128;
constexpr uint64_t kBytesPerTurn = 4 * kMiB;

// Past these, a user's submissions wait in their rings. Each ring may always have one in flight.
constexpr uint32_t kRequestsPerUser = 4096;
constexpr uint64_t kBytesPerUser = 256 * kMiB;
// A longer request moves in pieces, so it has no more than this in flight.
constexpr uint64_t kBytesPerRequest = 16 * kMiB;

// With nothing in flight, the loop looks for the job's next submission on every turn for this long.
constexpr Duration kSpinTime = microseconds(50);
// With requests in flight it looks at this interval, until the ring has been quiet for kWatchTime.
constexpr Duration kWatchInterval = microseconds(100);
constexpr Duration kWatchTime = microseconds(1000);

Counter requests("usrbio_requests_total");
Counter read_bytes("usrbio_read_bytes_total");
Counter written_bytes("usrbio_written_bytes_total");
Counter job_wakeups("usrbio_job_wakeups_total");
Histogram read_latency("usrbio_read_seconds");
Histogram write_latency("usrbio_write_seconds");

uint64_t WeightOf(const Submission& request) { return std::min(request.length, kBytesPerRequest); }

}  // namespace

struct Ring::Pipe {
  std::shared_ptr<Fd> fd;
  std::atomic<bool> write_queued = false;
};

Ring::Ring(User& user, std::shared_ptr<const SharedMemory> memory, const CreateRing& request,
           WorkerPool& notifier)
    : user_(user),
      memory_(std::move(memory)),
      reader_(RingLayout(memory_->bytes().data(), request.entries)),
      flags_(request.flags),
      notifier_(notifier) {
  ++user_.rings;
}

Ring::~Ring() { --user_.rings; }

void Ring::Close() {
  closing_ = true;
  Wake();
}

absl::Status Ring::AttachPipe(std::shared_ptr<Fd> pipe) {
  if (pipe_ != nullptr) return ErrnoError(EBUSY);
  pipe_ = std::make_shared<Pipe>();
  pipe_->fd = std::move(pipe);
  return absl::OkStatus();
}

Task<> Ring::Serve() {
  const Loop& loop = Loop::Current();
  Timer watch;
  Instant last_activity;
  while (!closing_ && !reader_.broken()) {
    reader_.StayAwake();
    const bool started = StartRequests();
    if (started || reader_.has_unpublished()) last_activity = loop.now();
    if (reader_.has_unpublished()) Publish();

    const Duration quiet = loop.now() - last_activity;
    if (!HasRoom()) {
      co_await changed_.Wait();
    } else if (started || (in_flight_ == 0 && quiet < kSpinTime)) {
      co_await Yield();
    } else if (in_flight_ > 0 && quiet < kWatchTime) {
      if (!watch.is_set()) watch.Set(kWatchInterval, [this] { Wake(); });
      co_await changed_.Wait();
    } else if (reader_.FallAsleep()) {
      co_await changed_.Wait();
    } else {
      co_await Yield();
    }
  }
  for (Publish(); !closing_ || in_flight_ > 0; Publish()) co_await changed_.Wait();
}

bool Ring::HasRoom() const {
  return in_flight_ == 0 ||
         (user_.requests_in_flight < kRequestsPerUser && user_.bytes_in_flight < kBytesPerUser);
}

bool Ring::StartRequests() {
  uint32_t count = 0;
  for (uint64_t bytes = 0; count < kRequestsPerTurn && bytes < kBytesPerTurn && HasRoom();) {
    const std::optional<Submission> request = reader_.Take();
    if (!request) break;
    ++count;
    bytes += WeightOf(*request);
    Spawn(Run(*request));
  }
  if (count > 0) requests.Add(count);
  return count > 0;
}

Task<> Ring::Run(Submission request) {
  ++in_flight_;
  ++user_.requests_in_flight;
  user_.bytes_in_flight += WeightOf(request);
  const absl::StatusOr<size_t> result = co_await Execute(request);
  user_.bytes_in_flight -= WeightOf(request);
  --user_.requests_in_flight;
  --in_flight_;
  reader_.Complete(request.user_data,
                   result.ok() ? static_cast<int64_t>(*result) : -ErrnoOf(result.status()));
  Wake();
}

Task<absl::StatusOr<size_t>> Ring::Execute(const Submission& request) {
  const auto found_file = user_.files.find(request.file);
  if (found_file == user_.files.end()) co_return ErrnoError(EBADF);
  const std::shared_ptr<RegisteredFile> file = found_file->second;
  if (request.operation == Operation::kSync) {
    CO_RETURN_IF_ERROR(co_await file->Sync());
    co_return 0;
  }

  const auto found_buffer = user_.buffers.find(request.buffer);
  if (found_buffer == user_.buffers.end()) co_return ErrnoError(EINVAL);
  const std::shared_ptr<const SharedMemory> memory = found_buffer->second.memory;
  if (!IsValidTransfer(request, memory->size())) co_return ErrnoError(EINVAL);

  const bool writes = request.operation == Operation::kWrite;
  const Histogram::Timer timer(writes ? write_latency : read_latency);
  if (writes) {
    CO_RETURN_IF_ERROR(co_await file->Write(request, *memory));
    if ((flags_ & kWriteThrough) != 0 || file->writes_through()) {
      CO_RETURN_IF_ERROR(co_await file->Sync());
    }
    written_bytes.Add(request.length);
    file->NoteTransfer(Direction::kWrite, request.length);
    co_return request.length;
  }
  CO_ASSIGN_OR_RETURN(const size_t count, co_await file->Read(request, *memory));
  if ((flags_ & kForbidHoles) != 0) {
    CO_RETURN_IF_ERROR(co_await file->CheckNoHole(request.file_offset, count));
  }
  read_bytes.Add(count);
  file->NoteTransfer(Direction::kRead, count);
  co_return count;
}

void Ring::Publish() {
  const RingReader::Wakeups wakeups = reader_.Publish();
  if (wakeups.futex) {
    job_wakeups.Add();
    syscall(SYS_futex, reader_.futex(), FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
  if (wakeups.pipe && pipe_ != nullptr && !pipe_->write_queued.exchange(true)) {
    notifier_.Post([pipe = pipe_] {
      pipe->write_queued = false;
      std::ignore = write(pipe->fd->get(), "", 1);  // A full pipe is readable already.
    });
  }
}

}  // namespace redfs::usrbio
