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

}  // namespace

GroupWriter::GroupWriter(StoreClient& store, BufferPool& pool, WriterTag tag,
                         std::function<void()> on_progress)
    : store_(store), pool_(pool), tag_(tag), on_progress_(std::move(on_progress)) {}

void GroupWriter::Append(Buffer bytes) {
  REDFS_CHECK(!finishing_);
  held_.Push(std::move(bytes));
  if (length() - planned_.striped_length >= planned_.geometry.stripe_bytes()) changed_.NotifyAll();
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
      SendRedo();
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
  const bool awaited = finishing_ || sync_length_ > planned_.length;
  return awaited || full >= most || steps_.size() < kEagerSteps ? std::min(full, most) : 0;
}

// The appends for the next `bytes` of the stream, cut into stripes of `unit`.
std::vector<ShardAppend> GroupWriter::EncodeStripes(uint64_t bytes, uint32_t unit,
                                                    const Buffer& parity) const {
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
  }
  for (size_t i = 0; i < appends.size(); ++i) appends[i].checksums = summers[i].checksums();
  std::erase_if(appends, [](const ShardAppend& append) { return append.bytes.empty(); });
  return appends;
}

Task<> GroupWriter::SendStripes(uint64_t bytes) {
  const Geometry geometry = planned_.geometry;
  const size_t parity_bytes = std::max<size_t>(1, bytes / geometry.k * geometry.m);
  const Buffer parity = co_await pool_.Acquire(parity_bytes, MemoryLevel::kReserve);
  std::vector<ShardAppend> appends = EncodeStripes(bytes, geometry.unit, parity);
  planned_.striped_length += bytes;
  planned_.length = planned_.striped_length;
  planned_.redo.reset();
  Launch(std::move(appends));
}

Task<> GroupWriter::SendShortStripe() {
  planned_.length = length();
  planned_.redo.reset();
  const uint32_t unit = planned_.short_unit();
  const size_t parity_bytes = std::max<size_t>(1, size_t{unit} * planned_.geometry.m);
  const Buffer parity = co_await pool_.Acquire(parity_bytes, MemoryLevel::kReserve);
  Launch(EncodeStripes(planned_.tail_bytes(), unit, parity));
}

void GroupWriter::SendRedo() {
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
  }
  planned_.length = length();
  Launch(std::move(appends));
}

void GroupWriter::Launch(std::vector<ShardAppend> appends) {
  steps_.push_back({planned_});
  sending_.Spawn(Complete(steps_.back(), std::move(appends)));
}

Task<> GroupWriter::Complete(Step& step, std::vector<ShardAppend> appends) {
  std::vector<Task<absl::Status>> calls;
  calls.reserve(appends.size());
  for (ShardAppend& append : appends) calls.push_back(store_.Append(tag_, std::move(append)));
  step.result = co_await AllOf(std::move(calls));
  for (; !steps_.empty() && steps_.front().result; steps_.pop_front()) Retire(steps_.front());
  changed_.NotifyAll();
  on_progress_();
}

void GroupWriter::Retire(const Step& step) {
  const absl::Status result = step.result.value_or(absl::UnknownError("in flight"));
  failure_.Update(result);
  broken_ = broken_ || !result.ok();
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
