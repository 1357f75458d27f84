#include "ec/group_writer.h"

#include <algorithm>
#include <array>

#include "store_client/page_summer.h"

namespace redfs {
namespace {

// Stripes leave at once while the nodes keep up. Behind this many steps they gather into larger
// appends, which cost less for each byte.
constexpr size_t kEagerSteps = 2;
constexpr uint64_t kMaxAppendBytes = 1 * kMiB;

// A long stream is encoded this many stripes at a time, unless it is this many steps behind.
constexpr uint64_t kStripesPerPiece = 4;
constexpr uint64_t kMaxBacklogSteps = 3;

}  // namespace

GroupWriter::GroupWriter(StoreClient& store, BufferPool& pool, WriterTag tag,
                         std::function<void()> on_progress)
    : store_(store), pool_(pool), tag_(std::move(tag)), on_progress_(std::move(on_progress)) {}

void GroupWriter::Append(Buffer bytes) {
  REDFS_CHECK(!finishing_);
  held_.Push(std::move(bytes));
  if (length() - planned_.striped_length >= planned_.geometry.stripe_bytes()) changed_.NotifyAll();
}

void GroupWriter::SetStreaming(bool streaming) {
  if (std::exchange(streaming_, streaming) && !streaming) changed_.NotifyAll();
}

void GroupWriter::RequestSync(uint64_t length) {
  sync_length_ = std::max(sync_length_, length);
  changed_.NotifyAll();
}

void GroupWriter::Finish() {
  finishing_ = true;
  changed_.NotifyAll();
}

void GroupWriter::Abort(const absl::Status& cause) {
  failure_.Update(cause);
  changed_.NotifyAll();
}

void GroupWriter::Close() {
  REDFS_CHECK(steps_.empty() && length() == durable_.length);
  finishing_ = true;
  durable_.closed = true;
  held_.DropBefore(length());
}

Task<absl::Status> GroupWriter::Run(Placement placement) {
  durable_ = {store_.NewId(), placement.geometry, std::move(placement.devices)};
  durable_.narrow = placement.narrow;
  planned_ = durable_;
  encoder_ = ColumnCoder::Encoder(planned_.geometry);
  while (failure_.ok()) {
    const bool only_tail_left =
        length() - planned_.striped_length < planned_.geometry.stripe_bytes();
    if (const uint64_t bytes = StripesToSend(); bytes > 0) {
      co_await SendStripes(bytes);
    } else if (only_tail_left && finishing_) {
      if (length() > planned_.striped_length) co_await SendShortStripe();
      break;
    } else if (only_tail_left && std::min(sync_length_, length()) > planned_.length) {
      co_await SendRedo();
    } else {
      co_await changed_.Wait();
    }
  }
  co_await sending_.Join();
  co_return failure_;
}

uint64_t GroupWriter::StripesToSend() const {
  const Geometry& geometry = planned_.geometry;
  const uint64_t most = RoundDown(kMaxAppendBytes, geometry.unit) * geometry.k;
  const uint64_t full = RoundDown(length() - planned_.striped_length, geometry.stripe_bytes());
  const bool eager = is_awaited() || (!streaming_ && steps_.size() < kEagerSteps);
  return eager || full >= most ? std::min(full, most) : 0;
}

// A program that writes one call at a time leaves the loop idle between its calls. Doing a step's
// work in pieces, with a look for the next call after each, fills those gaps.
Task<> GroupWriter::LetWritesIn() const {
  const uint64_t backlog = length() - planned_.striped_length;
  if (is_patient() && backlog < kMaxBacklogSteps * kMaxAppendBytes * planned_.geometry.k)
    co_await Yield();
}

// The appends for the next `bytes` of the stream, cut into stripes of `unit`.
Task<std::vector<ShardAppend>> GroupWriter::EncodeStripes(uint64_t bytes, uint32_t unit,
                                                          Buffer parity) const {
  const Geometry& geometry = planned_.geometry;
  const uint64_t shard_offset = planned_.striped_length / geometry.k;
  std::vector<ShardAppend> appends;
  std::vector<PageSummer> summers;
  for (uint32_t column = 0; column < geometry.width(); ++column) {
    appends.push_back({planned_.Column(column), shard_offset});
    summers.emplace_back(appends.back().location.shard, shard_offset);
  }
  const auto add = [&](uint32_t column, Buffer piece) {
    summers[column].Add(piece.view());
    BufferList& pieces = appends[column].bytes;
    if (pieces.empty() || !pieces.back().Absorb(piece)) pieces.push_back(std::move(piece));
  };

  // A stripe is encoded and summed in one go, while it is in the processor's cache.
  const size_t parity_unit = std::min<uint64_t>(unit, bytes);
  std::vector<BufferList> data(geometry.k);
  std::array<char*, kMaxParityShards> targets{};
  for (uint64_t stripe = 0; stripe * unit * geometry.k < bytes; ++stripe) {
    for (uint32_t column = 0; column < geometry.k; ++column) {
      const uint64_t start = planned_.striped_length + (((stripe * geometry.k) + column) * unit);
      data[column] = held_.View(start, start + unit);
    }
    const auto parity_at = [&](uint32_t row) {
      return parity.Slice((row * (parity.size() / geometry.m)) + (stripe * unit), parity_unit);
    };
    for (uint32_t row = 0; row < geometry.m; ++row) targets[row] = parity_at(row).data();
    encoder_->Apply(parity_unit, data, std::span(targets).first(geometry.m));
    for (uint32_t column = 0; column < geometry.k; ++column) {
      for (Buffer& piece : data[column]) add(column, std::move(piece));
    }
    for (uint32_t row = 0; row < geometry.m; ++row) add(geometry.k + row, parity_at(row));
    if ((stripe + 1) % kStripesPerPiece == 0) co_await LetWritesIn();
  }
  for (size_t i = 0; i < appends.size(); ++i) appends[i].checksums = summers[i].checksums();
  std::erase_if(appends, [](const ShardAppend& append) { return append.bytes.empty(); });
  co_return appends;
}

size_t GroupWriter::ParityBytes(uint64_t column_bytes) const {
  return column_bytes * std::max(1U, planned_.geometry.m);  // The pool has no empty buffers.
}

Task<> GroupWriter::SendStripes(uint64_t bytes) {
  const Geometry geometry = planned_.geometry;
  std::optional<Buffer> parity =
      pool_.TryAcquire(ParityBytes(bytes / geometry.k), MemoryLevel::kReserve);
  if (!parity) {
    // The pool may have room, yet no long run of it until this very group has freed some.
    bytes = geometry.stripe_bytes();
    parity = co_await pool_.Acquire(ParityBytes(geometry.unit), MemoryLevel::kReserve);
  }
  std::vector<ShardAppend> appends = co_await EncodeStripes(bytes, geometry.unit, *parity);
  for (ShardAppend& append : appends) append.patient = is_patient();
  planned_.striped_length += bytes;
  planned_.length = planned_.striped_length;
  planned_.redo.reset();
  co_await Launch(std::move(appends));
}

Task<> GroupWriter::SendShortStripe() {
  planned_.length = length();
  planned_.redo.reset();
  const uint32_t unit = planned_.short_unit();
  const Buffer parity = co_await pool_.Acquire(ParityBytes(unit), MemoryLevel::kReserve);
  std::vector<ShardAppend> appends = co_await EncodeStripes(planned_.tail_bytes(), unit, parity);
  co_await Launch(std::move(appends));
}

Task<> GroupWriter::SendRedo() {
  if (!planned_.redo) {
    // Successive redos of a group take turns on its devices.
    const GroupId id = store_.NewId();
    const uint64_t stripe = planned_.striped_length / planned_.geometry.stripe_bytes();
    std::vector<DeviceId> replicas;
    for (uint32_t i = 0; i <= planned_.geometry.m; ++i) {
      replicas.push_back(planned_.devices[(stripe + i) % planned_.devices.size()]);
    }
    planned_.redo = {{id.origin, id.serial}, std::move(replicas)};
  }
  const uint64_t offset = planned_.tail_bytes();
  const uint64_t page_start = RoundDown(offset, kPageBytes);
  PageSummer summer(planned_.redo->shard, page_start);
  for (const Buffer& piece : held_.View(planned_.striped_length + page_start, length())) {
    summer.Add(piece.view());
  }
  std::vector<ShardAppend> appends;
  for (const DeviceId device : planned_.redo->replicas) {
    appends.push_back({{device, planned_.redo->shard},
                       offset,
                       held_.View(planned_.length, length()),
                       summer.checksums()});
    appends.back().redo = true;
  }
  planned_.length = length();
  co_await Launch(std::move(appends));
}

Task<> GroupWriter::Launch(std::vector<ShardAppend> appends) {
  steps_.push_back({planned_, appends.size()});
  Step& step = steps_.back();
  for (ShardAppend& append : appends) {
    append.movable = true;
    sending_.Spawn(Send(step, std::move(append)));
    co_await LetWritesIn();
  }
}

Task<> GroupWriter::Send(Step& step, ShardAppend append) {
  const absl::Status status = co_await store_.Append(tag_, std::move(append));
  step.result.Update(status);
  if (--step.unanswered > 0) co_return;
  for (; !steps_.empty() && steps_.front().unanswered == 0; steps_.pop_front()) {
    Retire(steps_.front());
  }
  changed_.NotifyAll();
  on_progress_();
}

void GroupWriter::Retire(const Step& step) {
  failure_.Update(step.result);
  broken_ = broken_ || !step.result.ok();
  if (step.outcome.redo != durable_.redo) Discard(broken_ ? step.outcome.redo : durable_.redo);
  if (broken_) return;
  durable_ = step.outcome;
  held_.DropBefore(durable_.striped_length);
}

void GroupWriter::Discard(const std::optional<Redo>& redo) {
  if (!redo) return;
  for (const DeviceId device : redo->replicas) garbage_.push_back({device, redo->shard});
}

}  // namespace redfs
