// The narrow interface to a disk. Tests put a simulated one behind it.
#pragma once

#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"
#include "base/buffer.h"
#include "base/status.h"
#include "base/task.h"
#include "base/units.h"

namespace redfs::store {

// A run of a device's pages.
struct Extent {
  uint64_t first = 0;
  uint64_t pages = 0;

  uint64_t end() const { return first + pages; }

  friend bool operator==(const Extent&, const Extent&) = default;
};

using Extents = absl::InlinedVector<Extent, 2>;

// Whole pages of page-aligned memory, and the device page at which they start.
struct DeviceIo {
  uint64_t page = 0;
  std::span<char> bytes;
};

// Belongs to one loop, but for Flush(). A lack of space on the host is NoSpaceError().
class Device {
 public:
  virtual ~Device() = default;

  virtual uint64_t capacity_pages() const = 0;

  // No page from here on had storage behind it when the device was opened.
  virtual uint64_t backed_pages() const = 0;

  // The pieces are submitted together, and all have ended when the call does, even if one fails.
  virtual Task<absl::Status> Read(std::span<const DeviceIo> pieces) = 0;
  virtual Task<absl::Status> Write(std::span<const DeviceIo> pieces) = 0;

  // Makes durable every write that has ended. Blocks, and may be called from any thread.
  virtual absl::Status Flush() = 0;

  // Puts storage behind the pages, keeping what they hold.
  virtual Task<absl::Status> Provision(Extent extent) = 0;

  // Gives the pages' storage back. Their contents become undefined.
  virtual Task<absl::Status> Trim(Extent extent) = 0;
};

// ResourceExhausted with ENOSPC.
absl::Status NoSpaceError(const std::string& message);

// Page-aligned, uninitialised memory from the heap. The caller bounds how much it takes.
Buffer AllocatePages(size_t pages);

}  // namespace redfs::store
