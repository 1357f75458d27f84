#include "ec/group_reader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/metrics.h"
#include "base/sync.h"
#include "ec/code.h"

namespace redfs {
namespace {

Counter rebuilt_bytes("client_rebuilt_bytes_total");

// Keeps a request, with the ends of its first and last page, within the transport's limit.
constexpr size_t kMaxRunBytes = 2 * kMiB;

// Of two failures, the one to report: a node that may come back matters most.
void KeepHopeful(absl::Status& kept, const absl::Status& failure) {
  if (kept.ok() || absl::IsUnavailable(failure)) kept = failure;
}

Task<absl::Status> ReadRedo(StoreClient& store, const Redo& redo, uint64_t offset,
                            std::span<char> destination) {
  ShardRead read;
  read.Add(offset, destination);
  std::vector<DeviceId> replicas = redo.replicas;
  std::ranges::stable_partition(replicas, [&](DeviceId id) { return !store.IsSuspect(id); });
  absl::Status failure;
  for (const DeviceId device : replicas) {
    const ShardLocation location{device, redo.shard};
    const absl::Status status = co_await store.Read(location, read);
    if (status.ok()) co_return status;
    KeepHopeful(failure, status);
  }
  co_return failure;
}

// One read of full stripes and the short one.
class StripeRead {
 public:
  StripeRead(StoreClient& store, BufferPool& pool, const Group& group, uint64_t position,
             std::span<char> destination)
      : store_(store), pool_(pool), group_(group), columns_(group.geometry.width()) {
    const Geometry& geometry = group.geometry;
    while (!destination.empty()) {
      const uint64_t stripe = RoundDown(position, geometry.stripe_bytes());
      const uint64_t unit = stripe < group.striped_length ? geometry.unit : group.short_unit();
      const uint64_t in_unit = (position - stripe) % unit;
      const size_t size = std::min<uint64_t>(destination.size(), unit - in_unit);
      columns_[(position - stripe) / unit].wanted.Add((stripe / geometry.k) + in_unit,
                                                      destination.first(size));
      position += size;
      destination = destination.subspan(size);
    }
  }

  Task<absl::Status> Run() {
    // If whole stripes are wanted and a column is known to be out, rebuilding will fetch the other
    // columns anyway.
    const auto data = std::span(columns_).first(group_.geometry.k);
    const bool whole_stripes = std::ranges::all_of(data, &Column::is_wanted);
    bool degraded = false;
    for (uint32_t i = 0; whole_stripes && i < data.size(); ++i) {
      degraded = degraded || store_.IsSuspect(group_.devices[i]);
    }
    if (!degraded) {
      std::vector<Task<absl::Status>> reads;
      for (uint32_t i = 0; i < data.size(); ++i) {
        if (data[i].is_wanted()) reads.push_back(Fetch(i, data[i].wanted));
      }
      const absl::Status status = co_await AllOf(std::move(reads));
      if (status.ok()) co_return status;
    }
    co_return co_await Rebuild();
  }

 private:
  struct Column {
    bool is_wanted() const { return wanted.length > 0; }

    ShardRead wanted;  // Emptied once it has been delivered.
    ShardRead source;
    bool failed = false;
  };

  // Empties `read` if it succeeds.
  Task<absl::Status> Fetch(uint32_t column, ShardRead& read) {
    absl::Status status;
    if (read.length > 0) status = co_await store_.Read(group_.Column(column), read);
    if (status.ok()) {
      read = {};
    } else {
      columns_[column].failed = true;
      KeepHopeful(failure_, status);
    }
    co_return status;
  }

