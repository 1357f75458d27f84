// The narrow interface to a disk. Tests put a simulated one behind it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/container/inlined_vector.h"
#include "base/buffer.h"
#include "base/status.h"
#include "base/task.h"
#include "base/units.h"
#include "proto/cluster_map.h"
#include "proto/ids.h"

namespace redfs::store {

// A run of a device's pages.
struct Extent {
  uint64_t first = 0;
  uint64_t pages = 0;

  uint64_t end() const { return first + pages; }

  friend bool operator==(const Extent&, const Extent&) = default;
};

using Extents = absl::InlinedVector<Extent, 2>;

// How long bytes are expected to stay. The numbers are wire::Lifetime's, and are stored.
enum class Lifetime : uint8_t { kLong, kDays, kHours, kMinutes };
inline constexpr size_t kLifetimes = 4;

// Whose a page is. A drive that can stores this with the page, and places it by its lifetime.
struct PageOwner {
  ShardId shard;
  uint64_t page = 0;  // Its number in the shard.
  Lifetime lifetime = Lifetime::kLong;

  PageOwner After(uint64_t pages) const { return {shard, page + pages, lifetime}; }
};

enum class IoDirection : uint8_t { kRead, kWrite };

// Whole pages of page-aligned memory, which follow each other on the device and in one shard.
struct DeviceIo {
  uint64_t page = 0;  // The first one's place on the device.
  std::span<char> bytes;
  PageOwner owner;  // The first one's.

  uint64_t pages() const { return bytes.size() / kPageBytes; }
  DeviceIo Part(uint64_t first, uint64_t count) const {
    return {page + first, bytes.subspan(first * kPageBytes, count * kPageBytes),
            owner.After(first)};
  }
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

  // What the pages are taken from, if the device is a file. `spare_bytes` is left at zero.
  virtual HostDisk host_disk() const { return {}; }

  // Puts storage behind the pages, keeping what they hold.
  virtual Task<absl::Status> Provision(Extent extent) = 0;

  // Gives the pages' storage back. Their contents become undefined.
  virtual Task<absl::Status> Trim(Extent extent) = 0;
};

// ResourceExhausted with ENOSPC.
absl::Status NoSpaceError(const std::string& message);

// Page-aligned, uninitialised memory from the heap. The caller bounds how much it takes.
Buffer AllocatePages(size_t pages);

// Loop::RegisteredIndexOf() for an operation that is about to be submitted, which it counts.
std::optional<uint16_t> RegisteredIndexOf(std::span<char> bytes);

}  // namespace redfs::store
