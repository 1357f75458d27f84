// A group: a stream of bytes that one writer appended for one file, and where they are kept.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "base/status.h"
#include "base/units.h"
#include "proto/ids.h"

namespace redfs {

inline constexpr uint32_t kMaxDataShards = 16;
inline constexpr uint32_t kMaxParityShards = 4;
inline constexpr uint32_t kMaxUnitBytes = 64 * kKiB;

// The shape of a stripe: k data units and m parity units.
struct Geometry {
  uint32_t k = 4;
  uint32_t m = 2;
  uint32_t unit = kMaxUnitBytes;  // A multiple of the page size.

  constexpr uint32_t width() const { return k + m; }
  constexpr uint64_t stripe_bytes() const { return uint64_t{k} * unit; }

  friend bool operator==(const Geometry&, const Geometry&) = default;
};

struct ShardLocation {
  DeviceId device{};
  ShardId shard;

  friend auto operator<=>(const ShardLocation&, const ShardLocation&) = default;
};

// A never used id for a shard that replaces the one born as `home`. Its serial is the same for all
// that do, so that metadata restored from before the change can find it.
ShardId RebuiltId(ShardId home);

// Plain copies of a group's tail. Offset 0 of the shard is the group's striped length.
struct Redo {
  ShardId shard;
  std::vector<DeviceId> replicas;  // m + 1 of them.

  friend bool operator==(const Redo&, const Redo&) = default;
};

// Positions below `striped_length` are in full stripes. The tail, from there to `length`, is in
// the redo if there is one, and else in one short stripe at the end of the same shards.
struct Group {
  GroupId id;
  Geometry geometry;
  std::vector<DeviceId> devices;  // One per column: data first, then parity.
  uint64_t striped_length = 0;
  uint64_t length = 0;
  std::optional<Redo> redo;
  bool closed = false;  // Nothing more will be appended.
  // A column that is rebuilt or moved gets a new shard id, so that no order to delete the old shard
  // or a failed attempt can hit the new one.
  std::map<uint32_t, ShardId> rebuilt;
  bool narrow = false;  // Failure domains were lacking, so k is less than its file's policy asks.

  uint64_t tail_bytes() const { return length - striped_length; }

  // The unit of the short stripe, whose data is stored unpadded.
  uint32_t short_unit() const { return RoundUp(DivideUp(tail_bytes(), geometry.k), kPageBytes); }

  // A column's first shard has the group's id with the column added to the serial.
  ShardLocation Column(uint32_t column) const {
    if (const auto found = rebuilt.find(column); found != rebuilt.end()) {
      return {devices[column], found->second};
    }
    return {devices[column], {id.origin, id.serial + column}};
  }

  // How many bytes of the column's shard belong to the group. With none, it need not exist.
  uint64_t ColumnBytes(uint32_t column) const;

  // Every shard that the group may have made: all its columns, and its redo's replicas.
  std::vector<ShardLocation> Shards() const;

  // How many bytes of one of those shards belong to the group; 0 for any other shard.
  uint64_t BytesIn(const ShardLocation& shard) const;

  // Checks the invariants above, for a group that came over the wire or from a disk.
  absl::Status Validate() const;

  friend bool operator==(const Group&, const Group&) = default;
};

}  // namespace redfs
