// Shared views of memory, and the budgeted pool that they come from.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/check.h"
#include "base/status.h"
#include "base/task.h"
#include "base/units.h"

namespace redfs {

// A range of bytes that keeps its memory alive. Copies share the bytes, on any thread.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::shared_ptr<char> data, size_t size) : data_(std::move(data)), size_(size) {}

  // A copy on the heap, outside every budget: for a few KiB, and for tests.
  static Buffer CopyOf(std::string_view bytes);

  char* data() const { return data_.get(); }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  std::span<char> span() const { return {data(), size_}; }
  std::string_view view() const { return {data(), size_}; }

  // Whether no other Buffer shares this memory.
  bool unique() const { return data_.use_count() == 1; }

  Buffer Slice(size_t offset, size_t size) const {
    REDFS_CHECK(offset <= size_ && size <= size_ - offset);
    return {std::shared_ptr<char>(data_, data() + offset), size};
  }
  Buffer From(size_t offset) const { return Slice(offset, size_ - offset); }

  // Grows over `next`, and returns true, if that starts where this ends in the same allocation.
  bool Absorb(const Buffer& next) {
    const bool same_owner = !data_.owner_before(next.data_) && !next.data_.owner_before(data_);
    if (!same_owner || data() + size_ != next.data()) return false;
    size_ += next.size_;
    return true;
  }

 private:
  std::shared_ptr<char> data_;
  size_t size_ = 0;
};

using BufferList = std::vector<Buffer>;

size_t TotalSize(const BufferList& buffers);

// memcpy for file bytes in a client, which counts them in "client_copied_bytes_total".
void CopyPayload(std::string_view from, char* to);

// How full the pool may be for an allocation to succeed. Whoever holds memory at one level may
// wait only for a higher one, so a full pool slows its users down but cannot deadlock them.
enum class MemoryLevel : uint8_t {
  kSpeculative,  // Up to 50%: readahead.
  kRequest,      // Up to 70%: the bytes of a newly admitted read or write.
  kStaging,      // Up to 85%: what an admitted request needs to go on, such as a pending tail.
  kReserve,      // All of it: parity and rebuilding, which end without asking for more.
};

// Page-aligned, uninitialised buffers out of one fixed region, which is the budget. A buffer takes
// up its size rounded up to a power of two. Thread-safe; buffers may outlive the pool.
class BufferPool {
 public:
  static constexpr size_t kMaxBufferBytes = 8 * kMiB;
  static constexpr size_t kMinBudgetBytes = 64 * kMiB;

  // Returns InvalidArgument for a budget under kMinBudgetBytes.
  static absl::StatusOr<std::unique_ptr<BufferPool>> Create(size_t budget_bytes);
  ~BufferPool();

  // Waits, first come first served within a level, until there is room.
  // REQUIRES: 0 < size <= kMaxBufferBytes.
  Task<Buffer> Acquire(size_t size, MemoryLevel level);
  std::optional<Buffer> TryAcquire(size_t size, MemoryLevel level);

  // Has `reclaim` called on the current loop, again and again while somebody waits for memory,
  // for as long as the returned token lives. Drop the token on that loop.
  [[nodiscard]] std::shared_ptr<void> OnPressure(std::function<void()> reclaim);

  // All of the pool's memory, for registering with the kernel. From then on pinned() holds, and no
  // page may be replaced, as MADV_DONTNEED does.
  std::span<char> RegionToPin();
  bool pinned() const;

  size_t budget_bytes() const;
  size_t used_bytes() const;

 private:
  class Arena;

  explicit BufferPool(std::shared_ptr<Arena> arena);

  std::shared_ptr<Arena> arena_;
  std::atomic<bool> pinned_ = false;
};

}  // namespace redfs
