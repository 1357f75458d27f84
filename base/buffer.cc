#include "base/buffer.h"

#include <sys/mman.h>

#include <array>
#include <bit>
#include <deque>
#include <list>
#include <mutex>

#include "base/buddy_allocator.h"
#include "base/loop.h"
#include "base/memory_region.h"
#include "base/metrics.h"
#include "base/threads.h"

// AddressSanitizer is told which parts of the pool are free.
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, size)
#define ASAN_UNPOISON_MEMORY_REGION(data, size)
#endif

namespace redfs {
namespace {

Counter memory_waits("memory_waits_total");
Counter copied_bytes("client_copied_bytes_total");

constexpr std::array<size_t, 4> kPercentAtLevel = {50, 70, 85, 100};
constexpr auto kReserveLevel = static_cast<size_t>(MemoryLevel::kReserve);
constexpr Duration kPressurePeriod = std::chrono::milliseconds(10);
constexpr size_t kMaxBudgetBytes = 1024 * kGiB;

static_assert(BuddyAllocator::Pages(BuddyAllocator::kMaxOrder) * kPageBytes ==
              BufferPool::kMaxBufferBytes);

uint32_t OrderOf(size_t size) { return std::bit_width(DivideUp(size, kPageBytes) - 1); }
size_t BytesOf(uint32_t order) { return kPageBytes << order; }

}  // namespace

Buffer Buffer::CopyOf(std::string_view bytes) {
  auto copy = std::make_shared<std::string>(bytes);
  return {std::shared_ptr<char>(copy, copy->data()), bytes.size()};
}

size_t TotalSize(const BufferList& buffers) {
  size_t total = 0;
  for (const Buffer& buffer : buffers) total += buffer.size();
  return total;
}

void CopyPayload(std::string_view from, char* to) { copied_bytes.Add(from.copy(to, from.size())); }

// The memory and its queues. Every buffer keeps it alive.
class BufferPool::Arena : public std::enable_shared_from_this<Arena> {
 public:
  struct Waiter {
    size_t size = 0;
    Buffer granted;
    std::function<void()> resume;
  };

  Arena(char* memory, size_t bytes) : memory_(memory), bytes_(bytes), pages_(bytes / kPageBytes) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() {
    ASAN_UNPOISON_MEMORY_REGION(memory_, touched_bytes_);
    region_.reset();
    munmap(memory_, bytes_);
  }

  absl::Status AddRegion() {
    ASSIGN_OR_RETURN(region_, MemoryRegion::Add({memory_, bytes_}));
    return absl::OkStatus();
  }

  char* memory() const { return memory_; }
  size_t bytes() const { return bytes_; }
  size_t used_bytes() const { return used_bytes_.load(std::memory_order_relaxed); }

  std::optional<Buffer> TryTake(size_t size, MemoryLevel level) {
    REDFS_CHECK(size > 0 && size <= kMaxBufferBytes);
    const std::lock_guard lock(mutex_);
    const auto index = static_cast<size_t>(level);
    if (index != kReserveLevel && !waiters_[index].empty()) return std::nullopt;
    return Take(size, index);
  }

  void Enqueue(Waiter& waiter, MemoryLevel level) {
    const std::lock_guard lock(mutex_);
    waiters_[static_cast<size_t>(level)].push_back(&waiter);
    ServeWaiters();
  }

  // Calls the reclaimers now, and again for as long as `timer` lives.
  void KeepPressing(Timer& timer) {
    timer.Set(kPressurePeriod, [this, &timer] { KeepPressing(timer); });
    const std::lock_guard lock(mutex_);
    const Instant now = Clock::now();
    if (now - last_pressed_ < kPressurePeriod / 2) return;
    last_pressed_ = now;
    for (const Reclaimer& reclaimer : reclaimers_) {
      reclaimer.loop->Post([action = std::weak_ptr(reclaimer.action)] {
        if (const auto alive = action.lock()) (*alive)();
      });
    }
  }

  std::shared_ptr<void> AddReclaimer(std::function<void()> action) {
    const std::lock_guard lock(mutex_);
    reclaimers_.push_front(
        {&Loop::Current(), std::make_shared<std::function<void()>>(std::move(action))});
    return {this, [self = shared_from_this(), entry = reclaimers_.begin()](void* /*unused*/) {
              const std::lock_guard erasing(self->mutex_);
              self->reclaimers_.erase(entry);
            }};
  }

 private:
  struct Reclaimer {
    Loop* loop;
    std::shared_ptr<std::function<void()>> action;
  };

