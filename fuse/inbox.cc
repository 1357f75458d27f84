#include "fuse/inbox.h"

#include <linux/fuse.h>
#include <sys/uio.h>

#include <cstring>

#include "base/metrics.h"

namespace redfs::fuse {
namespace {

struct WriteHeader {
  fuse_in_header common;
  fuse_write_in write;
};

// A smaller write is copied out, so that it does not hold a whole landing buffer while it waits.
constexpr size_t kMinSharedBytes = 64 * kKiB;

Counter copied_bytes("fuse_write_copied_bytes_total");

Buffer CopyInto(const Buffer& target, const Buffer& data) {
  copied_bytes.Add(data.size());
  std::memcpy(target.data(), data.data(), data.size());
  return target.Slice(0, data.size());
}

Buffer HeapBuffer(size_t size) {
  const auto memory = std::make_shared_for_overwrite<char[]>(size);
  return {std::shared_ptr<char>(memory, memory.get()), size};
}

}  // namespace

const Buffer& Inbox::PrepareLanding() {
  if (!pooled_.unique()) {
    pooled_ = {};
    // Writes that wait for the pool keep their place in line.
    if (overflow_bytes_ == 0) {
      pooled_ = pool_.TryAcquire(kMaxRequestBytes, MemoryLevel::kRequest).value_or(Buffer());
    }
  }
  if (!pooled_.empty()) return pooled_;
  if (!spare_.unique()) spare_ = HeapBuffer(kMaxRequestBytes);
  return spare_;
}

int Inbox::Read(int device) {
  const Buffer& landing = PrepareLanding();
  const iovec parts[] = {{request_.data(), sizeof(WriteHeader)}, {landing.data(), landing.size()}};
  const ssize_t count = readv(device, parts, 2);
  if (count < 0) return errno;

  request_bytes_ = count;
  data_bytes_ = 0;
  if (request_bytes_ <= sizeof(WriteHeader)) return 0;
  const size_t landed = request_bytes_ - sizeof(WriteHeader);
  if (reinterpret_cast<const fuse_in_header*>(request_.data())->opcode == FUSE_WRITE) {
    request_bytes_ = sizeof(WriteHeader);
    data_bytes_ = landed;
  } else {
    if (request_.size() < request_bytes_) request_.resize(request_bytes_);
    std::memcpy(request_.data() + sizeof(WriteHeader), landing.data(), landed);
  }
  return 0;
}

IncomingWrite Inbox::TakeWrite() {
  const auto* header = reinterpret_cast<const WriteHeader*>(request_.data());
  IncomingWrite write{.kill_setid = (header->write.write_flags & FUSE_WRITE_KILL_SUIDGID) != 0};
  if (data_bytes_ == 0) return write;

  const bool small = data_bytes_ < kMinSharedBytes;
  if (pooled_.empty()) {
    write.data = spare_.Slice(0, data_bytes_);
    if (small) write.data = CopyInto(HeapBuffer(data_bytes_), write.data);
    write.overflow_bytes = small ? data_bytes_ : spare_.size();
    overflow_bytes_ += write.overflow_bytes;
    return write;
  }
  write.data = pooled_.Slice(0, data_bytes_);
  if (small) {
    const auto own = pool_.TryAcquire(data_bytes_, MemoryLevel::kRequest);
    if (own) write.data = CopyInto(*own, write.data);
  }
  return write;
}

Task<Buffer> Inbox::Admit(IncomingWrite write) {
  const Buffer data = std::move(write.data);
  if (write.overflow_bytes == 0) co_return data;
  const Buffer pooled = co_await pool_.Acquire(data.size(), MemoryLevel::kRequest);
  overflow_bytes_ -= write.overflow_bytes;
  room_freed_.NotifyAll();
  co_return CopyInto(pooled, data);
}

}  // namespace redfs::fuse
