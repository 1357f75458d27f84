// Recognises sequential streams among the reads of one file, and sizes their windows.
#pragma once

#include <cstdint>
#include <vector>

#include "base/units.h"

namespace redfs {

struct ByteRange {
  uint64_t from = 0;
  uint64_t to = 0;

  bool empty() const { return from >= to; }
  bool Overlaps(const ByteRange& other) const { return from < other.to && other.from < to; }
};

class Streams {
 public:
  static constexpr size_t kMaxStreams = 16;
  static constexpr uint64_t kMinWindow = 128 * kKiB;
  // A larger window pushes what it fetched out of the processor's cache before it is read.
  static constexpr uint64_t kMaxWindow = 8 * kMiB;

  // Notes a read, and returns the range that should be on its way ahead of it. That is empty unless
  // the read continues a stream.
  ByteRange Observe(ByteRange read);

  // Whether some stream has yet to read part of `range`, and soon will.
  bool Needs(ByteRange range) const;

  // Halves every window: what was fetched went to waste, or memory is short.
  void Shrink();

 private:
  struct Stream {
    uint64_t next = 0;    // The end of its furthest read.
    uint64_t slack = 0;   // How far out of order its reads may come.
    uint64_t window = 0;  // Zero until it has proved to be a stream.
    uint64_t consumed = 0;
    uint32_t reads = 0;
  };

  std::vector<Stream> streams_;  // The one read last is first.
};

}  // namespace redfs
