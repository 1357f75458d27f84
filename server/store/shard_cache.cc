#include "server/store/shard_cache.h"

#include <algorithm>

#include "base/metrics.h"

namespace redfs::store {
namespace {

Counter index_lookups("store_index_lookups_total");

size_t MemoryOf(const Shard& shard) {
  constexpr size_t kBookkeepingBytes = 160;  // The list's, the map's and the heap's.
  return sizeof shard + kBookkeepingBytes + shard.record.extents.capacity() * sizeof(Extent) +
         shard.checksums.capacity() * sizeof(std::vector<uint32_t>) +
         shard.record.pages() * sizeof(uint32_t);
}

}  // namespace

uint32_t Shard::DurableChecksum(uint64_t page) const {
  if (durable_last_checksum && page == (durable_length - 1) / kPageBytes) {
    return *durable_last_checksum;
  }
  return checksums[page / kChunkPages][page % kChunkPages];
}

void Shard::ExtendChecksums(uint64_t first_page, std::span<const uint32_t> added) {
  if (first_page * kPageBytes < durable_length) durable_last_checksum = DurableChecksum(first_page);
  checksums.resize(DivideUp(first_page + added.size(), kChunkPages));
  for (uint64_t page = first_page; !added.empty();) {
    std::vector<uint32_t>& chunk = checksums[page / kChunkPages];
    const size_t kept = page % kChunkPages;
    const size_t count = std::min(added.size(), kChunkPages - kept);
    REDFS_CHECK(chunk.size() >= kept);
    chunk.reserve(kept + count);  // Exactly, as MemoryOf() assumes.
    chunk.resize(kept + count);
    std::ranges::copy(added.first(count), &chunk[kept]);
    added = added.subspan(count);
    page += count;
  }
}

void Shard::Clear() {
  record.length = 0;
  record.extents.clear();
  checksums.clear();
  durable_length = 0;
  durable_last_checksum.reset();
}

ShardCache::Pinned ShardCache::Pin(ShardId id) {
  const auto [found, is_new] = positions_.try_emplace(id);
  Position& position = found->second;
  if (is_new) {
    position = pinned_.emplace(pinned_.end());
    position->id = id;
  } else if (position->pins == 0) {
    pinned_.splice(pinned_.end(), idle_, position);
    idle_bytes_ -= position->charge_bytes;
  }
  ++position->pins;
  return {&*position, {this, position}};
}

void ShardCache::Unpin(Position position) {
  if (position->deleting) deleting_unpinned_.NotifyAll();
  if (--position->pins > 0) return;
  if (position->record.length == 0) {
    positions_.erase(position->id);
    pinned_.erase(position);
    return;
  }
  position->charge_bytes = MemoryOf(*position);
  idle_bytes_ += position->charge_bytes;
  idle_.splice(idle_.end(), pinned_, position);
  while (idle_bytes_ > budget_bytes_) {
    idle_bytes_ -= idle_.front().charge_bytes;
    positions_.erase(idle_.front().id);
    idle_.pop_front();
  }
}

// Another call may load a part, and an append change it, while this one waits for the index. So a
// result is used only if its part is still missing, which for a pinned shard means unchanged.
Task<absl::Status> ShardCache::Load(Shard& shard, uint64_t first_page, uint64_t end_page) {
  if (!shard.loaded) {
    CO_ASSIGN_OR_RETURN(const std::string value, co_await Get(ShardKey(shard.id)));
    if (!shard.loaded && !value.empty()) {
      CO_ASSIGN_OR_RETURN(shard.record, ShardRecord::Decode(value));
      shard.durable_length = shard.record.length;
      shard.checksums.resize(shard.record.chunks());
    }
    shard.loaded = true;
  }
  const uint64_t end_chunk = std::min(DivideUp(end_page, kChunkPages), shard.record.chunks());
  for (uint64_t chunk = first_page / kChunkPages; chunk < end_chunk; ++chunk) {
    if (!shard.checksums[chunk].empty()) continue;
    CO_ASSIGN_OR_RETURN(const std::string value, co_await Get(ChecksumKey(shard.id, chunk)));
    if (!shard.checksums[chunk].empty()) continue;
    const uint64_t count = std::min(kChunkPages, shard.record.pages() - chunk * kChunkPages);
    CO_ASSIGN_OR_RETURN(shard.checksums[chunk], DecodeChecksums(value, count));
  }
  co_return absl::OkStatus();
}

Task<> ShardCache::AwaitOtherUsers(const Pinned& shard) {
  while (shard.get_deleter().position->pins > 1) co_await deleting_unpinned_.Wait();
}

Task<absl::StatusOr<std::string>> ShardCache::Get(std::string key) {
  index_lookups.Add();
  if (std::optional<std::string> value = index_.GetFromMemory(key)) co_return *std::move(value);
  absl::StatusOr<std::string> value;
  std::function<void()> read = [&] { value = index_.Get(key); };
  co_await readers_.Run(std::move(read));
  co_return value;
}

}  // namespace redfs::store
