#include "usrbio/ring_reader.h"

#include <cstring>
#include <limits>

namespace redfs::usrbio {
namespace {

bool FitsIn(uint64_t offset, uint64_t length, uint64_t limit) {
  return offset <= limit && length <= limit - offset;
}

// Leaves the cache line alone unless the flag is set.
bool ClearIfSet(std::atomic<uint32_t>& flag) { return flag.load() != 0 && flag.exchange(0) != 0; }

}  // namespace

std::optional<Submission> RingReader::Take() {
  if (taken_ == submitted_ && !broken_) {
    const uint32_t claimed = layout_.header().submitted.load(std::memory_order_acquire);
    broken_ = claimed - taken_ > layout_.slots();
    if (!broken_) submitted_ = claimed;
  }
  if (taken_ == submitted_) return std::nullopt;
  Submission copy;
  std::memcpy(&copy, &layout_.submission(taken_++), sizeof copy);
  // Keeps the compiler from reading the shared entry again in place of the copy.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return copy;
}

void RingReader::Complete(uint64_t user_data, int64_t result) {
  layout_.completion(completed_++) = {.user_data = user_data, .result = result};
}

RingReader::Wakeups RingReader::Publish() {
  RingHeader& header = layout_.header();
  published_ = completed_;
  header.completed.store(completed_);
  if (broken_) header.broken.store(1);
  const bool due = broken_ || static_cast<int32_t>(completed_ - header.wake_at.load()) >= 0;
  return {.futex = due && ClearIfSet(header.job_asleep), .pipe = ClearIfSet(header.job_polling)};
}

bool RingReader::FallAsleep() {
  layout_.header().daemon_asleep.store(1);
  return taken_ == submitted_ && layout_.header().submitted.load() == taken_;
}

bool IsValidTransfer(const Submission& submission, uint64_t buffer_bytes) {
  return (submission.operation == Operation::kRead || submission.operation == Operation::kWrite) &&
         FitsIn(submission.buffer_offset, submission.length, buffer_bytes) &&
         FitsIn(submission.file_offset, submission.length, std::numeric_limits<int64_t>::max());
}

}  // namespace redfs::usrbio
