// Hands out aligned power-of-two runs of pages, and merges them again when they come back.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace redfs {

// Deals in page numbers and never touches the pages. The run freed last is reused first, while it
// is still in the processor's cache. A run of order n is 2^n pages. Not thread-safe.
class BuddyAllocator {
 public:
  static constexpr uint32_t kMaxOrder = 11;

  // REQUIRES: `pages` is a multiple of the largest run.
  explicit BuddyAllocator(uint32_t pages) : runs_(pages) {
    first_free_.fill(kNone);
    for (uint32_t end = pages; end > 0; end -= Pages(kMaxOrder)) {
      Link(end - Pages(kMaxOrder), kMaxOrder);
    }
  }

  static constexpr uint32_t Pages(uint32_t order) { return uint32_t{1} << order; }

  std::optional<uint32_t> Allocate(uint32_t order) {
    uint32_t found = order;
    while (found <= kMaxOrder && first_free_[found] == kNone) ++found;
    if (found > kMaxOrder) return std::nullopt;
    const uint32_t page = first_free_[found];
    Unlink(page);
    for (; found > order; --found) Link(page + Pages(found - 1), found - 1);
    return page;
  }

  void Free(uint32_t page, uint32_t order) {
    for (; order < kMaxOrder && runs_[page ^ Pages(order)].free_order == order; ++order) {
      Unlink(page ^ Pages(order));
      page &= ~Pages(order);
    }
    Link(page, order);
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  struct Run {
    uint32_t free_order = kNone;  // Set only on the first page of a free run.
    uint32_t previous = kNone;
    uint32_t next = kNone;
  };

  void Link(uint32_t page, uint32_t order) {
    const uint32_t next = std::exchange(first_free_[order], page);
    runs_[page] = {order, kNone, next};
    if (next != kNone) runs_[next].previous = page;
  }

  void Unlink(uint32_t page) {
    const Run run = std::exchange(runs_[page], Run{});
    (run.previous == kNone ? first_free_[run.free_order] : runs_[run.previous].next) = run.next;
    if (run.next != kNone) runs_[run.next].previous = run.previous;
  }

  std::vector<Run> runs_;
  std::array<uint32_t, kMaxOrder + 1> first_free_{};
};

}  // namespace redfs
