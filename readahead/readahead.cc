#include "readahead/readahead.h"

#include <algorithm>

#include "base/metrics.h"

namespace redfs {
namespace {

Counter prefetched_bytes("readahead_prefetched_bytes_total");
Counter hits("readahead_hits_total");  // Reads that had nothing more to fetch.
Counter misses("readahead_misses_total");
Counter wasted_bytes("readahead_wasted_bytes_total");

constexpr Duration kIdleLimit = std::chrono::seconds(30);

uint64_t FooterStart(uint64_t file_size) {
  return RoundDown(file_size - std::min(file_size, Readahead::kFooterBytes), kPageBytes);
}

}  // namespace

Readahead::Readahead(BufferPool& pool, Duration io_timeout, Fetch fetch)
    : pool_(pool), io_timeout_(io_timeout), fetch_(std::move(fetch)) {}

Task<> Readahead::Stop() {
  idle_timer_.Cancel();
  Reclaim();
  co_await scope_.Stop();
  Reclaim();
}

Task<absl::StatusOr<BufferList>> Readahead::Read(ByteRange range, uint64_t file_size) {
  ByteRange cover{RoundDown(range.from, kPageBytes),
                  std::min(RoundUp(range.to, kPageBytes), file_size)};
  if (range.from + kFooterBytes >= file_size && !Gaps(cover).empty()) {
    cover = {FooterStart(file_size), file_size};
  }

  // One buffer backs all the gaps, and is taken before any slice is: a read never holds memory
  // while it waits for more.
  Buffer backing;
  std::vector<ByteRange> gaps = Gaps(cover);
  if (!gaps.empty()) {
    backing = co_await pool_.Acquire(cover.to - cover.from, MemoryLevel::kRequest);
    gaps = Gaps(cover);
  }
  if (scope_.stopping()) co_return absl::CancelledError("the file has been closed");
  (gaps.empty() ? hits : misses).Add();
  std::vector<SlicePtr> added;
  added.reserve(gaps.size());
  for (const ByteRange& gap : gaps) {
    added.push_back(
        AddSlice(gap, backing.Slice(gap.from - cover.from, gap.to - gap.from), file_size));
  }
  backing = {};
  const ByteRange window = streams_.Observe(range);

  PendingRead read;
  for (const SlicePtr& slice : Overlapping(range)) {
    const ByteRange part{std::max(range.from, slice->range.from),
                         std::min(range.to, slice->range.to)};
    read.views.emplace_back();
    if (slice->state == State::kReady) {
      read.views.back() = Deliver(*slice, part);
      DropIfSpent(slice);
    } else {
      ++read.missing;
      slice->waiters.push_back(
          {&read, read.views.size() - 1, part, slice->state == State::kRefresh});
    }
  }
  for (SlicePtr& slice : added) scope_.Spawn(Run(std::move(slice)));
  if (!window.empty()) Prefetch(window, file_size);

  while (read.missing > 0) co_await read.complete.Wait();
  CO_RETURN_IF_ERROR(read.status);
  co_return std::move(read.views);
}

std::vector<Readahead::SlicePtr> Readahead::Overlapping(ByteRange range) const {
  std::vector<SlicePtr> found;
  for (auto entry = slices_.upper_bound(range.from);
       entry != slices_.end() && entry->second->range.from < range.to; ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

std::vector<ByteRange> Readahead::Gaps(ByteRange range) const {
  std::vector<ByteRange> gaps;
  for (auto entry = slices_.upper_bound(range.from);
       entry != slices_.end() && entry->second->range.from < range.to; ++entry) {
    const ByteRange& next = entry->second->range;
    if (next.from > range.from) gaps.push_back({range.from, next.from});
    range.from = next.to;
  }
  if (!range.empty()) gaps.push_back(range);
  return gaps;
}

Readahead::SlicePtr Readahead::AddSlice(ByteRange range, Buffer bytes, uint64_t file_size) {
  auto slice = std::make_shared<Slice>(Slice{.range = range,
                                             .bytes = std::move(bytes),
                                             .in_footer = range.from >= FooterStart(file_size),
                                             .last_used = Loop::Current().now()});
  slices_.emplace(range.to, slice);
  if (!idle_timer_.is_set()) idle_timer_.Set(kIdleLimit, [this] { DropIdle(); });
  return slice;
}

void Readahead::Prefetch(ByteRange window, uint64_t file_size) {
  // Slices end on multiples of their size, so they follow stripes and never cross a block.
  const uint64_t step = std::min(kSliceBytes, window.to - window.from);
  const std::vector<ByteRange> gaps =
      Gaps({window.from, std::min(RoundUp(window.to, step), file_size)});
  if (gaps.empty()) return;
  DropUnless([this](const Slice& slice) { return streams_.Needs(slice.range); });
  for (ByteRange gap : gaps) {
    while (!gap.empty()) {
      const ByteRange range{gap.from, std::min(gap.to, RoundDown(gap.from, step) + step)};
      std::optional<Buffer> bytes;
      if (slices_.size() < kMaxSlices) {
        bytes = pool_.TryAcquire(range.to - range.from, MemoryLevel::kSpeculative);
      }
      if (!bytes) {
        streams_.Shrink();
        return;
      }
      prefetched_bytes.Add(bytes->size());
      const SlicePtr slice = AddSlice(range, *std::move(bytes), file_size);
      slice->prefetched = true;
      scope_.Spawn(Run(slice));
      gap.from = range.to;
    }
  }
}

Task<> Readahead::Run(SlicePtr slice) {
  Backoff backoff(io_timeout_);
  while (slice->state == State::kNew) {
    slice->state = State::kBusy;
    for (Waiter& waiter : slice->waiters) waiter.needs_refresh = false;
    absl::Status status = co_await fetch_(slice->range.from, slice->bytes.span());
    if (absl::IsUnavailable(status) && !slice->waiters.empty() && !scope_.stopping()) {
      slice->state = State::kNew;
      const bool again = co_await backoff.Pause();
      if (again) continue;
    }
    Finish(slice, status);
    if (slice->state == State::kNew) {
      // Earlier readers may still be looking at the stale bytes.
      slice->bytes = {};
      slice->bytes =
          co_await pool_.Acquire(slice->range.to - slice->range.from, MemoryLevel::kStaging);
    }
  }
}

// A stale result still serves the reads that came before it went stale, which overlapped the write
// in time. Otherwise a busy writer could starve them.
void Readahead::Finish(const SlicePtr& slice, const absl::Status& status) {
  std::erase_if(slice->waiters, [&](const Waiter& waiter) {
    if (status.ok() && waiter.needs_refresh) return false;
    if (status.ok()) waiter.read->views[waiter.index] = Deliver(*slice, waiter.range);
    waiter.read->status.Update(status);
    if (--waiter.read->missing == 0) waiter.read->complete.NotifyAll();
    return true;
  });
  if (slice->state == State::kBreak) {
    slice->state = State::kInvalid;
  } else if (!slice->waiters.empty()) {
    slice->state = State::kNew;
  } else {
    const bool good = status.ok() && slice->state == State::kBusy;
    slice->state = State::kReady;
    if (good) {
      DropIfSpent(slice);
    } else {
      Drop(slice);
    }
  }
}

Buffer Readahead::Deliver(Slice& slice, ByteRange range) {
  slice.delivered_bytes += range.to - range.from;
  slice.last_used = Loop::Current().now();
  return slice.bytes.Slice(range.from - slice.range.from, range.to - range.from);
}

void Readahead::DropIfSpent(const SlicePtr& slice) {
  const bool consumed = slice->delivered_bytes >= slice->bytes.size();
  const bool wanted = slice->prefetched || streams_.Needs(slice->range);
  const bool keep = slice->in_footer || (wanted && !consumed);
  if (!keep || slices_.size() > kMaxSlices) Drop(slice);
}

// REQUIRES: no read waits for the slice.
void Readahead::Drop(const SlicePtr& slice) {
  const uint64_t size = slice->range.to - slice->range.from;
  if (slice->prefetched) wasted_bytes.Add(size - std::min(size, slice->delivered_bytes));
  const bool in_flight = slice->state == State::kBusy || slice->state == State::kRefresh;
  slice->state = in_flight ? State::kBreak : State::kInvalid;
  slices_.erase(slice->range.to);
}

void Readahead::DropUnless(const std::function<bool(const Slice&)>& keep) {
  bool wasted = false;
  for (auto entry = slices_.begin(); entry != slices_.end();) {
    const Slice& slice = *(entry++)->second;
    if (!slice.waiters.empty() || keep(slice)) continue;
    wasted = wasted || (slice.prefetched && slice.delivered_bytes == 0);
    Drop(SlicePtr(slices_.at(slice.range.to)));
  }
  if (wasted) streams_.Shrink();
}

void Readahead::Invalidate(ByteRange range) {
  for (const SlicePtr& slice : Overlapping(range)) {
    if (slice->waiters.empty()) {
      Drop(slice);
    } else if (slice->state == State::kBusy) {
      slice->state = State::kRefresh;
    }
  }
}

void Readahead::Reclaim() {
  DropUnless([](const Slice& /*slice*/) { return false; });
}

void Readahead::DropIdle() {
  const Instant now = Loop::Current().now();
  DropUnless([now](const Slice& slice) { return now - slice.last_used < kIdleLimit; });
  if (!slices_.empty()) idle_timer_.Set(kIdleLimit / 4, [this] { DropIdle(); });
}

}  // namespace redfs
