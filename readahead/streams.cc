#include "readahead/streams.h"

#include <algorithm>
#include <bit>

namespace redfs {
namespace {

// Random reads are adjacent by chance now and then, but hardly ever twice running.
constexpr uint32_t kReadsToProve = 3;
constexpr uint64_t kReorderedReads = 8;

}  // namespace

ByteRange Streams::Observe(ByteRange read) {
  const uint64_t size = read.to - read.from;
  auto match = std::ranges::find(streams_, read.from, &Stream::next);
  if (match == streams_.end()) {
    match = std::ranges::find_if(streams_, [&](const Stream& stream) {
      return stream.window > 0 && read.from + stream.slack >= stream.next &&
             read.from <= stream.next + stream.slack;
    });
  }
  if (match == streams_.end()) {
    if (streams_.size() == kMaxStreams) streams_.pop_back();
    // Reading from the start is half the proof.
    streams_.insert(streams_.begin(), {.next = read.to, .reads = read.from == 0 ? 2U : 1U});
    return {};
  }
  std::rotate(streams_.begin(), match, std::next(match));
  Stream& stream = streams_.front();
  if (read.to <= stream.next) return {};
  stream.next = read.to;
  stream.reads = std::min(stream.reads + 1, kReadsToProve);
  if (stream.reads < kReadsToProve) return {};

  stream.slack = std::min(kReorderedReads * size, kMaxWindow);
  stream.consumed += size;
  if (2 * stream.consumed >= stream.window) {
    stream.window =
        std::clamp(2 * std::max(stream.window, std::bit_ceil(size)), kMinWindow, kMaxWindow);
    stream.consumed = 0;
  }
  return {stream.next, stream.next + stream.window};
}

bool Streams::Needs(ByteRange range) const {
  return std::ranges::any_of(streams_, [&](const Stream& stream) {
    const ByteRange wanted{stream.next - std::min(stream.next, stream.slack),
                           stream.next + kMaxWindow};
    return stream.window > 0 && range.Overlaps(wanted);
  });
}

void Streams::Shrink() {
  for (Stream& stream : streams_) {
    if (stream.window > kMinWindow) stream.window /= 2;
    stream.consumed = 0;
  }
}

}  // namespace redfs
