// A libFuzzer target: a job that does anything at all to its ring, while the daemon reads it.
// The input is a program for both.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "usrbio/ring_reader.h"

namespace redfs::usrbio {
namespace {

void Require(bool condition) {
  if (!condition) std::abort();
}

class Program {
 public:
  explicit Program(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  bool ended() const { return bytes_.empty(); }

  template <typename T>
  T Next() {
    T value{};
    const size_t size = std::min(sizeof value, bytes_.size());
    if (size > 0) std::memcpy(&value, bytes_.data(), size);
    bytes_ = bytes_.subspan(size);
    return value;
  }

  // Small, or just under one of the limits that sums can wrap around.
  uint64_t NextEdge() {
    const uint64_t top = uint64_t{Next<uint8_t>() % 3U} << 63;
    const uint64_t small = Next<uint8_t>();
    return Next<uint8_t>() % 2 == 0 ? top + small : top - small;
  }

 private:
  std::span<const uint8_t> bytes_;
};

// Does what the daemon would, so that the sanitizers see any access that the checks let through.
void Serve(const Submission& request, std::vector<char>& buffer) {
  if (!IsValidTransfer(request, buffer.size())) return;
  Require(request.operation == Operation::kRead || request.operation == Operation::kWrite);
  Require(__uint128_t{request.buffer_offset} + request.length <= buffer.size());
  Require(__uint128_t{request.file_offset} + request.length <=
          uint64_t{std::numeric_limits<int64_t>::max()});
  std::memset(buffer.data() + request.buffer_offset, 1, request.length);
}

void Run(Program program) {
  const uint32_t entries = 1 + program.Next<uint8_t>() % 40;
  const size_t bytes = RingLayout::BytesFor(entries);
  void* allocation = nullptr;  // Of the exact size, so that one byte past it is noticed.
  Require(posix_memalign(&allocation, alignof(RingHeader), bytes) == 0);
  const std::unique_ptr<char, void (*)(void*)> memory(static_cast<char*>(allocation), std::free);
  std::memset(memory.get(), 0, bytes);
  std::vector<char> buffer(1 + program.Next<uint8_t>());
  const RingLayout layout(memory.get(), entries);
  RingHeader& header = layout.header();
  RingReader reader(layout);

  uint32_t taken = 0;
  uint32_t completed = 0;
  uint32_t taken_in_a_row = 0;
  while (!program.ended()) {
    const uint8_t step = program.Next<uint8_t>() % 8;
    if (step < 4) taken_in_a_row = 0;
    if (step == 0) {
      const size_t at = program.Next<uint16_t>() % bytes;
      memory.get()[at] = program.Next<char>();
    } else if (step == 1) {
      header.submitted += program.Next<int8_t>() / 4;
    } else if (step < 4) {
      layout.submission(header.submitted++) = {.operation = Operation{program.Next<uint8_t>() % 4U},
                                               .file_offset = program.NextEdge(),
                                               .buffer_offset = program.NextEdge(),
                                               .length = program.NextEdge()};
    } else if (step < 6) {
      const bool was_broken = reader.broken();
      const std::optional<Submission> request = reader.Take();
      if (!request) {
        Require(reader.broken() || header.submitted == taken);
        continue;
      }
      // A job that does nothing more can cause only a bounded amount of work.
      Require(!was_broken && ++taken_in_a_row <= 2 * layout.slots());
      Require(request->length == layout.submission(taken++).length);
      Serve(*request, buffer);
      reader.Complete(request->user_data, ++completed);
    } else if (step == 6) {
      reader.Publish();
      Require(header.completed == completed && (!reader.broken() || header.broken != 0));
    } else if (reader.FallAsleep()) {
      Require(header.submitted == taken && header.daemon_asleep != 0);
    }
  }
}

}  // namespace
}  // namespace redfs::usrbio

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  redfs::usrbio::Run(redfs::usrbio::Program({data, size}));
  return 0;
}
