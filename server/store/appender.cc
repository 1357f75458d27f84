#include "server/store/appender.h"

#include <algorithm>
#include <cstring>

#include "base/metrics.h"
#include "proto/page_checksum.h"

namespace redfs::store {
namespace {

// Further arrivals go into the next transaction.
constexpr size_t kMaxTransactionAppends = 1024;

// The throttle: no transaction is admitted while this much is in flight.
constexpr uint64_t kMaxBytesInFlight = 32 * kMiB;

Counter appended_bytes("store_appended_bytes_total");
Counter direct_bytes("store_direct_bytes_total");
Counter deferred_bytes("store_deferred_bytes_total");
Counter submissions("store_submissions_total");

// How an append falls on its shard's pages.
struct Split {
  explicit Split(const Append& append)
      : end(append.offset + append.payload.size()),
        first_page(append.offset / kPageBytes),
        body_page(DivideUp(append.offset, kPageBytes)),
        end_page(DivideUp(end, kPageBytes)),
        head_bytes(std::min(end, body_page * kPageBytes) - append.offset),
        body_bytes(append.payload.size() - head_bytes) {}

  uint64_t pages() const { return end_page - first_page; }
  uint64_t body_pages() const { return end_page - body_page; }

  uint64_t end;
  uint64_t first_page;
  uint64_t body_page;
  uint64_t end_page;
  uint64_t head_bytes;
  uint64_t body_bytes;
};

absl::Status CheckPage(const Append& append, uint64_t page, std::string_view bytes) {
  const uint32_t expected = append.checksums[page - append.offset / kPageBytes];
  if (PageChecksum(append.shard, page, bytes) == expected) return absl::OkStatus();
  return absl::DataLossError(
      fmt::format("page {} of shard {} fails its checksum", page, ToString(append.shard)));
}

// Checks all that can be checked without the shard.
absl::Status Validate(const Append& append, const Split& split) {
  if (append.offset > kMaxShardBytes || split.end > kMaxShardBytes) {
    return absl::OutOfRangeError(fmt::format("a shard holds at most {} bytes", kMaxShardBytes));
  }
  if (append.payload.empty() || append.checksums.size() != split.pages()) {
    return absl::InvalidArgumentError("an append needs bytes, and a checksum for each page");
  }
  const std::string_view body = append.payload.view().substr(split.head_bytes);
  for (uint64_t i = 0; i < split.body_pages(); ++i) {
    RETURN_IF_ERROR(
        CheckPage(append, split.body_page + i, body.substr(i * kPageBytes, kPageBytes)));
  }
  return absl::OkStatus();
}

absl::Status NotAtEndError(const Append& append, uint64_t length) {
  return absl::OutOfRangeError(fmt::format("cannot append at {} to shard {}, which has {} bytes",
                                           append.offset, ToString(append.shard), length));
}

}  // namespace

// One append on its way. It lives in the frame of Run(), which goes on once it is finished.
struct Appender::Pending {
  void Finish(absl::Status result) {
    status = std::move(result);
    finished.NotifyAll();
  }

  // The body as whole pages. Valid once the append is placed.
  std::span<char> body() const { return {append.payload.data(), split.body_pages() * kPageBytes}; }

  PageOwner OwnerOf(uint64_t page) const { return {append.shard, page, append.lifetime}; }

  // Calls `visit` with each piece of the body.
  template <typename Visit>
  void ForEachPiece(Visit visit) const {
    const DeviceIo whole{0, body(), OwnerOf(split.body_page)};
    uint64_t done = 0;
    for (const Extent& extent : extents) {
      DeviceIo piece = whole.Part(done, extent.pages);
      piece.page = extent.first;
      visit(piece);
      done += extent.pages;
    }
  }

