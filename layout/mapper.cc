#include "layout/mapper.h"

#include <algorithm>

#include "ec/group_reader.h"

namespace redfs {
namespace {

// A read of a badly fragmented range goes out in rounds of this many pieces.
constexpr size_t kMaxPiecesInFlight = 1024;

// Bytes that have to come from a group's shards.
struct StoredPiece {
  std::shared_ptr<const Group> group;
  uint64_t position = 0;
  std::span<char> destination;
};

// Fills in at once what needs no network: holes, inline bytes and bytes that are still in memory.
class Mapper {
 public:
  Mapper(const CommittedLayout& committed, const FileWriter* writer, uint64_t offset,
         std::span<char> destination)
      : committed_(committed), writer_(writer), offset_(offset), destination_(destination) {}

  std::vector<StoredPiece> Map() && {
    MapLayer(writer_ != nullptr ? kNewest : kCommitted, offset_, offset_ + destination_.size());
    const std::string_view inlined =
        writer_ != nullptr ? writer_->inline_data() : committed_.state().inline_data;
    if (offset_ < inlined.size()) {
      CopyPayload(inlined.substr(offset_, destination_.size()), destination_.data());
    }
    return std::move(pieces_);
  }

 private:
  enum Layer : uint8_t { kNewest, kCommitting, kCommitted, kNothing };

  // What a layer does not cover shows through from the one below.
  void MapLayer(int layer, uint64_t from, uint64_t to) {  // NOLINT(misc-no-recursion): 4 deep.
    if (from == to) return;
    if (layer == kNothing) {
      std::ranges::fill(Memory(from, to - from), 0);
      return;
    }
    for (const Extent& extent : ExtentsOf(layer).Find(from, to)) {
      MapLayer(layer + 1, from, extent.offset);
      if (extent.is_hole()) {
        MapLayer(kNothing, extent.offset, extent.end());
      } else if (layer == kCommitted) {
        pieces_.push_back({committed_.FindGroup(extent.group), extent.position,
                           Memory(extent.offset, extent.length)});
      } else {
        MapStream(extent);
      }
      from = extent.end();
    }
    MapLayer(layer + 1, from, to);
  }

  const ExtentMap& ExtentsOf(int layer) const {
    if (layer == kCommitted) return committed_.extents();
    return layer == kNewest ? writer_->newest() : writer_->committing();
  }

  void MapStream(const Extent& extent) {
    uint64_t offset = extent.offset;
    for (StreamWriter::Run& run : writer_->stream().Locate(extent.position, extent.length)) {
      const std::span<char> memory = Memory(offset, run.length);
      if (run.group) {
        pieces_.push_back({std::move(run.group), run.position, memory});
      } else {
        CopyPayload(run.memory.view(), memory.data());
      }
      offset += run.length;
    }
    REDFS_CHECK(offset == extent.end());
  }

  std::span<char> Memory(uint64_t offset, uint64_t length) const {
    return destination_.subspan(offset - offset_, length);
  }

  const CommittedLayout& committed_;
  const FileWriter* writer_;
  uint64_t offset_;
  std::span<char> destination_;
  std::vector<StoredPiece> pieces_;
};

}  // namespace

Task<absl::Status> MapAndRead(DataLoop& loop, InodeId inode, const CommittedLayout& committed,
                              const FileWriter* writer, uint64_t offset,
                              std::span<char> destination) {
  const std::vector<StoredPiece> pieces = Mapper(committed, writer, offset, destination).Map();
  std::vector<Task<absl::Status>> reads;
  absl::Status status;
  for (const StoredPiece& piece : pieces) {
    if (!piece.group) co_return absl::DataLossError("an extent names a group that is not recorded");
    reads.push_back(
        ReadGroup(loop.store(), loop.pool(), *piece.group, piece.position, piece.destination));
    if (reads.size() == kMaxPiecesInFlight || &piece == &pieces.back()) {
      status = co_await AllOf(std::move(reads));
      if (!status.ok()) break;
      reads = std::vector<Task<absl::Status>>();
    }
  }
  for (const StoredPiece& piece : pieces) {
    if (!piece.group) continue;
    const std::vector<DamageReport> reports = loop.store().bad_reads().Take(inode, *piece.group);
    for (const DamageReport& report : reports) co_await loop.ReportDamage(report);
  }
  co_return status;
}

}  // namespace redfs
