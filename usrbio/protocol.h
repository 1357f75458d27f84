// All that a job's library and the mount's daemon share: the ring's layout and the ioctls.
//
// The job makes a sealed memfd and names it in an ioctl on the mount. Whatever it makes that way
// lasts until it is removed, or until the descriptor that made it is closed. Files and buffers
// belong to a user, and every ring of that user on that mount may name them.
#pragma once

#include <sys/ioctl.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace redfs::usrbio {

inline constexpr uint64_t kMagic = 0x4f49425253555352;
inline constexpr uint32_t kProtocolVersion = 1;

inline constexpr uint32_t kMaxRingEntries = 32768;

enum class RingId : uint64_t {};
enum class FileKey : uint64_t {};          // Random, and never zero.
using BufferId = std::array<uint8_t, 16>;  // Chosen by the job.

enum class Operation : uint32_t { kRead = 1, kWrite = 2, kSync = 3 };

struct Submission {
  Operation operation{};
  FileKey file{};
  uint64_t file_offset = 0;
  BufferId buffer{};
  uint64_t buffer_offset = 0;
  uint64_t length = 0;
  uint64_t user_data = 0;
};
static_assert(sizeof(Submission) == 64);

struct Completion {
  uint64_t user_data = 0;
  int64_t result = 0;  // Bytes, or -errno.
};

// Counts wrap around. The job keeps no more requests uncollected than the ring has slots, so
// neither side needs to know how far the other has read.
//
// To sleep, a side sets its flag and then looks at the other's count once more. The other stores
// its count and then looks at the flag. Both use sequentially consistent order.
struct RingHeader {
  alignas(64) std::atomic<uint32_t> submitted;
  alignas(64) std::atomic<uint32_t> completed;
  alignas(64) std::atomic<uint32_t> daemon_asleep;  // Whoever clears it must send WakeRing.
  std::atomic<uint32_t> broken;  // The daemon found nonsense in `submitted`, and has stopped.
  alignas(64) std::atomic<uint32_t> job_asleep;  // A futex. Clear and wake it at `wake_at`.
  std::atomic<uint32_t> wake_at;                 // A value of `completed`.
  std::atomic<uint32_t> job_polling;             // Write to the ring's pipe at the next completion.
};

// A ring's memory: the header, then the submissions, then the completions.
class RingLayout {
 public:
  static constexpr uint32_t SlotsFor(uint32_t entries) { return std::bit_ceil(entries); }
  static constexpr size_t BytesFor(uint32_t entries) {
    return sizeof(RingHeader) + SlotsFor(entries) * (sizeof(Submission) + sizeof(Completion));
  }

  // REQUIRES: `memory` is aligned to 64 and holds BytesFor(entries).
  RingLayout(char* memory, uint32_t entries)
      : slots_(SlotsFor(entries)),
        header_(reinterpret_cast<RingHeader*>(memory)),
        submissions_(reinterpret_cast<Submission*>(header_ + 1)),
        completions_(reinterpret_cast<Completion*>(submissions_ + slots_)) {}

  uint32_t slots() const { return slots_; }
  RingHeader& header() const { return *header_; }
  Submission& submission(uint32_t count) const { return submissions_[count & (slots_ - 1)]; }
  Completion& completion(uint32_t count) const { return completions_[count & (slots_ - 1)]; }

 private:
  uint32_t slots_;
  RingHeader* header_;
  Submission* submissions_;
  Completion* completions_;
};

// The ioctls. Each message goes in and comes back, with the fields marked "out" filled.

// On any file or directory. Its layout is the same in every version.
struct Hello {
  static constexpr uint8_t kNumber = 1;
  uint64_t magic = 0;    // Out.
  uint64_t version = 0;  // Out.
};

// On an open file, whose access mode the key inherits. The key is good until the file is closed.
struct RegisterFile {
  static constexpr uint8_t kNumber = 2;
  FileKey key{};  // Out.
};

inline constexpr uint32_t kWriteThrough = 1;  // Writes are durable before they complete.
inline constexpr uint32_t kForbidHoles = 2;   // A read that meets a hole fails with ENODATA.

// The daemon holds a read lock on the memfd for as long as it serves the ring, so the job can tell
// that it has gone without asking it.
struct CreateRing {
  static constexpr uint8_t kNumber = 3;
  int32_t memory_fd = -1;
  uint32_t entries = 0;
  uint64_t flags = 0;
  RingId ring{};  // Out.
};

struct WakeRing {
  static constexpr uint8_t kNumber = 4;
  RingId ring{};
};

// Gives the ring a pipe, for jobs that wait with poll(2).
struct AttachPipe {
  static constexpr uint8_t kNumber = 5;
  RingId ring{};
  int64_t pipe_fd = -1;
};

struct RemoveRing {
  static constexpr uint8_t kNumber = 6;
  RingId ring{};
};

// How another process of the same user can map a buffer. The daemon only passes it on.
struct BufferOrigin {
  std::array<char, 272> path{};  // Empty if the buffer is not offered to others.
  uint64_t block_size = 0;
};

// `memory_fd` is a file of the caller's on a tmpfs. Unless it is sealed against shrinking, the
// daemon has to copy every byte that moves through it.
struct AddBuffer {
  static constexpr uint8_t kNumber = 7;
  BufferId id{};
  int64_t memory_fd = -1;
  BufferOrigin origin;
};

struct FindBuffer {
  static constexpr uint8_t kNumber = 8;
  BufferId id{};
  uint64_t inode = 0;   // Out: of the file that `origin` must lead to.
  BufferOrigin origin;  // Out.
};

struct RemoveBuffer {
  static constexpr uint8_t kNumber = 9;
  BufferId id{};
};

template <typename Message>
inline constexpr uint32_t kCommand = _IOWR(0xd7, Message::kNumber, Message);

}  // namespace redfs::usrbio