  Append& append;
  Split split;
  Shard& shard;
  Buffer head;      // The new image of the page that the head fills up, if there is a head.
  Extents extents;  // The body's.
  bool repeat = false;
  absl::Status status;
  Condition finished;
};

struct Appender::Transaction {
  uint64_t number = 0;
  std::vector<Pending*> appends;
  uint64_t bytes = 0;  // Of all the pages that it touches.
  bool defer_bodies = false;
};

Task<absl::Status> Appender::Run(Append append) {
  CO_RETURN_IF_ERROR(parts_.health.hang());
  const Split split(append);
  CO_RETURN_IF_ERROR(Validate(append, split));
  const ShardCache::Pinned shard = parts_.cache.Pin(append.shard);
  if (shard->deleting) co_return NotAtEndError(append, 0);

  Pending pending{append, split, *shard};
  ++shard->appends;
  arrivals_.push_back(&pending);
  if (!std::exchange(admitting_, true)) {
    Loop::Current().AtEndOfTurn([this] { tasks_.Spawn(AdmitArrivals()); });
  }
  co_await pending.finished.Wait();
  if (pending.repeat) pending.status = co_await CheckRepeat(pending);
  if (--shard->appends == 0) shard->growth.reset();
  co_return pending.status;
}

Task<> Appender::AdmitArrivals() {
  while (!arrivals_.empty()) {
    while (bytes_in_flight_ >= kMaxBytesInFlight) co_await transaction_ended_.Wait();
    const auto end =
        arrivals_.begin() + static_cast<int>(std::min(arrivals_.size(), kMaxTransactionAppends));
    std::vector<Pending*> appends(arrivals_.begin(), end);
    arrivals_.erase(arrivals_.begin(), end);
    co_await AppendMany(std::move(appends));
  }
  admitting_ = false;
}

Task<> Appender::AppendMany(std::vector<Pending*> appends) {
  absl::Status prepared = parts_.committer.failure();
  if (prepared.ok()) prepared = co_await parts_.deferred.AwaitRoom();
  for (Pending* pending : appends) {
    if (prepared.ok() && !pending->shard.growth) prepared = co_await Prepare(pending->shard);
  }

  Transaction transaction;
  for (Pending* pending : appends) {
    absl::Status status = prepared;
    if (status.ok()) status = co_await Place(*pending);
    if (status.ok() && !pending->repeat) {
      transaction.appends.push_back(pending);
      transaction.bytes += pending->split.pages() * kPageBytes;
    } else {
      pending->Finish(std::move(status));
    }
  }
  if (transaction.appends.empty()) co_return;
  transaction.number = admitted_transactions_++;
  bytes_in_flight_ += transaction.bytes;
  transaction.defer_bodies = bytes_in_flight_ <= deferred_limit_bytes_;
  tasks_.Spawn(Complete(std::move(transaction)));
}

// Fetches what the first of a run of appends needs to know of the shard's end.
Task<absl::Status> Appender::Prepare(Shard& shard) {
  CO_RETURN_IF_ERROR(co_await parts_.cache.Load(shard, 0, 0));
  auto growth = std::make_unique<Shard::Growth>();
  growth->length = shard.record.length;
  CO_RETURN_IF_ERROR(
      co_await parts_.cache.Load(shard, growth->length / kPageBytes, shard.record.pages()));
  if (growth->length % kPageBytes != 0) {
    CO_ASSIGN_OR_RETURN(growth->tail, co_await ReadPartialPage(shard, growth->length));
  }
  shard.growth = std::move(growth);
  co_return absl::OkStatus();
}

// Gives the append its space, and lays its bytes out as whole pages.
Task<absl::Status> Appender::Place(Pending& pending) {
  const Append& append = pending.append;
  const Split& split = pending.split;
  Shard::Growth& growth = *pending.shard.growth;
  CO_RETURN_IF_ERROR(growth.failure);
  pending.repeat = split.end <= growth.length;
  if (pending.repeat) co_return absl::OkStatus();
  if (append.offset > growth.length) CO_RETURN_IF_ERROR(growth.no_room);
  if (append.offset != growth.length) co_return NotAtEndError(append, growth.length);

  std::string_view last_page;
  if (split.head_bytes > 0) {
    pending.head = AllocatePages(1);
    char* end = std::ranges::copy(growth.tail, pending.head.data()).out;
    end = std::copy_n(append.payload.data(), split.head_bytes, end);
    std::fill(end, pending.head.data() + kPageBytes, 0);
    last_page = {pending.head.data(), end};
    CO_RETURN_IF_ERROR(CheckPage(append, split.first_page, last_page));
  }
  if (split.body_bytes > 0) {
    absl::StatusOr<Extents> extents = co_await parts_.space.Allocate(
        append.shard, split.body_page, split.body_pages(), append.background);
    if (!extents.ok()) {
      growth.no_room = extents.status();
      co_return extents.status();
    }
    pending.extents = *std::move(extents);
    // O_DIRECT needs the body aligned, which it is already unless there is a head.
    const std::span<char> body = pending.body();
    if (split.head_bytes > 0) {
      std::memmove(body.data(), body.data() + split.head_bytes, split.body_bytes);
    }
    std::ranges::fill(body.subspan(split.body_bytes), 0);
    last_page = {body.last(kPageBytes).data(), kPageBytes};
  }
  growth.length = split.end;
  growth.tail = last_page.substr(0, split.end % kPageBytes);
  growth.no_room = absl::OkStatus();
  co_return absl::OkStatus();
}

Task<> Appender::Complete(Transaction transaction) {
  std::vector<DeviceIo> pieces;
  for (const Pending* pending : transaction.appends) {
    if (transaction.defer_bodies) break;
    pending->ForEachPiece([&](const DeviceIo& piece) { pieces.push_back(piece); });
  }
  absl::Status status;
  if (!pieces.empty()) {
    std::ranges::sort(pieces, {}, &DeviceIo::page);  // So that the device can merge neighbours.
    submissions.Add();
    status = co_await parts_.device.Write(pieces);
  }

  while (queued_transactions_ != transaction.number) co_await transaction_queued_.Wait();
  ++queued_transactions_;
  transaction_queued_.NotifyAll();
  status.Update(parts_.committer.failure());
  IndexBatch batch;
  std::vector<Pending*> recorded;
  for (Pending* pending : transaction.appends) {
    absl::Status& failure = pending->shard.growth->failure;
    failure.Update(status);
    if (failure.ok()) {
      Record(*pending, transaction.defer_bodies, batch);
      recorded.push_back(pending);
      // The next arrival reuses the memory while it is still in the processor's cache.
      pending->append.payload = {};
    } else {
      parts_.space.Free(pending->shard.id, pending->extents);
      pending->Finish(failure);
    }
  }

  if (!recorded.empty()) {
    const FlushDevice flush = pieces.empty() ? FlushDevice::kNo : FlushDevice::kFirst;
    const bool patient =
        std::ranges::all_of(recorded, [](const Pending* one) { return one->append.patient; });
    const uint64_t patient_bytes = patient ? transaction.bytes : 0;
    status = co_await parts_.committer.Commit(std::move(batch), flush, patient_bytes);
  }
  for (Pending* pending : recorded) {
    // After a failed commit the index may or may not name the space, so it stays taken.
    pending->shard.growth->failure.Update(status);
    if (status.ok()) Publish(*pending);
    pending->Finish(status);
  }
  bytes_in_flight_ -= transaction.bytes;
  transaction_ended_.NotifyAll();
}

// Adds the append to its shard's record, and all that this changes to `batch`.
void Appender::Record(const Pending& pending, bool defer_body, IndexBatch& batch) {
  const Append& append = pending.append;
  const Split& split = pending.split;
  Shard& shard = pending.shard;
  ShardRecord& record = shard.record;
  REDFS_CHECK(record.length == append.offset);
  if (record.length == 0) {
    record.inode = append.inode;
    record.writer = append.writer;
  }

  if (!pending.head.empty()) {
    parts_.deferred.Put(record.extents.back().end() - 1, pending.head,
                        pending.OwnerOf(split.first_page), batch);
  }
  pending.ForEachPiece([&](const DeviceIo& piece) {
    record.AddExtent({piece.page, piece.pages()});
    if (!defer_body) return;
    // A copy, so that pages that wait for their write-back hold none of the network's memory.
    const Buffer images = AllocatePages(piece.pages());
    std::ranges::copy(piece.bytes, images.data());
    for (uint64_t i = 0; i < piece.pages(); ++i) {
      parts_.deferred.Put(piece.page + i, images.Slice(i * kPageBytes, kPageBytes),
                          piece.owner.After(i), batch);
    }
  });
  deferred_bytes.Add(split.head_bytes);
  (defer_body ? deferred_bytes : direct_bytes).Add(split.body_bytes);

  record.length = split.end;
  shard.ExtendChecksums(split.first_page, append.checksums);
  batch.push_back({ShardKey(shard.id), record.Encode()});
  for (uint64_t chunk = split.first_page / kChunkPages; chunk < record.chunks(); ++chunk) {
    batch.push_back({ChecksumKey(shard.id, chunk), EncodeChecksums(shard.checksums[chunk])});
  }
}

// Lets readers see a durable append.
void Appender::Publish(const Pending& pending) {
  Shard& shard = pending.shard;
  REDFS_CHECK(shard.durable_length == pending.append.offset);
  if (shard.durable_length == 0) ++created_shards_;
  shard.durable_length = pending.split.end;
  shard.durable_last_checksum = pending.append.checksums.back();
  appended_bytes.Add(pending.split.head_bytes + pending.split.body_bytes);
}

// Succeeds once the shard durably holds the very bytes that the append brings again.
Task<absl::Status> Appender::CheckRepeat(const Pending& pending) {
  const Append& append = pending.append;
  const Split& split = pending.split;
  Shard& shard = pending.shard;
  while (shard.durable_length < split.end) {
    CO_RETURN_IF_ERROR(shard.growth->failure);
    co_await transaction_ended_.Wait();
  }
  CO_RETURN_IF_ERROR(co_await parts_.cache.Load(shard, split.first_page, split.end_page));
  for (uint64_t page = split.first_page; page < split.end_page; ++page) {
    uint32_t stored = shard.DurableChecksum(page);
    if ((page + 1) * kPageBytes > split.end && shard.durable_length > split.end) {
      // The page has grown since, so its checksum covers more than the append's does.
      CO_ASSIGN_OR_RETURN(const std::string bytes, co_await ReadPartialPage(shard, split.end));
      stored = PageChecksum(shard.id, page, bytes);
    }
    if (stored != append.checksums[page - split.first_page]) {
      co_return NotAtEndError(append, shard.durable_length);
    }
  }
  co_return absl::OkStatus();
}

// The shard's bytes from the last page boundary before `end` up to it.
Task<absl::StatusOr<std::string>> Appender::ReadPartialPage(const Shard& shard, uint64_t end) {
  const Buffer page = AllocatePages(1);
  Extents extents = shard.record.Locate(end / kPageBytes, 1);
  const PageOwner owner{shard.id, end / kPageBytes};
  CO_RETURN_IF_ERROR(co_await parts_.deferred.Read(std::move(extents), owner, page.span()));
  co_return std::string(page.data(), end % kPageBytes);
}

}  // namespace redfs::store
