// The slice readers of one open file: what has been fetched, or is being, ahead of its readers.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/sync.h"
#include "readahead/streams.h"

namespace redfs {

// Belongs to the loop that first uses it.
class Readahead {
 public:
  // Fills the memory with the file's bytes at the offset. Unavailable is worth another attempt.
  using Fetch = std::function<Task<absl::Status>(uint64_t, std::span<char>)>;

  // A read within this many bytes of the end fetches them all: footers and zip directories.
  static constexpr uint64_t kFooterBytes = 32 * kKiB;
  static constexpr uint64_t kSliceBytes = 1 * kMiB;
  static constexpr size_t kMaxSlices = 128;

  Readahead(BufferPool& pool, Duration io_timeout, Fetch fetch);

  // Drops everything and waits for the fetches in flight. Must be awaited before destruction.
  Task<> Stop();

  // Returns views that cover `range`, no older than the last Invalidate() before the call.
  // REQUIRES: the range is not empty, and ends at `file_size` or before.
  Task<absl::StatusOr<BufferList>> Read(ByteRange range, uint64_t file_size);

  // The file's bytes in `range` have changed.
  void Invalidate(ByteRange range);

  // Drops the slices that no read waits for, and shrinks the windows.
  void Reclaim();

  size_t slice_count() const { return slices_.size(); }

 private:
  enum class State : uint8_t {
    kNew,      // Waits to run, or to retry.
    kBusy,     // Being fetched.
    kRefresh,  // Being fetched, but the result will be stale.
    kBreak,    // Being fetched, and nobody wants it.
    kReady,    // Holds its bytes.
    kInvalid,  // Freed when its last reference goes.
  };

  struct PendingRead {
    BufferList views;
    size_t missing = 0;
    absl::Status status;
    Condition complete;
  };

  // A read that waits for `range` of a slice, to put it in views[index].
  struct Waiter {
    PendingRead* read = nullptr;
    size_t index = 0;
    ByteRange range;
    bool needs_refresh = false;  // It came after the fetch in flight went stale.
  };

  struct Slice {
    ByteRange range;
    Buffer bytes;
    State state = State::kNew;
    bool prefetched = false;
    bool in_footer = false;
    uint64_t delivered_bytes = 0;
    Instant last_used;
    std::vector<Waiter> waiters;
  };
  using SlicePtr = std::shared_ptr<Slice>;

  std::vector<SlicePtr> Overlapping(ByteRange range) const;
  std::vector<ByteRange> Gaps(ByteRange range) const;
  SlicePtr AddSlice(ByteRange range, Buffer bytes, uint64_t file_size);
  void Prefetch(ByteRange window, uint64_t file_size);
  Task<> Run(SlicePtr slice);
  void Finish(const SlicePtr& slice, const absl::Status& status);
  static Buffer Deliver(Slice& slice, ByteRange range);
  void DropIfSpent(const SlicePtr& slice);
  void Drop(const SlicePtr& slice);
  void DropUnless(const std::function<bool(const Slice&)>& keep);
  void DropIdle();

  BufferPool& pool_;
  const Duration io_timeout_;
  const Fetch fetch_;

  Streams streams_;
  std::map<uint64_t, SlicePtr> slices_;  // By the end of their ranges, which do not overlap.
  Timer idle_timer_;
  TaskScope scope_;
};

}  // namespace redfs
