#include "usrbio/python/batch_ring.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace redfs::job {
namespace {

constexpr size_t kStagingBytes = 16 << 20;
constexpr size_t kStagedPieceBytes = 1 << 20;
constexpr auto kInterruptInterval = std::chrono::milliseconds(100);

bool IsStaged(const Transfer& transfer) {
  return transfer.buffer == nullptr && !transfer.memory.empty();
}

// A new tensor's memory has no pages yet, and faulting them in one by one costs more than the copy.
// All of it is about to be filled, so huge pages waste nothing. This is only advice.
void AskForHugePages(std::span<char> memory) {
  constexpr size_t kHugePageBytes = 2 << 20;
  void* start = memory.data();
  size_t size = memory.size();
  if (std::align(kHugePageBytes, kHugePageBytes, start, size) == nullptr) return;
  madvise(start, size - size % kHugePageBytes, MADV_HUGEPAGE);
}

}  // namespace

// Staged transfers go in pieces, so that copying some overlaps with fetching the others.
class BatchRing::Batch {
 public:
  Batch(Ring& ring, const SharedBuffer* staging, Operation operation, std::span<Transfer> transfers)
      : ring_(ring), staging_(staging), operation_(operation), waiting_(transfers) {}

  bool all_started() const { return waiting_.empty(); }

  // Pushes the next piece, unless there is none or no room for it.
  bool PushNext() {
    if (waiting_.empty() || ring_.room() == 0) return false;
    Transfer& transfer = waiting_.front();
    if (started_ == 0) transfer.result = std::ssize(transfer.memory);
    Piece piece = {.transfer = &transfer, .start = started_, .size = transfer.memory.size()};
    Submission request = {.operation = operation_,
                          .file = transfer.file,
                          .file_offset = transfer.file_offset + started_,
                          .user_data = retired_ + pieces_.size()};
    if (transfer.buffer != nullptr) {
      request.buffer = transfer.buffer->id();
      request.buffer_offset = transfer.memory.data() - transfer.buffer->data();
    } else if (IsStaged(transfer)) {
      piece.size = std::min(piece.size - started_, kStagedPieceBytes);
      const std::optional<size_t> place = TakeStaging(piece.size);
      if (!place) return false;
      piece.staging_offset = request.buffer_offset = *place;
      request.buffer = staging_->id();
      if (operation_ == Operation::kWrite) {
        std::memcpy(staging_->data() + *place, transfer.memory.data() + started_, piece.size);
      }
    }
    request.length = piece.size;
    piece.staging_end = staging_taken_;
    if (piece.size > 0 || operation_ == Operation::kSync) {
      pieces_.push_back(piece);
      ring_.Push(request);
    }
    started_ += piece.size;
    // A transfer that has failed, or met the end of its file, goes no further.
    if (std::cmp_greater_equal(started_, transfer.result)) {
      waiting_ = waiting_.subspan(1);
      started_ = 0;
    }
    return true;
  }

  // Returns false if the completion is for no piece.
  bool Finish(const Completion& completion) {
    const uint64_t index = completion.user_data - retired_;
    if (index >= pieces_.size()) return false;
    Piece& piece = pieces_[index];
    if (piece.done || std::cmp_greater(completion.result, piece.size)) return false;
    piece.done = true;

    Transfer& transfer = *piece.transfer;
    if (completion.result < 0) {
      if (transfer.result >= 0) transfer.result = completion.result;
    } else if (std::cmp_less(completion.result, piece.size)) {
      transfer.result = std::min<int64_t>(transfer.result, piece.start + completion.result);
    }
    if (operation_ == Operation::kRead && IsStaged(transfer) && completion.result > 0) {
      std::memcpy(transfer.memory.data() + piece.start, staging_->data() + piece.staging_offset,
                  completion.result);
    }
    for (; !pieces_.empty() && pieces_.front().done; pieces_.pop_front(), ++retired_) {
      staging_freed_ = pieces_.front().staging_end;
    }
    return true;
  }

 private:
  struct Piece {
    Transfer* transfer = nullptr;
    size_t start = 0;  // Within the transfer.
    size_t size = 0;
    size_t staging_offset = 0;
    uint64_t staging_end = 0;  // `staging_taken_` just after this piece.
    bool done = false;
  };

  // The staging buffer is a queue of bytes, in which no piece wraps around the end.
  std::optional<size_t> TakeStaging(size_t size) {
    uint64_t start = staging_taken_;
    const size_t to_end = kStagingBytes - start % kStagingBytes;
    if (size > to_end) start += to_end;
    if (start + size - staging_freed_ > kStagingBytes) return std::nullopt;
    staging_taken_ = start + size;
    return start % kStagingBytes;
  }

  Ring& ring_;
  const SharedBuffer* staging_;
  Operation operation_;
  std::span<Transfer> waiting_;
  size_t started_ = 0;  // Bytes of the first waiting transfer.
  std::deque<Piece> pieces_;
  uint64_t retired_ = 0;  // Pieces that have left `pieces_`.
  uint64_t staging_taken_ = 0;
  uint64_t staging_freed_ = 0;
};

int BatchRing::Run(Operation operation, std::span<Transfer> transfers,
                   const std::function<bool()>& interrupted) {
  const bool staged = std::ranges::any_of(transfers, IsStaged);
  if (staged && staging_ == nullptr) {
    if (const int error = SharedBuffer::Create(connection_, kStagingBytes, staging_)) return error;
  }
  for (const Transfer& transfer : transfers) {
    if (operation == Operation::kRead && IsStaged(transfer)) AskForHugePages(transfer.memory);
  }
  Batch batch(*ring_, staged ? staging_.get() : nullptr, operation, transfers);
  std::vector<Completion> completions(ring_->entries());
  Clock::time_point next_check = Clock::now() + kInterruptInterval;
  while (true) {
    while (batch.PushNext()) {
      // The daemon need not wait until all that fits has been copied.
      if (const int error = staged && operation == Operation::kWrite ? ring_->Submit() : 0) {
        return error;
      }
    }
    if (const int error = ring_->Submit()) return error;
    const uint32_t in_flight = ring_->entries() - ring_->room();
    if (in_flight == 0) return 0;

    // Wakes up while the daemon still has most of its work, if there is anything to do meanwhile.
    const uint32_t wanted = batch.all_started() && !staged ? in_flight : (in_flight + 3) / 4;
    const int count = ring_->Wait(completions, wanted, next_check);
    if (count < 0 && count != -EINTR) return count;
    for (int i = 0; i < count; ++i) {
      if (!batch.Finish(completions[i])) return -EPROTO;
    }
    if (count == -EINTR || Clock::now() >= next_check) {
      if (interrupted()) return -EINTR;
      next_check = Clock::now() + kInterruptInterval;
    }
  }
}

}  // namespace redfs::job
