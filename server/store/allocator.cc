#include "server/store/allocator.h"

#include <algorithm>

namespace redfs::store {
namespace {

// Beyond this, the windows that were used longest ago are closed.
constexpr size_t kMaxWindows = 256;

// A shard that starts with less is most likely a small file's, and complete.
constexpr uint64_t kMinStreamPages = 64 * kKiB / kPageBytes;

// The length of a full group's shards. No window reaches across a multiple of it.
constexpr uint64_t kFullShardPages = 16 * kMiB / kPageBytes;

// How many pages to keep after a shard that has grown to `pages_after`.
uint64_t WindowPages(uint64_t pages_before, uint64_t pages_after) {
  if (pages_before == 0 && pages_after < kMinStreamPages) return 0;
  return std::min(4 * pages_after, RoundUp(pages_after, kFullShardPages)) - pages_after;
}

Extent Prefix(Extent extent, uint64_t pages) {
  return {extent.first, std::min(extent.pages, pages)};
}

Extent Take(ExtentSet& set, Extent extent) {
  REDFS_CHECK(set.Remove(extent));
  return extent;
}

}  // namespace

void ExtentSet::Add(Extent extent) {
  if (extent.pages == 0) return;
  if (const auto next = by_first_.lower_bound(extent.first); next != by_first_.end()) {
    const Extent after{next->first, next->second};
    REDFS_CHECK(extent.end() <= after.first);
    if (extent.end() == after.first) {
      Erase(after);
      extent.pages += after.pages;
    }
  }
  if (auto previous = by_first_.lower_bound(extent.first); previous != by_first_.begin()) {
    --previous;
    const Extent before{previous->first, previous->second};
    REDFS_CHECK(before.end() <= extent.first);
    if (before.end() == extent.first) {
      Erase(before);
      extent = {before.first, before.pages + extent.pages};
    }
  }
  Insert(extent);
}

bool ExtentSet::Remove(Extent extent) {
  if (extent.pages == 0) return true;
  auto found = by_first_.upper_bound(extent.first);
  if (found == by_first_.begin()) return false;
  --found;
  const Extent run{found->first, found->second};
  if (extent.first >= run.end() || extent.pages > run.end() - extent.first) return false;
  Erase(run);
  Insert({run.first, extent.first - run.first});
  Insert({extent.end(), run.end() - extent.end()});
  return true;
}

Extent ExtentSet::Lowest() const {
  if (by_first_.empty()) return {};
  return {by_first_.begin()->first, by_first_.begin()->second};
}

Extent ExtentSet::Largest() const {
  if (by_length_.empty()) return {};
  return {by_length_.rbegin()->second, by_length_.rbegin()->first};
}

Extent ExtentSet::BestFit(uint64_t pages) const {
  const auto fit = by_length_.lower_bound({pages, 0});
  return fit == by_length_.end() ? Largest() : Extent{fit->second, fit->first};
}

void ExtentSet::Insert(Extent run) {
  if (run.pages == 0) return;
  by_first_.emplace(run.first, run.pages);
  by_length_.emplace(run.pages, run.first);
  pages_ += run.pages;
}

void ExtentSet::Erase(Extent run) {
  by_first_.erase(run.first);
  by_length_.erase({run.pages, run.first});
  pages_ -= run.pages;
}

Allocator::Allocator(Extent data, uint64_t backed_end) {
  backed_end = std::clamp(backed_end, data.first, data.end());
  ready_.Add({data.first, backed_end - data.first});
  bare_.Add({backed_end, data.end() - backed_end});
}

bool Allocator::MarkUsed(Extent extent) {
  // A power cut can undo a file's growth and leave deferred pages beyond its end.
  const Extent bare = bare_.Lowest();
  if (bare.pages > 0 && extent.end() > bare.first && extent.end() <= bare.end()) {
    ready_.Add(TakeBare(extent.end() - bare.first));
  }
  if (!ready_.Remove(extent)) return false;
  used_pages_ += extent.pages;
  return true;
}

bool Allocator::HasRoom(ShardId shard, uint64_t pages) const {
  if (const auto window = windows_.find(shard); window != windows_.end()) {
    pages -= std::min(pages, window->second.extent.pages);
  }
  return ready_.pages() >= pages && ready_.Largest().pages >= std::min(pages, kLongRunPages);
}

std::optional<Extents> Allocator::Allocate(ShardId shard, uint64_t pages_before, uint64_t pages) {
  if (ready_.pages() + window_pages_ < pages) return std::nullopt;
  used_pages_ += pages;
  const uint64_t window_pages = WindowPages(pages_before, pages_before + pages);
  Extent run;
  if (const auto window = windows_.extract(shard)) run = window.mapped().extent;
  window_pages_ -= run.pages;
  if (run.pages + ready_.pages() < pages) CloseWindowsUsedBefore(uses_);

  Extents extents;
  while (pages > 0) {
    if (run.pages == 0) {
      run = Take(ready_, Prefix(ready_.BestFit(pages + window_pages), pages + window_pages));
    }
    const Extent taken = Prefix(run, pages);
    extents.push_back(taken);
    pages -= taken.pages;
    run = {taken.end(), run.pages - taken.pages};
  }
  period_min_ready_pages_ = std::min(period_min_ready_pages_, ready_.pages());
  KeepWindow(shard, run);
  return extents;
}

void Allocator::Free(Extent extent) {
  ready_.Add(extent);
  used_pages_ -= extent.pages;
}

void Allocator::KeepWindow(ShardId shard, Extent extent) {
  if (extent.pages == 0) return;
  if (windows_.size() >= kMaxWindows) CloseWindowsUsedBefore(uses_ - kMaxWindows / 2);
  windows_[shard] = {extent, uses_++};
  window_pages_ += extent.pages;
}

void Allocator::CloseWindow(ShardId shard) {
  if (const auto window = windows_.extract(shard)) {
    ready_.Add(window.mapped().extent);
    window_pages_ -= window.mapped().extent.pages;
  }
}

void Allocator::CloseWindowsUsedBefore(uint64_t use) {
  for (auto next = windows_.begin(); next != windows_.end();) {
    const auto window = next++;  // Erasing leaves the map's other iterators valid.
    if (window->second.last_use < use) CloseWindow(window->first);
  }
}

Extent Allocator::TakeBare(uint64_t pages) { return Take(bare_, Prefix(bare_.Lowest(), pages)); }

void Allocator::EndPeriod() {
  CloseWindowsUsedBefore(std::exchange(period_first_use_, uses_));
  surplus_pages_ = std::exchange(period_min_ready_pages_, ready_.pages());
}

Extent Allocator::TakeSurplus(uint64_t pages) {
  const Extent run = ready_.Largest();
  pages = std::min({pages, surplus_pages_, run.pages});
  if (pages < kLongRunPages) return {};
  // Leave no stub that is too short for the next trim.
  if (run.pages - pages < kLongRunPages) pages = run.pages;
  surplus_pages_ -= std::min(surplus_pages_, pages);
  period_min_ready_pages_ -= std::min(period_min_ready_pages_, pages);
  return Take(ready_, {run.end() - pages, pages});
}

bool Allocator::MayHaveSurplus() const {
  return !windows_.empty() || ready_.Largest().pages >= kLongRunPages;
}

}  // namespace redfs::store
