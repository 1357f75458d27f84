#include "server/store/upkeep_rebuild.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/metrics.h"
#include "ec/code.h"
#include "ec/group_reader.h"
#include "proto/meta_wire.h"
#include "server/store/upkeep_check.h"
#include "store_client/page_summer.h"

namespace redfs::store {
namespace {

Counter rebuild_read_bytes("upkeep_rebuild_read_bytes_total");
Counter written_bytes("upkeep_rebuild_written_bytes_total");

// The columns are rebuilt a slab at a time: the same range of each, in one buffer of this size.
constexpr uint64_t kSlabBytes = 4 * kMiB;
constexpr uint64_t kMaxRowBytes = 1 * kMiB;
constexpr size_t kSlabsInFlight = 4;

// A range of shard offsets, with a row of memory for each source and then for each target.
struct Slab {
  char* Row(size_t row) const { return memory.data() + (row * row_bytes) + skipped; }
  uint64_t size() const { return to - from; }
  Slab Part(uint64_t part_from, uint64_t part_to) const {
    return {memory, row_bytes, part_from, part_to, skipped + (part_from - from)};
  }

  Buffer memory;
  uint64_t row_bytes = 0;
  uint64_t from = 0;
  uint64_t to = 0;
  uint64_t skipped = 0;  // At the start of each row.
};

class Rebuild {
 public:
  Rebuild(UpkeepTools tools, const wire::RebuildRequest& request, Group before, Group after)
      : tools_(tools),
        tag_{InodeId{request.inode()}, MountId{request.writer()}},
        before_(std::move(before)),
        after_(std::move(after)),
        sources_(before_.geometry.width()) {
    std::set<ShardLocation> unsound;
    for (const wire::ShardOnDevice& shard : request.unsound()) unsound.insert(FromWire(shard));
    for (uint32_t column = 0; column < sources_.size(); ++column) {
      sources_[column].unsound = unsound.contains(before_.Column(column));
      if (after_.Column(column) != before_.Column(column) && after_.ColumnBytes(column) > 0) {
        targets_.push_back(column);
        length_ = std::max(length_, after_.ColumnBytes(column));
      }
    }
  }

  Task<absl::StatusOr<wire::RebuildReply>> Run() {
    CO_RETURN_IF_ERROR(co_await MakeColumns());
    if (after_.redo != before_.redo) CO_RETURN_IF_ERROR(co_await MakeRedo());
    co_return reply_;
  }

 private:
  struct Source {
    bool unsound = false;  // Then it is the last resort.
    absl::Status absent;   // Not OK once no part of it is worth asking for.
  };

  Task<absl::Status> MakeColumns() {
    for (const uint32_t column : targets_) {
      CO_RETURN_IF_ERROR(co_await tools_.store.ConnectTo(after_.devices[column]));
    }
    const uint64_t rows = before_.geometry.k + targets_.size();
    const uint64_t row_bytes = std::min(kMaxRowBytes, RoundDown(kSlabBytes / rows, kPageBytes));
    TaskScope slabs;
    for (uint64_t from = 0; from < length_ && failure_.ok(); from += row_bytes) {
      while (in_flight_ == kSlabsInFlight) co_await changed_.Wait();
      Slab slab{.from = from, .to = std::min(length_, from + row_bytes)};
      slab.row_bytes = RoundUp(slab.size(), kPageBytes);
      slab.memory = co_await tools_.pool.Acquire(rows * slab.row_bytes, MemoryLevel::kRequest);
      ++in_flight_;
      slabs.Spawn(MakeSlab(std::move(slab)));
    }
    co_await slabs.Join();
    co_return failure_;
  }

