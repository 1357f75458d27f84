#include "proto/group.h"

#include <algorithm>

#include "base/random.h"

namespace redfs {

ShardId RebuiltId(ShardId home) { return {RandomId(), home.origin + home.serial}; }

uint64_t Group::ColumnBytes(uint32_t column) const {
  const uint64_t striped = striped_length / geometry.k;
  if (redo) return striped;
  // Parity is as long as the longest data unit, which is the first.
  const uint64_t start = column < geometry.k ? uint64_t{column} * short_unit() : 0;
  return striped + std::min<uint64_t>(short_unit(), tail_bytes() - std::min(start, tail_bytes()));
}

std::vector<ShardLocation> Group::Shards() const {
  std::vector<ShardLocation> shards;
  shards.reserve(devices.size());
  for (uint32_t column = 0; column < devices.size(); ++column) shards.push_back(Column(column));
  if (redo) {
    for (const DeviceId device : redo->replicas) shards.push_back({device, redo->shard});
  }
  return shards;
}

uint64_t Group::BytesIn(const ShardLocation& shard) const {
  for (uint32_t column = 0; column < devices.size(); ++column) {
    if (Column(column) == shard) return ColumnBytes(column);
  }
  const bool is_replica =
      redo && redo->shard == shard.shard && std::ranges::count(redo->replicas, shard.device) > 0;
  return is_replica ? tail_bytes() : 0;
}

absl::Status Group::Validate() const {
  const bool shape = geometry.k >= 1 && geometry.k <= kMaxDataShards &&
                     geometry.m <= kMaxParityShards && geometry.unit > 0 &&
                     geometry.unit <= kMaxUnitBytes && geometry.unit % kPageBytes == 0 &&
                     devices.size() == geometry.width() &&
                     (rebuilt.empty() || rebuilt.rbegin()->first < geometry.width());
  if (shape && id != GroupId{} && striped_length <= length &&
      striped_length % geometry.stripe_bytes() == 0 && tail_bytes() < geometry.stripe_bytes() &&
      (!redo || redo->replicas.size() == geometry.m + 1)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(fmt::format("group {} is malformed", ToString(id)));
}

}  // namespace redfs