  std::optional<Buffer> Take(size_t size, size_t level) {
    const uint32_t order = OrderOf(size);
    if (used_bytes() + BytesOf(order) > bytes_ * kPercentAtLevel[level] / 100) return std::nullopt;
    const std::optional<uint32_t> page = pages_.Allocate(order);
    if (!page) return std::nullopt;
    used_bytes_.store(used_bytes() + BytesOf(order), std::memory_order_relaxed);
    touched_bytes_ = std::max(touched_bytes_, (*page * kPageBytes) + BytesOf(order));
    char* data = memory_ + (*page * kPageBytes);
    ASAN_UNPOISON_MEMORY_REGION(data, RoundUp(size, kPageBytes));
    auto give_back = [self = shared_from_this(), order](char* run) { self->GiveBack(run, order); };
    return Buffer(std::shared_ptr<char>(data, std::move(give_back)), size);
  }

  void GiveBack(const char* data, uint32_t order) {
    ASAN_POISON_MEMORY_REGION(data, BytesOf(order));
    const std::lock_guard lock(mutex_);
    pages_.Free((data - memory_) / kPageBytes, order);
    used_bytes_.store(used_bytes() - BytesOf(order), std::memory_order_relaxed);
    ServeWaiters();
  }

  // In the reserve, small requests pass a large one, whose room they may be about to free.
  void ServeWaiters() {
    for (size_t level = waiters_.size(); level-- > 0;) {
      std::deque<Waiter*>& queue = waiters_[level];
      for (auto waiter = queue.begin(); waiter != queue.end();) {
        if (std::optional<Buffer> buffer = Take((*waiter)->size, level)) {
          (*waiter)->granted = *std::move(buffer);
          std::exchange((*waiter)->resume, nullptr)();
          waiter = queue.erase(waiter);
        } else if (level == kReserveLevel) {
          ++waiter;
        } else {
          break;
        }
      }
    }
  }

  char* const memory_;
  const size_t bytes_;
  std::unique_ptr<MemoryRegion> region_;

  std::mutex mutex_;
  BuddyAllocator pages_;
  std::atomic<size_t> used_bytes_ = 0;  // Written under the lock.
  size_t touched_bytes_ = 0;
  std::array<std::deque<Waiter*>, kPercentAtLevel.size()> waiters_;
  std::list<Reclaimer> reclaimers_;
  Instant last_pressed_;
};

absl::StatusOr<std::unique_ptr<BufferPool>> BufferPool::Create(size_t budget_bytes) {
  if (budget_bytes < kMinBudgetBytes || budget_bytes > kMaxBudgetBytes) {
    return absl::InvalidArgumentError(
        fmt::format("a buffer budget of {} MiB is out of range: give from {} MiB to {} GiB",
                    budget_bytes / kMiB, kMinBudgetBytes / kMiB, kMaxBudgetBytes / kGiB));
  }
  const size_t bytes = RoundDown(budget_bytes, kMaxBufferBytes);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return ErrnoError(errno, "cannot map the memory budget; lower it");
  // Huge pages make pinning for direct IO cheaper, and its requests less scattered.
  madvise(memory, bytes, MADV_HUGEPAGE);
  // File contents stay out of core dumps and of child processes.
  madvise(memory, bytes, MADV_DONTDUMP);
  madvise(memory, bytes, MADV_DONTFORK);
  auto arena = std::make_shared<Arena>(static_cast<char*>(memory), bytes);
  RETURN_IF_ERROR(arena->AddRegion());
  return std::unique_ptr<BufferPool>(new BufferPool(std::move(arena)));
}

BufferPool::BufferPool(std::shared_ptr<Arena> arena) : arena_(std::move(arena)) {}

BufferPool::~BufferPool() = default;

Task<Buffer> BufferPool::Acquire(size_t size, MemoryLevel level) {
  if (std::optional<Buffer> buffer = TryAcquire(size, level)) co_return *std::move(buffer);
  memory_waits.Add();
  Arena::Waiter waiter{.size = size};
  Timer pressure;
  arena_->KeepPressing(pressure);
  std::function<void(std::function<void()>)> enqueue = [&](std::function<void()> resume) {
    waiter.resume = std::move(resume);
    arena_->Enqueue(waiter, level);
  };
  co_await AwaitCallback(std::move(enqueue));
  co_return std::move(waiter.granted);
}

std::optional<Buffer> BufferPool::TryAcquire(size_t size, MemoryLevel level) {
  return arena_->TryTake(size, level);
}

std::shared_ptr<void> BufferPool::OnPressure(std::function<void()> reclaim) {
  return arena_->AddReclaimer(std::move(reclaim));
}

std::span<char> BufferPool::RegionToPin() {
  pinned_ = true;
  return {arena_->memory(), arena_->bytes()};
}

bool BufferPool::pinned() const { return pinned_ || MemoryRegion::AllPinned(); }

size_t BufferPool::budget_bytes() const { return arena_->bytes(); }

size_t BufferPool::used_bytes() const { return arena_->used_bytes(); }

}  // namespace redfs
