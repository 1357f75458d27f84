// Runs batches of any length through one ring, to and from memory of any kind.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "usrbio/lib/connection.h"
#include "usrbio/lib/ring.h"

namespace redfs::job {

struct Transfer {
  FileKey file{};
  uint64_t file_offset = 0;
  std::span<char> memory;
  const SharedBuffer* buffer = nullptr;  // Holds `memory`. Without one, the bytes are copied.
  int64_t result = 0;                    // Out: bytes, or -errno.
};

// For one thread at a time.
class BatchRing {
 public:
  BatchRing(std::shared_ptr<Connection> connection, std::unique_ptr<Ring> ring)
      : connection_(std::move(connection)), ring_(std::move(ring)) {}

  const Connection& connection() const { return *connection_; }

  // Returns 0 once every transfer has its result. While it waits it calls `interrupted` now and
  // then, and returns -EINTR if that says so. After any error the ring must not be used again.
  int Run(Operation operation, std::span<Transfer> transfers,
          const std::function<bool()>& interrupted);

 private:
  class Batch;

  std::shared_ptr<Connection> connection_;
  std::unique_ptr<Ring> ring_;
  std::unique_ptr<SharedBuffer> staging_;  // Made when first needed.
};

}  // namespace redfs::job
