// A window on a stream of bytes, held as the buffers that they came in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>

#include "base/buffer.h"

namespace redfs {

class ByteQueue {
 public:
  // The window is stream positions [begin(), end()).
  uint64_t begin() const { return pieces_.empty() ? end_ : pieces_.front().position; }
  uint64_t end() const { return end_; }

  void Push(Buffer bytes) {
    const uint64_t position = std::exchange(end_, end_ + bytes.size());
    if (bytes.empty() || (!pieces_.empty() && pieces_.back().bytes.Absorb(bytes))) return;
    pieces_.push_back({position, std::move(bytes)});
  }

  // Views of the part of [from, to) that lies before end(). REQUIRES: from >= begin().
  BufferList View(uint64_t from, uint64_t to) const {
    REDFS_CHECK(from >= begin());
    BufferList views;
    auto piece = std::ranges::upper_bound(pieces_, from, {}, &Piece::end);
    for (; from < to && piece != pieces_.end(); ++piece) {
      views.push_back(
          piece->bytes.Slice(from - piece->position, std::min(to, piece->end()) - from));
      from = piece->end();
    }
    return views;
  }

  // Lets go of the buffers that lie wholly before `position`.
  void DropBefore(uint64_t position) {
    while (!pieces_.empty() && pieces_.front().end() <= position) pieces_.pop_front();
  }

  // Removes and returns the bytes from `position` on.
  BufferList TakeFrom(uint64_t position) {
    BufferList taken = View(position, end_);
    end_ = position;
    while (!pieces_.empty() && pieces_.back().position >= end_) pieces_.pop_back();
    if (!pieces_.empty()) {
      Piece& last = pieces_.back();
      last.bytes = last.bytes.Slice(0, end_ - last.position);
    }
    return taken;
  }

 private:
  struct Piece {
    uint64_t end() const { return position + bytes.size(); }

    uint64_t position = 0;
    Buffer bytes;
  };

  std::deque<Piece> pieces_;
  uint64_t end_ = 0;
};

}  // namespace redfs
