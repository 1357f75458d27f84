#include "ec/stream_writer.h"

#include <algorithm>
#include <bit>

#include "base/metrics.h"

namespace redfs {
namespace {

Counter failovers("client_group_failovers_total");

constexpr uint64_t kMaxGroupBytes = 64 * kMiB;
constexpr uint64_t kMaxUnstripedBytes = 64 * kMiB;
// A writer that has gone this far without a sync is taken to be streaming.
constexpr uint64_t kStreamingBytes = 16 * kMiB;
constexpr uint64_t kStagingBytes = Geometry{}.stripe_bytes();

// Space that was freed a moment ago takes a heartbeat or two to come back.
constexpr Duration kNoSpaceGrace = std::chrono::seconds(3);
constexpr Duration kLongestPause = std::chrono::milliseconds(500);

}  // namespace

StreamWriter::Part::Part(StreamWriter& stream, uint64_t first_position)
    : start(first_position),
      writer(stream.store_, stream.pool_, stream.tag_,
             [this, &stream, seen = uint64_t{0}]() mutable {
               if (std::exchange(seen, writer.durable().length) < writer.durable().length) {
                 stream.failing_since_.reset();
               }
               stream.progressed_.NotifyAll();
             }) {}

StreamWriter::StreamWriter(StoreClient& store, BufferPool& pool, WriterTag tag, Duration io_timeout)
    : store_(store), pool_(pool), tag_(std::move(tag)), io_timeout_(io_timeout) {}

Task<> StreamWriter::Stop() {
  Fail(absl::CancelledError("the writer has stopped"));
  co_await scope_.Stop();
}

void StreamWriter::Fail(const absl::Status& cause) {
  failure_.Update(cause);
  for (Part& part : parts_) part.writer.Abort(failure_);
  progressed_.NotifyAll();
}

uint64_t StreamWriter::UnstripedBytes() const {
  uint64_t bytes = 0;
  for (const Part& part : parts_) {
    const Group& group = part.writer.durable();
    if (!group.closed) bytes += part.writer.length() - group.striped_length;
  }
  return bytes;
}

Task<absl::StatusOr<Buffer>> StreamWriter::Admit(Buffer bytes) {
  while (failure_.ok() && UnstripedBytes() >= kMaxUnstripedBytes) co_await progressed_.Wait();
  CO_RETURN_IF_ERROR(failure_);
  if (bytes.size() >= kStagingBytes) co_return bytes;

  if (staging_.size() < bytes.size()) {
    // Staging buffers start small, since most files do.
    staging_ = {};
    const uint64_t size =
        std::clamp(std::bit_ceil(std::max(bytes.size(), staged_bytes_)), kPageBytes, kStagingBytes);
    staging_ = co_await pool_.Acquire(size, MemoryLevel::kStaging);
  }
  Buffer copy = staging_.Slice(0, bytes.size());
  staging_ = staging_.From(bytes.size());
  staged_bytes_ += bytes.size();
  CopyPayload(bytes.view(), copy.data());
  co_return copy;
}

void StreamWriter::Append(Buffer bytes) {
  const uint64_t position = std::exchange(length_, length_ + bytes.size());
  if (!has_open_group()) {
    StartPart(parts_.end(), position, {std::move(bytes)}, /*finished=*/false);
    return;
  }
  const auto part = std::prev(parts_.end());
  part->writer.SetStreaming(length_ - sync_length_ >= kStreamingBytes);
  part->writer.Append(std::move(bytes));
  if (part->writer.length() >= part->limit) CutAt(part, part->limit);
}

void StreamWriter::Finish() {
  if (has_open_group()) parts_.back().writer.Finish();
  staging_ = {};
}

void StreamWriter::Reclaim() {
  if (has_open_group() && parts_.back().writer.is_at_rest()) Finish();
  staging_ = {};
  // Stripes that were waiting for company leave now.
  if (has_open_group()) parts_.back().writer.SetStreaming(false);
}

void StreamWriter::StartPart(Parts::iterator before, uint64_t start, BufferList bytes,
                             bool finished) {
  const auto part = parts_.emplace(before, *this, start);
  for (Buffer& piece : bytes) part->writer.Append(std::move(piece));
  if (finished) part->writer.Finish();
  if (sync_length_ > start) part->writer.RequestSync(sync_length_ - start);
  scope_.Spawn(Write(part));
}

// Ends the part's group at `length`, and gives the bytes beyond that to a new one.
void StreamWriter::CutAt(Parts::iterator part, uint64_t length) {
  const bool finished = part->writer.finishing();
  BufferList rest = part->writer.TakeFrom(length);
  part->writer.Finish();
  if (!rest.empty()) StartPart(std::next(part), part->end(), std::move(rest), finished);
}

Task<> StreamWriter::Write(Parts::iterator part) {
  GroupWriter& writer = part->writer;
  absl::StatusOr<Placement> placement = co_await Place();
  absl::Status status = placement.status();
  if (status.ok()) {
    part->limit = RoundDown(kMaxGroupBytes, placement->geometry.stripe_bytes());
    if (writer.length() >= part->limit) CutAt(part, part->limit);
    status = co_await writer.Run(*std::move(placement));
    if (!status.ok() && writer.length() > writer.durable().length) {
      failovers.Add();
      status = co_await PauseAfter(status);
    } else {
      status = absl::OkStatus();
    }
  }
  if (!status.ok()) Fail(status);
  // After a failure for good the bytes stay, for readers, until the owner gives them up.
  if (failure_.ok()) {
    CutAt(part, writer.durable().length);
    writer.Close();
  }
  progressed_.NotifyAll();
}

Task<absl::StatusOr<Placement>> StreamWriter::Place() {
  while (true) {
    CO_RETURN_IF_ERROR(failure_);
    absl::StatusOr<Placement> placement = co_await store_.Place(tag_.policy);
    if (placement.ok()) co_return placement;
    CO_RETURN_IF_ERROR(co_await PauseAfter(placement.status()));
  }
}

// Returns `failure` if it is time to give up, and else OK after a pause that grows.
Task<absl::Status> StreamWriter::PauseAfter(absl::Status failure) {
  if (!failure_.ok() || store_.stopping()) co_return failure;
  if (absl::IsPermissionDenied(failure)) co_return WithErrno(failure, EIO);
  const Instant now = Clock::now();
  const Duration failing_for = now - failing_since_.value_or(now);
  failing_since_ = now - failing_for;
  if (ErrnoOf(failure) == ENOSPC && failing_for >= kNoSpaceGrace &&
      (!store_.SpaceIsComing() || failing_for >= io_timeout_)) {
    co_return failure;
  }
  if (failing_for >= io_timeout_) co_return WithErrno(failure, EIO);
  co_await scope_.Sleep(std::min(failing_for, kLongestPause));
  co_return absl::OkStatus();
}

Task<absl::Status> StreamWriter::Sync(uint64_t length) {
  sync_length_ = length;
  for (Part& part : parts_) {
    if (part.start < length) part.writer.RequestSync(length - part.start);
  }
  const auto settled = [length](const Part& part) {
    const Group& group = part.writer.durable();
    if (part.start >= length || group.closed) return true;
    if (part.writer.finishing() && part.end() <= length) return false;
    return part.start + group.length >= std::min(length, part.end());
  };
  while (failure_.ok() && !std::ranges::all_of(parts_, settled)) co_await progressed_.Wait();
  co_return failure_;
}

std::vector<StreamWriter::Run> StreamWriter::Locate(uint64_t position, uint64_t length) const {
  std::vector<Run> runs;
  for (const Part& part : parts_) {
    if (part.end() <= position || part.start >= position + length) continue;
    const Group& group = part.writer.durable();
    const uint64_t from = std::max(position, part.start) - part.start;
    const uint64_t to = std::min(position + length, part.end()) - part.start;
    const uint64_t stored = std::clamp(group.closed ? to : group.striped_length, from, to);
    if (from < stored) runs.push_back({stored - from, {}, std::make_shared<Group>(group), from});
    if (stored == to) continue;
    for (Buffer& piece : part.writer.held().View(stored, to)) {
      runs.push_back({piece.size(), std::move(piece)});
    }
  }
  return runs;
}

void StreamWriter::Resolve(const Extent& extent, std::vector<Extent>& resolved) const {
  uint64_t position = extent.position;
  const uint64_t end = position + extent.length;
  for (auto part = parts_.begin(); position < end; ++part) {
    REDFS_CHECK(part != parts_.end() && part->start <= position);
    if (part->end() <= position) continue;
    const Group& group = part->writer.durable();
    const uint64_t stop = std::min(end, part->end());
    REDFS_CHECK(stop <= part->start + group.length);
    resolved.push_back({extent.offset + (position - extent.position), stop - position, group.id,
                        position - part->start});
    position = stop;
  }
}

StreamWriter::Changes StreamWriter::TakeChanges(uint64_t length) {
  Changes changes;
  for (Part& part : parts_) {
    Group group = part.writer.durable();
    if (part.start >= length && part.end() > length) break;
    // A closed group that no extent names is deleted, so one whose last extents are for a later
    // commit must stay open until then.
    group.closed = (group.closed || scope_.stopping()) && part.end() <= length;
    if (group.id != GroupId{} && group != part.reported) changes.groups.push_back(group);
    part.reported = std::move(group);
    for (const ShardLocation& shard : part.writer.TakeGarbage()) changes.garbage.push_back(shard);
  }
  return changes;
}

void StreamWriter::ForgetClosed() {
  parts_.remove_if([](const Part& part) { return part.reported.closed; });
}

}  // namespace redfs
