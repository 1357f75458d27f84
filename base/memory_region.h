// The long-lived mappings that file bytes pass through: buffer pools, and the buffers of rings.
// A transport whose hardware reads and writes memory itself pins each of them once.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "base/status.h"

namespace redfs {

// Thread-safe. Destroy it before its memory is unmapped.
class MemoryRegion {
 public:
  // What a pinner made of a region. The pages stay pinned for as long as it lives.
  using Pin = std::shared_ptr<const void>;
  using Pinner = std::function<absl::StatusOr<Pin>(std::span<char>)>;

  // May take as long as touching every page, and fails if the pinner does.
  static absl::StatusOr<std::unique_ptr<MemoryRegion>> Add(std::span<char> memory);

  MemoryRegion(const MemoryRegion&) = delete;
  MemoryRegion& operator=(const MemoryRegion&) = delete;
  ~MemoryRegion();

  // Applies `pinner` to every region, present and future. A process has one pinner.
  static absl::Status PinAll(Pinner pinner);

  // Whether PinAll() has succeeded. From then on no page of a region may be replaced, as
  // MADV_DONTNEED does: the hardware would go on using the old one.
  static bool AllPinned();

  // The pin of the region that holds all of `memory`, or null.
  static Pin PinOf(std::span<const char> memory);

 private:
  explicit MemoryRegion(const char* start) : start_(start) {}

  const char* start_;
};

}  // namespace redfs
