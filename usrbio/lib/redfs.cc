// The C interface.
#include "usrbio/lib/include/redfs.h"

#include <cstddef>
#include <cstdlib>
#include <ctime>

#include "usrbio/lib/connection.h"
#include "usrbio/lib/ring.h"

namespace job = redfs::job;

struct redfs_mount {
  std::shared_ptr<job::Connection> connection;
};

struct redfs_buffer {
  std::unique_ptr<job::SharedBuffer> buffer;
};

struct redfs_ring {
  std::unique_ptr<job::Ring> ring;
};

static_assert(REDFS_MAX_RING_ENTRIES == redfs::usrbio::kMaxRingEntries);
static_assert(REDFS_RING_WRITE_THROUGH == redfs::usrbio::kWriteThrough);
static_assert(job::Operation{REDFS_READ} == job::Operation::kRead &&
              job::Operation{REDFS_WRITE} == job::Operation::kWrite &&
              job::Operation{REDFS_SYNC} == job::Operation::kSync);
static_assert(sizeof(redfs_completion) == sizeof(job::Completion) &&
              offsetof(redfs_completion, result) == offsetof(job::Completion, result));

const char* redfs_strerror(int error) { return job::Explain(std::abs(error)); }

int redfs_mount_open(const char* path, redfs_mount** mount) {
  if (path == nullptr || mount == nullptr) return -EINVAL;
  auto opened = std::make_unique<redfs_mount>();
  if (const int error = job::Connection::Open(path, opened->connection)) return error;
  *mount = opened.release();
  return 0;
}

void redfs_mount_close(redfs_mount* mount) { delete mount; }

int redfs_buffer_create(redfs_mount* mount, size_t size, redfs_buffer** buffer) {
  if (mount == nullptr || buffer == nullptr) return -EINVAL;
  auto made = std::make_unique<redfs_buffer>();
  if (const int error = job::SharedBuffer::Create(mount->connection, size, made->buffer)) {
    return error;
  }
  *buffer = made.release();
  return 0;
}

void* redfs_buffer_data(const redfs_buffer* buffer) { return buffer->buffer->data(); }

size_t redfs_buffer_size(const redfs_buffer* buffer) { return buffer->buffer->size(); }

void redfs_buffer_destroy(redfs_buffer* buffer) { delete buffer; }

int redfs_file_register(int fd, redfs_file* file) {
  if (file == nullptr) return -EINVAL;
  job::FileKey key{};
  if (const int error = job::RegisterFile(fd, key)) return error;
  *file = static_cast<redfs_file>(key);
  return 0;
}

int redfs_ring_create(redfs_mount* mount, unsigned entries, unsigned flags, redfs_ring** ring) {
  if (mount == nullptr || ring == nullptr || (flags & ~REDFS_RING_WRITE_THROUGH) != 0) {
    return -EINVAL;
  }
  auto made = std::make_unique<redfs_ring>();
  if (const int error = job::Ring::Create(mount->connection, entries, flags, made->ring)) {
    return error;
  }
  *ring = made.release();
  return 0;
}

void redfs_ring_destroy(redfs_ring* ring) { delete ring; }

int redfs_ring_submit(redfs_ring* ring, const redfs_request* requests, unsigned count) {
  if (ring == nullptr || (requests == nullptr && count > 0) || count > ring->ring->entries()) {
    return -EINVAL;
  }
  if (count > ring->ring->room()) return -EAGAIN;
  for (const redfs_request& request : std::span(requests, count)) {
    ring->ring->Push({
        .operation = static_cast<job::Operation>(request.operation),
        .file = job::FileKey{request.file},
        .file_offset = request.file_offset,
        .buffer = request.operation != REDFS_SYNC && request.buffer != nullptr
                      ? request.buffer->buffer->id()
                      : job::BufferId{},
        .buffer_offset = request.buffer_offset,
        .length = request.length,
        .user_data = request.user_data,
    });
  }
  return ring->ring->Submit();
}

int redfs_ring_wait(redfs_ring* ring, redfs_completion* completions, unsigned capacity,
                    unsigned minimum, const timespec* deadline) {
  if (ring == nullptr || completions == nullptr || capacity == 0) return -EINVAL;
  return ring->ring->Wait({reinterpret_cast<job::Completion*>(completions), capacity}, minimum,
                          job::DeadlineOf(deadline, CLOCK_MONOTONIC));
}

int redfs_ring_poll_fd(redfs_ring* ring) {
  return ring == nullptr ? -EINVAL : ring->ring->PollFd();
}
