// Reads requests from /dev/fuse, so that the bytes of a WRITE land in a buffer of the pool.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/buffer.h"
#include "base/sync.h"

namespace redfs::fuse {

// The most that one READ or WRITE carries.
inline constexpr size_t kMaxRequestBytes = 1 * kMiB;

struct IncomingWrite {
  Buffer data;
  size_t overflow_bytes = 0;  // Memory that `data` holds outside the pool, which was full.
  bool kill_setid = false;    // The writer may not keep setuid and setgid bits.
};

// The kernel does not say what the next request is, so reading goes on while the pool is full:
// other requests must not queue behind a write. Writes then overflow into a bounded amount of heap.
class Inbox {
 public:
  explicit Inbox(BufferPool& pool) : pool_(pool) {}

  // Returns 0, or the errno of the read. REQUIRES: has_room().
  int Read(int device);

  // The request that was read last. A WRITE is without its data.
  std::span<char> request() { return {request_.data(), request_bytes_}; }

  // REQUIRES: that request is a WRITE. The result must be passed to Admit().
  IncomingWrite TakeWrite();

  // Returns the write's bytes in memory of the pool, waiting for it if they overflowed.
  Task<Buffer> Admit(IncomingWrite write);

  bool has_room() const { return overflow_bytes_ < kMaxOverflowBytes; }
  Condition::Awaiter RoomFreed() { return room_freed_.Wait(); }

 private:
  static constexpr size_t kMaxOverflowBytes = 32 * kMiB;

  const Buffer& PrepareLanding();

  BufferPool& pool_;
  Buffer pooled_;  // Where data lands. Used again unless a write still shares it.
  Buffer spare_;   // The same, on the heap, for as long as `pooled_` is empty.
  std::vector<char> request_ = std::vector<char>(kPageBytes);
  size_t request_bytes_ = 0;
  size_t data_bytes_ = 0;
  size_t overflow_bytes_ = 0;
  Condition room_freed_;
};

}  // namespace redfs::fuse
