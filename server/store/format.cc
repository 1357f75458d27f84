#include "server/store/format.h"

#include <endian.h>

#include <algorithm>
#include <cstring>

#include "base/checksum.h"

namespace redfs::store {
namespace {

constexpr size_t kLabelBytes = 32;
constexpr size_t kRecordHeaderBytes = 24;
constexpr size_t kExtentBytes = 12;
constexpr size_t kOwnerBytes = 21;

// Numbers are big-endian, so that keys sort by them.
void Put32(std::string& bytes, uint32_t value) {
  value = htobe32(value);
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void Put64(std::string& bytes, uint64_t value) {
  value = htobe64(value);
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

uint32_t Take32(std::string_view& bytes) {
  uint32_t value = 0;
  REDFS_CHECK(bytes.size() >= sizeof value);
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return be32toh(value);
}

uint64_t Take64(std::string_view& bytes) {
  const uint64_t high = Take32(bytes);
  return high << 32 | Take32(bytes);
}

std::string_view Magic(Label::Kind kind) {
  return kind == Label::Kind::kDevice ? "RedFSdev" : "RedFSidx";
}

uint32_t LabelChecksum(std::string_view label) {
  return ~ExtendCrc32c(~uint32_t{0}, label.substr(0, kLabelBytes - sizeof(uint32_t)));
}

std::string KeyOfShard(std::string_view prefix, ShardId shard) {
  std::string key(prefix);
  Put64(key, shard.origin);
  Put64(key, shard.serial);
  return key;
}

}  // namespace

std::string Label::Encode(Kind kind) const {
  std::string bytes(Magic(kind));
  Put32(bytes, kFormatVersion);
  Put64(bytes, Raw(cluster));
  Put64(bytes, Raw(device));
  Put32(bytes, LabelChecksum(bytes));
  return bytes;
}

absl::StatusOr<Label> Label::Decode(Kind kind, std::string_view bytes) {
  if (bytes.size() < kLabelBytes || !bytes.starts_with(Magic(kind))) {
    return absl::NotFoundError("it has no RedFS label");
  }
  std::string_view rest = bytes.substr(Magic(kind).size());
  const uint32_t version = Take32(rest);
  if (version > kFormatVersion) {
    return absl::FailedPreconditionError(
        fmt::format("it has format version {}, and this program knows only {}; upgrade RedFS",
                    version, kFormatVersion));
  }
  const Label label{ClusterId{Take64(rest)}, DeviceId{Take64(rest)}};
  if (Take32(rest) != LabelChecksum(bytes)) {
    return absl::DataLossError("its label is damaged; erase it to start afresh");
  }
  return label;
}

void ShardRecord::AddExtent(Extent extent) {
  if (!extents.empty() && extents.back().end() == extent.first) {
    extents.back().pages += extent.pages;
  } else {
    extents.push_back(extent);
  }
}

Extents ShardRecord::Locate(uint64_t first_page, uint64_t count) const {
  Extents found;
  uint64_t skip = first_page;
  for (auto extent = extents.begin(); count > 0; ++extent) {
    REDFS_CHECK(extent != extents.end());
    if (skip >= extent->pages) {
      skip -= extent->pages;
      continue;
    }
    found.push_back({extent->first + skip, std::min(count, extent->pages - skip)});
    count -= found.back().pages;
    skip = 0;
  }
  return found;
}

std::string ShardRecord::Encode() const {
  std::string bytes;
  bytes.reserve(kRecordHeaderBytes + extents.size() * kExtentBytes);
  Put64(bytes, Raw(inode));
  Put64(bytes, Raw(writer));
  Put64(bytes, length);
  for (const Extent& extent : extents) {
    Put64(bytes, extent.first);
    Put32(bytes, extent.pages);
  }
  return bytes;
}

absl::StatusOr<ShardRecord> ShardRecord::Decode(std::string_view bytes) {
  if (bytes.size() < kRecordHeaderBytes + kExtentBytes ||
      (bytes.size() - kRecordHeaderBytes) % kExtentBytes != 0) {
    return DamagedIndexError("a shard's record has the wrong size");
  }
  ShardRecord record{InodeId{Take64(bytes)}, MountId{Take64(bytes)}, Take64(bytes)};
  uint64_t pages = 0;
  while (!bytes.empty()) {
    record.extents.push_back({Take64(bytes), Take32(bytes)});
    pages += record.extents.back().pages;
  }
  if (record.length > kMaxShardBytes || pages != record.pages()) {
    return DamagedIndexError("a shard's extents do not match its length");
  }
  return record;
}

std::string ShardKey(ShardId shard) { return KeyOfShard(kShardKeyPrefix, shard); }

std::string ChecksumKey(ShardId shard, uint32_t chunk) {
  std::string key = KeyOfShard(kChecksumKeyPrefix, shard);
  Put32(key, chunk);
  return key;
}

std::string DeferredKey(uint64_t device_page) {
  std::string key(kDeferredKeyPrefix);
  Put64(key, device_page);
  return key;
}

absl::StatusOr<ShardId> DecodeShardKey(std::string_view key) {
  if (key.size() != kShardKeyPrefix.size() + 2 * sizeof(uint64_t)) {
    return DamagedIndexError("a shard's key has the wrong size");
  }
  key.remove_prefix(kShardKeyPrefix.size());
  return ShardId{Take64(key), Take64(key)};
}

absl::StatusOr<uint64_t> DecodeDeferredKey(std::string_view key) {
  if (key.size() != kDeferredKeyPrefix.size() + sizeof(uint64_t)) {
    return DamagedIndexError("a deferred page's key has the wrong size");
  }
  key.remove_prefix(kDeferredKeyPrefix.size());
  return Take64(key);
}

std::string EncodeChecksums(std::span<const uint32_t> checksums) {
  std::string bytes(checksums.size_bytes(), '\0');
  for (size_t i = 0; i < checksums.size(); ++i) {
    const uint32_t value = htobe32(checksums[i]);
    std::memcpy(&bytes[i * sizeof value], &value, sizeof value);
  }
  return bytes;
}

absl::StatusOr<std::vector<uint32_t>> DecodeChecksums(std::string_view bytes, size_t count) {
  if (bytes.size() != count * sizeof(uint32_t)) {
    return DamagedIndexError("a shard's checksums do not match its length");
  }
  std::vector<uint32_t> checksums(count);
  for (uint32_t& checksum : checksums) checksum = Take32(bytes);
  return checksums;
}

std::string EncodeLap(uint64_t lap) {
  std::string bytes;
  Put64(bytes, lap);
  return bytes;
}

absl::StatusOr<uint64_t> DecodeLap(std::string_view value) {
  if (value.size() != sizeof(uint64_t)) return DamagedIndexError("its journal's id is malformed");
  return Take64(value);
}

std::string EncodeDeferredPage(std::string_view page, const PageOwner& owner) {
  std::string bytes;
  bytes.reserve(page.size() + kOwnerBytes);
  bytes.append(page);
  Put64(bytes, owner.shard.origin);
  Put64(bytes, owner.shard.serial);
  Put32(bytes, owner.page);
  bytes.push_back(static_cast<char>(owner.lifetime));
  return bytes;
}

absl::StatusOr<PageOwner> DecodeDeferredOwner(std::string_view value) {
  if (value.size() != kPageBytes + kOwnerBytes ||
      static_cast<uint8_t>(value.back()) >= kLifetimes) {
    return DamagedIndexError("a deferred page has the wrong size or lifetime");
  }
  value.remove_prefix(kPageBytes);
  return PageOwner{{Take64(value), Take64(value)}, Take32(value), static_cast<Lifetime>(value[0])};
}

absl::Status DamagedIndexError(std::string_view what) {
  return absl::DataLossError(
      fmt::format("the index is damaged: {}; erase the device to start afresh", what));
}

}  // namespace redfs::store