  Task<> MakeSlab(Slab slab) {
    failure_.Update(co_await Fill(slab));
    std::vector<Task<absl::Status>> appends;
    for (size_t i = 0; i < targets_.size() && failure_.ok(); ++i) {
      const uint64_t size = StoredBytes(targets_[i], slab);
      if (size == 0) continue;
      const Buffer row = slab.memory.Slice(TargetRow(slab, i) - slab.memory.data(), size);
      appends.push_back(Append(Prepare(after_.Column(targets_[i]), slab.from, row)));
    }
    // A shard's appends must leave in order. These do so before any other coroutine resumes.
    while (sent_up_to_ != slab.from) co_await changed_.Wait();
    sent_up_to_ = slab.to;
    changed_.NotifyAll();
    if (failure_.ok()) failure_.Update(co_await AllOf(std::move(appends)));
    --in_flight_;
    changed_.NotifyAll();
  }

  // Fills the rows of the targets.
  Task<absl::Status> Fill(Slab slab) {
    std::vector<uint32_t> columns;
    std::vector<char*> rows;
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (!sources_[targets_[i]].unsound) {
        const absl::Status copied = co_await Read(targets_[i], slab, TargetRow(slab, i));
        if (copied.ok()) continue;
      }
      columns.push_back(targets_[i]);
      rows.push_back(TargetRow(slab, i));
    }
    if (columns.empty()) co_return absl::OkStatus();

    const absl::Status status = co_await Decode(slab, columns, rows);
    if (!absl::IsDataLoss(status) || slab.size() <= kPageBytes) co_return status;
    const uint64_t middle = slab.from + RoundUp(slab.size() / 2, kPageBytes);
    CO_RETURN_IF_ERROR(co_await Fill(slab.Part(slab.from, middle)));
    co_return co_await Fill(slab.Part(middle, slab.to));
  }

  // DataLoss means that some sources are corrupt in this range, and may be sound in a part of it.
  Task<absl::Status> Decode(const Slab& slab, const std::vector<uint32_t>& columns,
                            const std::vector<char*>& rows) {
    std::vector<uint32_t> candidates(sources_.size());
    std::iota(candidates.begin(), candidates.end(), 0);
    std::ranges::stable_partition(candidates, [&](uint32_t column) {
      return !sources_[column].unsound || StoredBytes(column, slab) == 0;
    });
    const uint32_t k = before_.geometry.k;
    std::vector<uint32_t> chosen(k);
    std::vector<char*> inputs;
    std::vector<Task<absl::Status>> reads;
    Draw draw{.candidates = candidates};
    for (uint32_t row = 0; row < k; ++row) {
      inputs.push_back(slab.Row(row));
      reads.push_back(ReadAny(draw, slab, slab.Row(row), chosen[row]));
    }
    const absl::Status status = co_await AllOf(std::move(reads));
    if (!status.ok()) co_return draw.failure;
    ColumnCoder(before_.geometry, chosen, columns).Apply(slab.size(), inputs, rows);
    co_return status;
  }

  // The columns that the rows of one slab draw their sources from, best first.
  struct Draw {
    std::span<const uint32_t> candidates;
    absl::Status failure;
  };

  Task<absl::Status> ReadAny(Draw& draw, const Slab& slab, char* row, uint32_t& column) {
    while (!draw.candidates.empty()) {
      column = draw.candidates.front();
      draw.candidates = draw.candidates.subspan(1);
      const absl::Status status = co_await Read(column, slab, row);
      if (status.ok()) co_return status;
      if (!absl::IsDataLoss(draw.failure)) draw.failure = status;
    }
    co_return absl::NotFoundError("no source is left");
  }

  // The data of a short stripe was encoded as if it were padded with zeros.
  Task<absl::Status> Read(uint32_t column, const Slab& slab, char* row) {
    const uint64_t size = StoredBytes(column, slab);
    std::fill(row + size, row + slab.size(), 0);
    if (size == 0) co_return absl::OkStatus();
    Source& source = sources_[column];
    CO_RETURN_IF_ERROR(source.absent);
    ShardRead read;
    read.Add(slab.from, {row, size});
    const absl::Status status = co_await tools_.store.Read(before_.Column(column), read);
    if (status.ok()) {
      CountRead(size);
      co_return status;
    }
    if (!std::exchange(source.unsound, true) && MeansDamage(status)) {
      *reply_.add_damaged() = ToWire(before_.Column(column));
    }
    if (MeansDamage(status) && !absl::IsNotFound(status)) {
      co_return absl::DataLossError(status.message());
    }
    source.absent = status;
    co_return status;
  }