  Task<absl::Status> Rebuild() {
    uint64_t from = UINT64_MAX;
    uint64_t to = 0;
    for (const Column& column : columns_) {
      if (!column.is_wanted()) continue;
      from = std::min(from, column.wanted.offset);
      to = std::max(to, column.wanted.end());
    }
    const uint32_t k = group_.geometry.k;
    const Buffer scratch = co_await pool_.Acquire(k * (to - from), MemoryLevel::kReserve);

    // Slot i of the scratch gets shard bytes [from, to) of sources[i]. A source that fails is
    // replaced by the next candidate.
    std::vector<uint32_t> candidates = CandidatesBestLast(from);
    std::vector<uint32_t> sources(k, kNoColumn);
    while (true) {
      std::vector<Task<absl::Status>> reads;
      for (uint32_t slot = 0; slot < k; ++slot) {
        if (sources[slot] != kNoColumn && !columns_[sources[slot]].failed) continue;
        if (candidates.empty()) co_return failure_;
        sources[slot] = candidates.back();
        candidates.pop_back();
        const std::span<char> memory = scratch.span().subspan(slot * (to - from), to - from);
        reads.push_back(FetchSource(sources[slot], from, memory));
      }
      const absl::Status status = co_await AllOf(std::move(reads));
      if (status.ok()) break;
    }
    for (uint32_t column = 0; column < k; ++column) {
      if (columns_[column].is_wanted()) Deliver(column, sources, scratch, from);
    }
    co_return absl::OkStatus();
  }

  std::vector<uint32_t> CandidatesBestLast(uint64_t from) {
    std::vector<uint32_t> candidates;
    for (auto column = static_cast<uint32_t>(columns_.size()); column-- > 0;) {
      if (!columns_[column].failed) candidates.push_back(column);
    }
    std::ranges::stable_partition(candidates, [&](uint32_t column) {
      return group_.ColumnBytes(column) > from && store_.IsSuspect(group_.devices[column]);
    });
    return candidates;
  }

  // The data of a short stripe was encoded as if it were padded with zeros.
  Task<absl::Status> FetchSource(uint32_t column, uint64_t from, std::span<char> memory) {
    const uint64_t stored =
        std::clamp(group_.ColumnBytes(column), from, from + memory.size()) - from;
    std::ranges::fill(memory.subspan(stored), 0);
    columns_[column].source.Add(from, memory.first(stored));
    return Fetch(column, columns_[column].source);
  }

  void Deliver(uint32_t column, const std::vector<uint32_t>& sources, const Buffer& scratch,
               uint64_t from) {
    const ShardRead& wanted = columns_[column].wanted;
    std::vector<char*> inputs(sources.size());
    for (size_t slot = 0; slot < inputs.size(); ++slot) {
      inputs[slot] =
          scratch.data() + (slot * (scratch.size() / inputs.size())) + (wanted.offset - from);
    }
    const size_t own_slot = std::ranges::find(sources, column) - sources.begin();
    const ColumnCoder decoder(group_.geometry, sources, {&column, 1});
    for (const std::span<char> destination : wanted.destinations) {
      char* output = destination.data();
      if (own_slot < sources.size()) {
        CopyPayload({inputs[own_slot], destination.size()}, output);
      } else {
        decoder.Apply(destination.size(), inputs, {&output, 1});
        rebuilt_bytes.Add(destination.size());
      }
      for (char*& input : inputs) input += destination.size();
    }
  }

  static constexpr uint32_t kNoColumn = UINT32_MAX;

  StoreClient& store_;
  BufferPool& pool_;
  const Group& group_;
  std::vector<Column> columns_;
  absl::Status failure_;
};

Task<absl::Status> ReadStripes(StoreClient& store, BufferPool& pool, const Group& group,
                               uint64_t position, std::span<char> destination) {
  StripeRead read(store, pool, group, position, destination);
  co_return co_await read.Run();
}

}  // namespace

Task<absl::Status> ReadGroup(StoreClient& store, BufferPool& pool, const Group& group,
                             uint64_t position, std::span<char> destination) {
  if (position > group.length || destination.size() > group.length - position) {
    co_return absl::DataLossError(
        fmt::format("an extent reaches past the end of group {}", ToString(group.id)));
  }
  const uint64_t stripes_end = group.redo ? group.striped_length : group.length;
  std::vector<Task<absl::Status>> parts;
  while (!destination.empty() && position < stripes_end) {
    const size_t size = std::min({destination.size(), stripes_end - position, kMaxRunBytes});
    parts.push_back(ReadStripes(store, pool, group, position, destination.first(size)));
    position += size;
    destination = destination.subspan(size);
  }
  if (!destination.empty() && group.redo) {
    parts.push_back(ReadRedo(store, *group.redo, position - stripes_end, destination));
  }
  co_return co_await AllOf(std::move(parts));
}

}  // namespace redfs
