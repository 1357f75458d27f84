#include "ec/group_reader.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <tuple>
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

// What to expect of a read from a device, best first.
enum class Outlook : uint8_t { kPrompt, kSlow, kSuspect, kFailed };

Outlook OutlookOf(StoreClient& store, DeviceId device) {
  if (store.IsSuspect(device)) return Outlook::kSuspect;
  return store.IsSlow(device) ? Outlook::kSlow : Outlook::kPrompt;
}

Task<absl::Status> ReadRedo(StoreClient& store, const Redo& redo, uint64_t offset,
                            std::span<char> destination) {
  ShardRead read;
  read.Add(offset, destination);
  std::vector<DeviceId> left = redo.replicas;
  std::vector<DeviceId> late;
  const auto outlook = [&](DeviceId device) { return OutlookOf(store, device); };
  const std::function<bool()> has_alternative = [&] {
    return std::ranges::count(left, Outlook::kPrompt, outlook) > 0;
  };
  absl::Status failure;
  while (!left.empty() || !late.empty()) {
    std::vector<DeviceId>& choices = left.empty() ? late : left;
    const auto best = std::ranges::min_element(choices, {}, outlook);
    const ShardLocation location{*best, redo.shard};
    choices.erase(best);
    const absl::Status status = co_await store.Read(location, read, has_alternative);
    if (status.ok()) co_return status;
    if (absl::IsDeadlineExceeded(status)) {
      late.push_back(location.device);
    } else {
      KeepHopeful(failure, status);
    }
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
    const uint32_t k = group_.geometry.k;
    // Columns that are known to be out or slow are rebuilt without being asked.
    Range all;
    Range avoided;
    uint64_t prompt_bytes = 0;
    for (uint32_t i = 0; i < k; ++i) {
      Column& column = columns_[i];
      if (!column.is_wanted()) continue;
      column.avoided = OutlookOf(i) != Outlook::kPrompt && HasAlternative(i);
      all.Cover(column.wanted);
      if (column.avoided) {
        avoided.Cover(column.wanted);
      } else {
        prompt_bytes += column.wanted.length;
      }
    }
    // The sources of a rebuild hold the other columns too, unless those lie elsewhere in the unit.
    if (avoided.size() == 0 || prompt_bytes + (k * avoided.size()) < k * all.size()) {
      std::vector<Task<absl::Status>> reads;
      for (uint32_t i = 0; i < k; ++i) {
        Column& column = columns_[i];
        if (column.is_wanted() && !column.avoided) reads.push_back(Fetch(i, column.wanted));
      }
      const absl::Status status = co_await AllOf(std::move(reads));
      if (status.ok() && avoided.size() == 0) co_return status;
    }
    co_return co_await Rebuild();
  }

  bool met_damage() const { return met_damage_; }

 private:
  struct Column {
    bool is_wanted() const { return wanted.length > 0; }

    ShardRead wanted;  // Emptied once it has been delivered.
    ShardRead source;
    bool avoided = false;
    bool was_late = false;  // If it is asked again, it is waited for.
    bool failed = false;
  };

  // Offsets in the shards.
  struct Range {
    void Cover(const ShardRead& read) {
      from = std::min(from, read.offset);
      to = std::max(to, read.end());
    }
    uint64_t size() const { return to - std::min(from, to); }

    uint64_t from = UINT64_MAX;
    uint64_t to = 0;
  };

  Outlook OutlookOf(uint32_t column) {
    if (columns_[column].failed) return Outlook::kFailed;
    const Outlook outlook = redfs::OutlookOf(store_, group_.devices[column]);
    return columns_[column].was_late ? std::max(outlook, Outlook::kSlow) : outlook;
  }

  // Whether k other columns promise more than this one has shown.
  bool HasAlternative(uint32_t column) {
    const Outlook own = std::max(OutlookOf(column), Outlook::kSlow);
    uint32_t better = 0;
    for (uint32_t other = 0; other < columns_.size(); ++other) {
      if (other != column && OutlookOf(other) < own) ++better;
    }
    return better >= group_.geometry.k;
  }

  // Empties `read` if it succeeds.
  Task<absl::Status> Fetch(uint32_t column, ShardRead& read) {
    const auto has_alternative = [this, column] {
      return !columns_[column].was_late && HasAlternative(column);
    };
    absl::Status status;
    if (read.length > 0)
      status = co_await store_.Read(group_.Column(column), read, has_alternative);
    if (status.ok()) {
      read = {};
    } else if (absl::IsDeadlineExceeded(status) && !columns_[column].was_late) {
      columns_[column].was_late = true;
    } else {
      columns_[column].failed = true;
      met_damage_ = met_damage_ || absl::IsDataLoss(status);
      KeepHopeful(failure_, status);
    }
    co_return status;
  }

  Task<absl::Status> Rebuild() {
    Range range;
    for (const Column& column : columns_) {
      if (column.is_wanted()) range.Cover(column.wanted);
    }
    const uint32_t k = group_.geometry.k;
    const Buffer scratch = co_await pool_.Acquire(k * range.size(), MemoryLevel::kReserve);

    // Slot i of the scratch gets that range of the shard of sources[i]. A source that fails or is
    // late is replaced by the best of the others.
    std::vector<uint32_t> sources(k, kNoColumn);
    while (true) {
      std::vector<Task<absl::Status>> reads;
      for (uint32_t slot = 0; slot < k; ++slot) {
        if (sources[slot] != kNoColumn) continue;
        sources[slot] = BestSource(sources, range.from);
        if (sources[slot] == kNoColumn) co_return failure_;
        const std::span<char> memory = scratch.span().subspan(slot * range.size(), range.size());
        reads.push_back(FetchSource(sources[slot], range.from, memory));
      }
      const absl::Status status = co_await AllOf(std::move(reads));
      if (status.ok()) break;
      for (uint32_t& source : sources) {
        if (columns_[source].source.length > 0) source = kNoColumn;
      }
    }
    for (uint32_t column = 0; column < k; ++column) {
      if (columns_[column].is_wanted()) Deliver(column, sources, scratch, range.from);
    }
    co_return absl::OkStatus();
  }

  // Data columns come before parity, since they need no decoding.
  uint32_t BestSource(const std::vector<uint32_t>& taken, uint64_t from) {
    uint32_t best = kNoColumn;
    Outlook best_outlook = Outlook::kFailed;
    for (uint32_t column = 0; column < columns_.size(); ++column) {
      if (std::ranges::count(taken, column) > 0) continue;
      const Outlook outlook =
          group_.ColumnBytes(column) > from ? OutlookOf(column) : Outlook::kPrompt;
      if (outlook == Outlook::kPrompt) return column;
      if (outlook < best_outlook) std::tie(best, best_outlook) = std::pair(column, outlook);
    }
    return best;
  }

  // The data of a short stripe was encoded as if it were padded with zeros.
  Task<absl::Status> FetchSource(uint32_t column, uint64_t from, std::span<char> memory) {
    const uint64_t stored =
        std::clamp(group_.ColumnBytes(column), from, from + memory.size()) - from;
    std::ranges::fill(memory.subspan(stored), 0);
    columns_[column].source = {};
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
    const ColumnCoder& decoder = ColumnCoder::For(group_.geometry, sources, {&column, 1});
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
  bool met_damage_ = false;
};

Task<absl::Status> ReadStripes(StoreClient& store, BufferPool& pool, const Group& group,
                               uint64_t position, std::span<char> destination) {
  StripeRead read(store, pool, group, position, destination);
  const absl::Status status = co_await read.Run();
  const uint64_t first_page = position / kPageBytes;
  const uint64_t pages = DivideUp(position + destination.size(), kPageBytes) - first_page;
  if (status.ok() || !read.met_damage() || pages == 1) co_return status;
  // A bad page fails its whole request. More than m shards may each have some, in different rows.
  const uint64_t middle = (first_page + (pages / 2)) * kPageBytes;
  const std::span<char> first_half = destination.first(middle - position);
  CO_RETURN_IF_ERROR(co_await ReadStripes(store, pool, group, position, first_half));
  co_return co_await ReadStripes(store, pool, group, middle,
                                 destination.subspan(middle - position));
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
