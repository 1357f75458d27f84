// The map from file offsets to positions in groups.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "proto/ids.h"

namespace redfs {

// File bytes [offset, offset + length) are at `position` in the stream of `group`.
struct Extent {
  uint64_t offset = 0;
  uint64_t length = 0;  // Never zero.
  GroupId group;        // All zero for a hole, which reads as zeros.
  uint64_t position = 0;

  static Extent Hole(uint64_t offset, uint64_t end) { return {offset, end - offset, {}, 0}; }

  uint64_t end() const { return offset + length; }
  bool is_hole() const { return group == GroupId{}; }

  // The part that lies in [from, to). REQUIRES: there is one.
  Extent Clipped(uint64_t from, uint64_t to) const;

  friend bool operator==(const Extent&, const Extent&) = default;
};

// Extents that do not overlap. Neighbours that continue each other are merged. Holes are kept like
// any other extent, so that a map of changes can hide what lies under it.
class ExtentMap {
 public:
  // Adds `extent` in place of whatever it overlaps.
  void Insert(const Extent& extent);

  // Forgets [from, to).
  void Erase(uint64_t from, uint64_t to);

  // The parts of extents that lie in [from, to), in order, `limit` at most.
  std::vector<Extent> Find(uint64_t from, uint64_t to, size_t limit = SIZE_MAX) const;
  std::vector<Extent> All() const { return Find(0, UINT64_MAX); }

  size_t size() const { return by_end_.size(); }
  bool empty() const { return by_end_.empty(); }

 private:
  std::map<uint64_t, Extent> by_end_;
};

}  // namespace redfs
