// The slice readers, over a file in memory whose fetches the test can hold and fail.
#include "readahead/readahead.h"

#include <random>

#include "tests/client/cluster.h"

namespace redfs::testing {
namespace {

struct MemoryFile {
  MemoryFile() = default;
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;
  ~MemoryFile() {
    Release();
    Await(readahead.Stop());
    CHECK(pool->used_bytes() == 0);
  }

  Task<absl::Status> Fetch(uint64_t offset, std::span<char> memory) {
    ++fetches;
    fetched_bytes += memory.size();
    content.copy(memory.data(), memory.size(), offset);
    co_await Yield();
    while (holding) co_await released.Wait();
    if (outages > 0 && outages-- > 0) co_return absl::UnavailableError("outage");
    if (bad.Overlaps({offset, offset + memory.size()})) co_return absl::DataLossError("bad");
    co_return absl::OkStatus();
  }

  void Release() {
    holding = false;
    released.NotifyAll();
  }

  Task<> ReadTo(uint64_t offset, size_t size, std::optional<absl::StatusOr<std::string>>& result) {
    const ByteRange range{offset, offset + size};
    const absl::StatusOr<BufferList> views = co_await readahead.Read(range, content.size());
    std::string bytes;
    for (const Buffer& view : views.value_or(BufferList())) bytes += view.view();
    result = views.ok() ? absl::StatusOr<std::string>(bytes) : views.status();
  }

  absl::StatusOr<std::string> TryRead(uint64_t offset, size_t size) {
    std::optional<absl::StatusOr<std::string>> result;
    Await(ReadTo(offset, size, result));
    return result.value_or(absl::UnknownError("unfinished"));
  }

  void Verify(uint64_t offset, size_t size) {
    RequireSame(Must(TryRead(offset, size)), std::string_view(content).substr(offset, size));
  }

  Loop& loop = TestLoop();
  std::string content = RandomBytes(48 * kMiB, 1);
  std::unique_ptr<BufferPool> pool = Must(BufferPool::Create(256 * kMiB));
  Readahead readahead{*pool, std::chrono::minutes(1),
                      [this](uint64_t offset, std::span<char> to) { return Fetch(offset, to); }};
  uint64_t fetches = 0;
  uint64_t fetched_bytes = 0;
  int outages = 0;
  ByteRange bad;
  bool holding = false;
  Condition released;
};

TEST_CASE_METHOD(MemoryFile, "interleaved streams each fetch their bytes once, in large slices") {
  constexpr uint64_t kStep = 64 * kKiB;
  const uint64_t half = content.size() / 2;
  for (uint64_t offset = 0; offset < half; offset += kStep) {
    Verify(offset, kStep);
    Verify(half + offset, kStep);
  }
  // The first stream's window runs on into the second's half.
  CHECK(fetched_bytes <= content.size() + Streams::kMaxWindow + Readahead::kSliceBytes);
  CHECK(fetches < 100);
}

TEST_CASE_METHOD(MemoryFile, "a stream survives reordered requests") {
  constexpr uint64_t kStep = 128 * kKiB;
  for (uint64_t i = 0; i < content.size() / kStep; ++i) Verify((i < 4 ? i : i ^ 3) * kStep, kStep);
  CHECK(fetched_bytes == content.size());
  CHECK(fetches < 70);
}

TEST_CASE_METHOD(MemoryFile, "a read near the end fetches the whole footer once") {
  Verify(content.size() - 22, 22);
  CHECK(fetched_bytes == Readahead::kFooterBytes);
  Verify(content.size() - 30'000, 9000);
  CHECK(fetches == 1);
}

TEST_CASE_METHOD(MemoryFile, "a write during a fetch is seen by the reads that come after it") {
  holding = true;
  const std::string old_bytes = content.substr(kMiB, 10);
  std::optional<absl::StatusOr<std::string>> before;
  std::optional<absl::StatusOr<std::string>> after;
  Spawn(ReadTo(kMiB, 10, before));
  content.replace(kMiB, 10, "0123456789");
  readahead.Invalidate({kMiB, kMiB + 10});
  Spawn(ReadTo(kMiB, 10, after));
  Release();
  AwaitCondition([&] { return before && after; });
  CHECK(before == absl::StatusOr<std::string>(old_bytes));
  CHECK(after == absl::StatusOr<std::string>("0123456789"));
  CHECK(fetches == 2);
}

TEST_CASE_METHOD(MemoryFile, "a failed prefetch fails only the reads that need its bytes") {
  bad = {5 * kMiB, (5 * kMiB) + 1};
  for (uint64_t i = 0; i < 5; ++i) Verify(i * kMiB, kMiB);
  CHECK(absl::IsDataLoss(TryRead(5 * kMiB, kMiB).status()));
  Verify(6 * kMiB, kMiB);
}

TEST_CASE_METHOD(MemoryFile, "an outage is waited out") {
  outages = 3;
  Verify(kMiB, 100);
  CHECK(fetches == 4);
}

TEST_CASE_METHOD(MemoryFile, "with no memory to spare, a stream is read without prefetching") {
  BufferList hoard;
  while (auto buffer = pool->TryAcquire(kPageBytes * 4, MemoryLevel::kSpeculative)) {
    hoard.push_back(*buffer);
  }
  for (uint64_t i = 0; i < 8; ++i) Verify(i * kMiB, kMiB);
  CHECK(fetched_bytes == 8 * kMiB);
}

TEST_CASE_METHOD(MemoryFile, "random streams, writes and reclaims never yield stale bytes") {
  std::mt19937_64 random(7);
  std::array<uint64_t, 3> cursors{};
  for (int step = 0; step < 3000; ++step) {
    uint64_t& cursor = cursors.at(random() % cursors.size());
    const size_t size = 1 + (random() % (size_t{1} << (random() % 19)));
    if (random() % 50 == 0 || cursor + kMiB > content.size()) {
      cursor = random() % (content.size() - kMiB);
    }
    if (random() % 5 == 0) {
      const uint64_t offset = cursor + (random() % (256 * kKiB));
      content.replace(offset, size, RandomBytes(size, random()));
      readahead.Invalidate({offset, offset + size});
    }
    if (random() % 100 == 0) readahead.Reclaim();
    Verify(cursor, size);
    cursor += size;
    REQUIRE(readahead.slice_count() <= Readahead::kMaxSlices);
  }
}

}  // namespace
}  // namespace redfs::testing
