#include "cli/bench_load.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "base/fd.h"
#include "cli/files.h"
#include "usrbio/lib/ring.h"

namespace redfs::bench {
namespace {

absl::Status FromJob(int64_t result, std::string_view context) {
  if (result >= 0) return absl::OkStatus();
  return absl::UnknownError(fmt::format("{}: {}", context, job::Explain(-result)));
}

// SplitMix64's finaliser.
uint64_t Scramble(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// The data is a sequence of words, none of which repeats: `first`, `first` + kWordStep, and so on.
constexpr uint64_t kWordStep = 0x9e3779b97f4a7c15;

void Fill(std::span<uint64_t> words, uint64_t first) {
  for (uint64_t& word : words) word = std::exchange(first, first + kWordStep);
}

bool Matches(std::span<const uint64_t> words, uint64_t first) {
  uint64_t difference = 0;
  for (const uint64_t word : words) difference |= word ^ std::exchange(first, first + kWordStep);
  return difference == 0;
}

struct OpenedFile {
  std::string path;
  Fd fd;
  job::FileKey key{};
};

absl::StatusOr<OpenedFile> Open(const Load& load, const std::string& path) {
  int flags = load.write ? O_WRONLY | O_CREAT : O_RDONLY;
  if (load.pattern == Pattern::kRandom && load.interface == Interface::kFuse) flags |= O_DIRECT;
  OpenedFile file = {.path = path};
  ASSIGN_OR_RETURN(file.fd, OpenFile(path, flags, 0600));
  if (load.interface == Interface::kRing) {
    RETURN_IF_ERROR(FromJob(job::RegisterFile(file.fd.get(), file.key), path));
  }
  return file;
}

absl::Status Close(OpenedFile& file) {
  return close(file.fd.Release()) == 0 ? absl::OkStatus() : ErrnoError(errno, file.path);
}

// What the threads of a load share.
struct Shared {
  const Load& load;
  Progress& progress;
  OpenedFile file;
  Instant deadline;
  std::atomic<uint64_t> next_request = 0;
  std::atomic<bool> failed = false;
};

class Worker {
 public:
  explicit Worker(Shared& shared) : shared_(shared), load_(shared.load), slots_(load_.depth) {}

  absl::Status Prepare() {
    std::shared_ptr<job::Connection> connection;
    const size_t bytes = load_.depth * load_.block_bytes;
    if (load_.interface == Interface::kFuse) {
      own_memory_.resize(bytes + kPageBytes);
      memory_ = own_memory_.data() + -reinterpret_cast<uintptr_t>(own_memory_.data()) % kPageBytes;
      return absl::OkStatus();
    }
    int error = job::Connection::Open(load_.path.c_str(), connection);
    if (error == 0) error = job::SharedBuffer::Create(connection, bytes, buffer_);
    if (error == 0) error = job::Ring::Create(connection, load_.depth, 0, ring_);
    RETURN_IF_ERROR(FromJob(error, load_.path));
    memory_ = buffer_->data();
    std::fill_n(memory_, bytes, 0);  // Keeps page faults out of the measurement.
    return absl::OkStatus();
  }

  absl::Status Run() {
    const absl::Status status = ring_ != nullptr ? RunRing() : RunCalls();
    if (!status.ok()) shared_.failed = true;
    return status;
  }

  const Histogram& latencies() const { return latencies_; }

 private:
  struct Slot {
    OpenedFile own_file;
    const OpenedFile* file = nullptr;
    uint64_t offset = 0;
    uint64_t first_word = 0;
    Instant began;
  };

  std::span<uint64_t> WordsOf(uint32_t slot) const {
    return {reinterpret_cast<uint64_t*>(memory_ + slot * load_.block_bytes),
            load_.block_bytes / sizeof(uint64_t)};
  }

  // Returns false if the load has no more requests.
  absl::StatusOr<bool> Begin(uint32_t index, Instant now) {
    if (shared_.failed || shared_.progress.stop) return false;
    // However late the threads start, there is one request to report on.
    if (now >= shared_.deadline && shared_.next_request > 0) return false;
    const uint64_t number = shared_.next_request++;
    if (number >= load_.requests) return false;
    Slot& slot = slots_[index];
    const uint64_t block = load_.pattern == Pattern::kRandom
                               ? Scramble(number) % (load_.file_bytes / load_.block_bytes)
                               : number;
    slot.began = now;
    slot.offset = block * load_.block_bytes;
    slot.first_word = load_.seed.value_or(0) + slot.offset / sizeof(uint64_t) * kWordStep;
    slot.file = &shared_.file;
    if (load_.pattern == Pattern::kWholeFiles) {
      ASSIGN_OR_RETURN(slot.own_file, Open(load_, fmt::format("{}/{}", load_.path, number)));
      slot.file = &slot.own_file;
      slot.offset = 0;
    }
    if (load_.write) Fill(WordsOf(index), slot.first_word);
    return true;
  }

  absl::Status Finish(uint32_t index, int64_t result, Instant& now) {
    Slot& slot = slots_[index];
    if (result < 0) return ErrnoError(-result, slot.file->path);
    if (std::cmp_not_equal(result, load_.block_bytes) ||
        (!load_.write && load_.seed && !Matches(WordsOf(index), slot.first_word))) {
      return absl::DataLossError(fmt::format("{}: the {} bytes at offset {} are not those written",
                                             slot.file->path, load_.block_bytes, slot.offset));
    }
    if (slot.own_file.fd.valid()) {
      RETURN_IF_ERROR(Close(slot.own_file));
      now = Clock::now();
    }
    latencies_.Add(now - slot.began);
    return absl::OkStatus();
  }

  absl::Status RunCalls() {
    while (true) {
      ASSIGN_OR_RETURN(const bool begun, Begin(0, Clock::now()));
      if (!begun) return absl::OkStatus();
      const int fd = slots_[0].file->fd.get();
      const auto offset = static_cast<off_t>(slots_[0].offset);
      const ssize_t count = load_.write ? pwrite(fd, memory_, load_.block_bytes, offset)
                                        : pread(fd, memory_, load_.block_bytes, offset);
      const int64_t result = count < 0 ? -errno : count;
      Instant now = Clock::now();
      RETURN_IF_ERROR(Finish(0, result, now));
      ++shared_.progress.requests;
    }
  }

  absl::Status Push(uint32_t index, Instant now) {
    ASSIGN_OR_RETURN(const bool begun, Begin(index, now));
    if (!begun) return absl::OkStatus();
    ring_->Push({.operation = load_.write ? job::Operation::kWrite : job::Operation::kRead,
                 .file = slots_[index].file->key,
                 .file_offset = slots_[index].offset,
                 .buffer = buffer_->id(),
                 .buffer_offset = index * load_.block_bytes,
                 .length = load_.block_bytes,
                 .user_data = index});
    return absl::OkStatus();
  }

  absl::Status RunRing() {
    for (uint32_t index = 0; index < load_.depth; ++index) {
      RETURN_IF_ERROR(Push(index, Clock::now()));
    }
    std::vector<job::Completion> completions(load_.depth);
    while (const uint32_t in_flight = load_.depth - ring_->room()) {
      RETURN_IF_ERROR(FromJob(ring_->Submit(), load_.path));
      const int count = ring_->Wait(completions, DivideUp(in_flight, 4), job::kNoDeadline);
      if (count == -EINTR) continue;
      RETURN_IF_ERROR(FromJob(count, load_.path));
      Instant now = Clock::now();
      for (const job::Completion& completion : std::span(completions).first(count)) {
        RETURN_IF_ERROR(Finish(completion.user_data, completion.result, now));
        RETURN_IF_ERROR(Push(completion.user_data, now));
      }
      shared_.progress.requests += count;
    }
    return absl::OkStatus();
  }

  Shared& shared_;
  const Load& load_;
  std::vector<Slot> slots_;
  std::vector<char> own_memory_;
  std::unique_ptr<job::SharedBuffer> buffer_;
  std::unique_ptr<job::Ring> ring_;
  char* memory_ = nullptr;
  Histogram latencies_;
};

}  // namespace

// A bucket's number is a shift followed by the value's leading bits.
void Histogram::Add(Duration latency) {
  const auto value = static_cast<uint64_t>(latency.count());
  const int shift = std::max(static_cast<int>(std::bit_width(value)) - kStepBits - 1, 0);
  ++buckets_[(shift << kStepBits) + (value >> shift)];
  ++count_;
}

void Histogram::Merge(const Histogram& other) {
  std::ranges::transform(buckets_, other.buckets_, buckets_.begin(), std::plus());
  count_ += other.count_;
}

Duration Histogram::Quantile(double fraction) const {
  const auto rank = static_cast<uint64_t>(std::ceil(fraction * static_cast<double>(count_)));
  int bucket = 0;
  for (uint64_t seen = buckets_[0]; seen < rank;) seen += buckets_[++bucket];
  const int shift = std::max((bucket >> kStepBits) - 1, 0);
  return Duration((int64_t{bucket - (shift << kStepBits) + 1} << shift) - 1);
}

absl::StatusOr<Measurement> Run(const Load& load, Progress& progress) {
  Shared shared = {.load = load, .progress = progress};
  if (load.pattern != Pattern::kWholeFiles) {
    ASSIGN_OR_RETURN(shared.file, Open(load, load.path));
    posix_fadvise(shared.file.fd.get(), 0, 0, POSIX_FADV_DONTNEED);
  }
  std::vector<std::unique_ptr<Worker>> workers;
  while (workers.size() < load.threads) {
    RETURN_IF_ERROR(workers.emplace_back(std::make_unique<Worker>(shared))->Prepare());
  }

  const Instant began = Clock::now();
  shared.deadline = began + load.time_limit;
  std::vector<std::future<absl::Status>> threads;
  threads.reserve(workers.size());
  for (const auto& worker : workers) {
    threads.push_back(std::async(std::launch::async, &Worker::Run, worker.get()));
  }
  absl::Status status;
  for (auto& thread : threads) status.Update(thread.get());
  if (shared.file.fd.valid()) status.Update(Close(shared.file));
  if (progress.stop) return absl::CancelledError("interrupted");
  RETURN_IF_ERROR(status);

  Measurement measurement = {.elapsed = Clock::now() - began};
  for (const auto& worker : workers) measurement.latencies.Merge(worker->latencies());
  return measurement;
}

}  // namespace redfs::bench
