#include "proto/extent_map.h"

#include <algorithm>

#include "base/check.h"

namespace redfs {
namespace {

bool Continues(const Extent& first, const Extent& second) {
  return first.end() == second.offset && first.group == second.group &&
         (first.is_hole() || first.position + first.length == second.position);
}

}  // namespace

Extent Extent::Clipped(uint64_t from, uint64_t to) const {
  const uint64_t start = std::max(from, offset);
  const uint64_t stop = std::min(to, end());
  REDFS_CHECK(start < stop);
  return {start, stop - start, group, is_hole() ? 0 : position + (start - offset)};
}

void ExtentMap::Insert(const Extent& extent) {
  REDFS_CHECK(extent.offset < extent.end());
  Erase(extent.offset, extent.end());
  Extent merged = extent;
  auto next = by_end_.lower_bound(extent.offset);
  if (next != by_end_.end() && next->first == extent.offset) {
    if (Continues(next->second, extent)) {
      merged = next->second;
      merged.length += extent.length;
      next = by_end_.erase(next);
    } else {
      ++next;
    }
  }
  if (next != by_end_.end() && Continues(merged, next->second)) {
    merged.length += next->second.length;
    next->second = merged;
  } else {
    by_end_.emplace_hint(next, merged.end(), merged);
  }
}

void ExtentMap::Erase(uint64_t from, uint64_t to) {
  if (from >= to) return;
  auto entry = by_end_.upper_bound(from);
  while (entry != by_end_.end() && entry->second.offset < to) {
    const Extent old = entry->second;
    if (old.offset < from) by_end_.emplace_hint(entry, from, old.Clipped(0, from));
    if (old.end() > to) {
      entry->second = old.Clipped(to, old.end());
      return;
    }
    entry = by_end_.erase(entry);
  }
}

std::vector<Extent> ExtentMap::Find(uint64_t from, uint64_t to, size_t limit) const {
  std::vector<Extent> found;
  if (from >= to) return found;
  for (auto entry = by_end_.upper_bound(from);
       entry != by_end_.end() && entry->second.offset < to && found.size() < limit; ++entry) {
    found.push_back(entry->second.Clipped(from, to));
  }
  return found;
}

}  // namespace redfs