  Task<absl::Status> MakeRedo() {
    for (const DeviceId device : after_.redo->replicas) {
      CO_RETURN_IF_ERROR(co_await tools_.store.ConnectTo(device));
    }
    if (before_.tail_bytes() == 0) co_return absl::OkStatus();
    const Buffer tail = co_await tools_.pool.Acquire(before_.tail_bytes(), MemoryLevel::kRequest);
    const absl::Status whole = co_await ReadTail(0, tail.span());
    for (uint64_t offset = 0; !whole.ok() && offset < tail.size(); offset += kPageBytes) {
      const uint64_t size = std::min(kPageBytes, tail.size() - offset);
      CO_RETURN_IF_ERROR(co_await ReadTail(offset, tail.span().subspan(offset, size)));
    }
    CountRead(tail.size());
    std::vector<Task<absl::Status>> appends;
    for (const DeviceId device : after_.redo->replicas) {
      ShardAppend append = Prepare({device, after_.redo->shard}, 0, tail);
      appends.push_back(Append(std::move(append)));
    }
    co_return co_await AllOf(std::move(appends));
  }

  Task<absl::Status> ReadTail(uint64_t offset, std::span<char> memory) {
    return ReadGroup(tools_.store, tools_.pool, before_, before_.striped_length + offset, memory);
  }

  static ShardAppend Prepare(const ShardLocation& location, uint64_t offset, const Buffer& bytes) {
    PageSummer summer(location.shard, offset);
    summer.Add(bytes.view());
    return {location, offset, {bytes}, summer.checksums()};
  }

  Task<absl::Status> Append(ShardAppend append) {
    const uint64_t size = TotalSize(append.bytes);
    append.patient = append.offset + size < length_;  // Only the last is waited for.
    CO_RETURN_IF_ERROR(co_await tools_.store.Append(tag_, std::move(append)));
    written_bytes.Add(size);
    reply_.set_written_bytes(reply_.written_bytes() + size);
    co_return absl::OkStatus();
  }

  void CountRead(uint64_t size) {
    rebuild_read_bytes.Add(size);
    reply_.set_read_bytes(reply_.read_bytes() + size);
  }

  uint64_t StoredBytes(uint32_t column, const Slab& slab) const {
    return std::clamp(before_.ColumnBytes(column), slab.from, slab.to) - slab.from;
  }
  char* TargetRow(const Slab& slab, size_t target) const {
    return slab.Row(before_.geometry.k + target);
  }

  const UpkeepTools tools_;
  const WriterTag tag_;
  const Group before_;
  const Group after_;
  std::vector<Source> sources_;    // By column.
  std::vector<uint32_t> targets_;  // The columns to make.
  uint64_t length_ = 0;            // Of the longest of them.
  size_t in_flight_ = 0;
  uint64_t sent_up_to_ = 0;
  absl::Status failure_;
  Condition changed_;
  wire::RebuildReply reply_;
};

}  // namespace

Task<absl::StatusOr<wire::RebuildReply>> RebuildShards(UpkeepTools tools,
                                                       const wire::RebuildRequest& request) {
  CO_ASSIGN_OR_RETURN(Group before, FromWire(request.before()));
  CO_ASSIGN_OR_RETURN(Group after, FromWire(request.after()));
  if (before.geometry != after.geometry || before.length != after.length ||
      before.striped_length != after.striped_length ||
      before.redo.has_value() != after.redo.has_value()) {
    co_return absl::InvalidArgumentError("a rebuild changes only where a group's shards are");
  }
  Rebuild rebuild(tools, request, std::move(before), std::move(after));
  co_return co_await rebuild.Run();
}

}  // namespace redfs::store
