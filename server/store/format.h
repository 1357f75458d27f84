// What a data node stores, byte for byte. docs/formats.md specifies it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"
#include "base/units.h"
#include "proto/ids.h"
#include "server/store/device.h"

namespace redfs::store {

inline constexpr uint32_t kFormatVersion = 1;

// Page 0 holds the label. The rest of the first MiB is unused, which keeps the data aligned.
inline constexpr uint64_t kFirstDataPage = kMiB / kPageBytes;

// No shard has such a page.
inline constexpr PageOwner kLabelOwner = {.page = UINT64_MAX};

// A longer shard is refused.
inline constexpr uint64_t kMaxShardBytes = kGiB;

// Checksums are stored in chunks of this many pages, so that an append rewrites few.
inline constexpr uint64_t kChunkPages = 256;

// Says whose a device or an index is.
struct Label {
  enum class Kind : uint8_t { kDevice, kIndex };

  ClusterId cluster{};
  DeviceId device{};

  std::string Encode(Kind kind) const;

  // Returns NotFound if `bytes` do not start with a label of that kind, FailedPrecondition if it
  // is of a newer format, and DataLoss if it is damaged.
  static absl::StatusOr<Label> Decode(Kind kind, std::string_view bytes);
};

struct ShardRecord {
  InodeId inode{};
  MountId writer{};
  uint64_t length = 0;  // 0 stands for a shard that does not exist.
  Extents extents;      // Where its pages are, in order.

  uint64_t pages() const { return DivideUp(length, kPageBytes); }
  uint64_t chunks() const { return DivideUp(pages(), kChunkPages); }

  void AddExtent(Extent extent);

  // Where `count` of the shard's pages are. REQUIRES: the extents cover them.
  Extents Locate(uint64_t first_page, uint64_t count) const;

  std::string Encode() const;
  static absl::StatusOr<ShardRecord> Decode(std::string_view bytes);
};

inline constexpr std::string_view kShardKeyPrefix = "S";
inline constexpr std::string_view kChecksumKeyPrefix = "C";
inline constexpr std::string_view kDeferredKeyPrefix = "D";
inline constexpr std::string_view kLapKey = "J";

std::string ShardKey(ShardId shard);
std::string ChecksumKey(ShardId shard, uint32_t chunk);
std::string DeferredKey(uint64_t device_page);
absl::StatusOr<ShardId> DecodeShardKey(std::string_view key);
absl::StatusOr<uint64_t> DecodeDeferredKey(std::string_view key);

std::string EncodeChecksums(std::span<const uint32_t> checksums);
absl::StatusOr<std::vector<uint32_t>> DecodeChecksums(std::string_view bytes, size_t count);

// The id of the journal's current lap.
std::string EncodeLap(uint64_t lap);
absl::StatusOr<uint64_t> DecodeLap(std::string_view value);

// A deferred record's value: a page's bytes, then its owner.
std::string EncodeDeferredPage(std::string_view page, const PageOwner& owner);
absl::StatusOr<PageOwner> DecodeDeferredOwner(std::string_view value);

// DataLoss, for an index whose contents make no sense.
absl::Status DamagedIndexError(std::string_view what);

}  // namespace redfs::store
