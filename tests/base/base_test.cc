#include <map>
#include <random>

#include "base/buffer.h"
#include "base/checksum.h"
#include "base/sync.h"
#include "base/threads.h"
#include "tests/support/support.h"

namespace redfs::testing {
namespace {

using std::chrono::milliseconds;

Task<int> One() { co_return 1; }

Task<int> SumOfOnes(int count) {
  int sum = 0;
  for (int i = 0; i < count; ++i) sum += co_await One();
  co_return sum;
}

TEST_CASE("a long loop of tasks that never suspend keeps the stack flat") {
  CHECK(Await(SumOfOnes(300'000)) == 300'000);
}

Task<> RecordUnderLock(Mutex& mutex, std::vector<int>& order, int id) {
  const Mutex::Guard guard = co_await mutex.Lock();
  order.push_back(id);
  co_await Yield();
  order.push_back(id);
}

TEST_CASE("a mutex is exclusive, and first come first served") {
  TestLoop();
  Mutex mutex;
  TaskScope scope;
  std::vector<int> order;
  for (int id = 0; id < 3; ++id) scope.Spawn(RecordUnderLock(mutex, order, id));
  Await(scope.Join());
  CHECK(order == std::vector{0, 0, 1, 1, 2, 2});
}

Task<> SleepInScope(TaskScope& scope, Duration delay, std::vector<bool>& results) {
  const bool slept = co_await scope.Sleep(delay);
  results.push_back(slept);
}

TEST_CASE("stopping a scope cuts its sleeps short") {
  TestLoop();
  TaskScope scope;
  std::vector<bool> results;
  scope.Spawn(SleepInScope(scope, std::chrono::hours(1), results));
  scope.Spawn(SleepInScope(scope, milliseconds(1), results));
  AwaitCondition([&] { return results.size() == 1; });
  Await(scope.Stop());
  CHECK(results == std::vector{true, false});
}

Task<std::thread::id> ThreadId() {
  co_await Yield();
  co_return std::this_thread::get_id();
}

TEST_CASE("tasks and blocking work run on other threads and come back") {
  const std::unique_ptr<LoopThread> thread = Must(LoopThread::Start("test"));
  CHECK(Await(RunOn(thread->loop(), ThreadId())) != std::this_thread::get_id());
  CHECK(Await(RunOn(TestLoop(), ThreadId())) == std::this_thread::get_id());
  WorkerPool workers("test", 2);
  std::thread::id worker = std::this_thread::get_id();
  Await(workers.Run([&] { worker = std::this_thread::get_id(); }));
  CHECK(worker != std::this_thread::get_id());
}

TEST_CASE("pool buffers are aligned, never overlap, and merge again when freed") {
  const auto pool = Must(BufferPool::Create(BufferPool::kMinBudgetBytes));
  std::mt19937 random(1);
  std::map<char*, Buffer> held;
  for (int i = 0; i < 5000; ++i) {
    const size_t size = 1 + (random() % (size_t{2} << (random() % 22)));
    const std::optional<Buffer> buffer = pool->TryAcquire(size, MemoryLevel::kReserve);
    if (!buffer) {
      held.erase(std::next(held.begin(), std::ssize(held) * (i % 7) / 7));
      continue;
    }
    REQUIRE(reinterpret_cast<uintptr_t>(buffer->data()) % kPageBytes == 0);
    const auto [entry, added] = held.emplace(buffer->data(), *buffer);
    REQUIRE(added);
    if (entry != held.begin()) {
      REQUIRE(std::prev(entry)->first + std::prev(entry)->second.size() <= entry->first);
    }
    if (std::next(entry) != held.end()) REQUIRE(entry->first + size <= std::next(entry)->first);
  }
  held.clear();
  CHECK(pool->used_bytes() == 0);
  BufferList largest;
  while (auto buffer = pool->TryAcquire(BufferPool::kMaxBufferBytes, MemoryLevel::kReserve)) {
    largest.push_back(*buffer);
  }
  CHECK(TotalSize(largest) == pool->budget_bytes());
}

TEST_CASE("a full level waits and asks for memory back, while higher levels are served") {
  TestLoop();
  const auto pool = Must(BufferPool::Create(BufferPool::kMinBudgetBytes));
  BufferList held;
  while (auto buffer = pool->TryAcquire(kMiB, MemoryLevel::kRequest)) held.push_back(*buffer);
  CHECK(held.size() == 44);
  CHECK_FALSE(pool->TryAcquire(kPageBytes, MemoryLevel::kSpeculative));
  CHECK(pool->TryAcquire(kMiB, MemoryLevel::kStaging));

  int calls = 0;
  const std::shared_ptr<void> token = pool->OnPressure([&] {
    if (++calls == 3) held.pop_back();
  });
  CHECK(Await(pool->Acquire(kMiB, MemoryLevel::kRequest)).size() == kMiB);
  CHECK(calls >= 3);
}

Task<> AcquireInto(BufferPool& pool, size_t size, Buffer& result) {
  result = co_await pool.Acquire(size, MemoryLevel::kReserve);
}

TEST_CASE("in a fragmented pool, small reserve requests pass a large one") {
  TestLoop();
  const auto pool = Must(BufferPool::Create(BufferPool::kMinBudgetBytes));
  BufferList held;
  while (auto buffer = pool->TryAcquire(kMiB, MemoryLevel::kReserve)) held.push_back(*buffer);
  for (size_t i = 0; i < held.size(); i += 2) held[i] = {};
  Buffer large;
  Spawn(AcquireInto(*pool, 2 * kMiB, large));
  CHECK(Await(pool->Acquire(kMiB, MemoryLevel::kReserve)).size() == kMiB);
  CHECK(large.empty());
  held.clear();
  AwaitCondition([&] { return !large.empty(); });
}

TEST_CASE("the checksum is CRC32C, and can be carried on") {
  CHECK(~ExtendCrc32c(UINT32_MAX, "123456789") == 0xE3069283);
  const std::string bytes = RandomBytes(5000, 1);
  for (const size_t cut : {0, 1, 15, 255, 256, 4096}) {
    CHECK(ExtendCrc32c(ExtendCrc32c(7, bytes.substr(0, cut)), bytes.substr(cut)) ==
          ExtendCrc32c(7, bytes));
  }
}

TEST_CASE("an errno survives annotation, and never looks like a lost connection") {
  const absl::Status status = Annotate(ErrnoError(EAGAIN, "lock"), "file");
  CHECK(ErrnoOf(status) == EAGAIN);
  CHECK(fmt::format("{}", status) == "file: lock: Resource temporarily unavailable");
  CHECK_FALSE(absl::IsUnavailable(status));
  CHECK(ErrnoOf(absl::NotFoundError("shard")) == EIO);
}

}  // namespace
}  // namespace redfs::testing
