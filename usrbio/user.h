// What one user has registered with a mount, and is using.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "layout/front_end.h"
#include "usrbio/protocol.h"
#include "usrbio/registered_file.h"
#include "usrbio/shared_memory.h"

namespace redfs::usrbio {

struct RegisteredBuffer {
  std::shared_ptr<const SharedMemory> memory;
  BufferOrigin origin;
  // It goes with the open that added it or, if it was linked by name, with the process.
  OpenId open{};
  pid_t process = 0;
};

struct User {
  absl::flat_hash_map<FileKey, std::shared_ptr<RegisteredFile>> files;
  absl::flat_hash_map<BufferId, RegisteredBuffer> buffers;

  // These include what has been removed but still has requests in flight.
  uint32_t rings = 0;
  uint32_t mappings = 0;  // Of rings and buffers.
  uint64_t mapped_bytes = 0;

  uint32_t requests_in_flight = 0;
  uint64_t bytes_in_flight = 0;
};

}  // namespace redfs::usrbio
