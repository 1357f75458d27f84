#include "rpc/tcp_connection.h"

#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "base/memory_region.h"
#include "base/metrics.h"

namespace redfs {
namespace {

Counter frames_sent("rpc_frames_sent_total");
Counter batches_sent("rpc_batches_sent_total");
Counter lent_bytes("rpc_lent_bytes_total");

// After this many bytes the loop's other work gets a turn, while they are still in the cache.
constexpr size_t kBytesPerTurn = 1 * kMiB;
constexpr size_t kWorkPerBatch = 16 * kKiB;

// A batch with less payload than this is cheaper to copy than to lend.
constexpr size_t kMinLentBytes = 128 * kKiB;
// How long a receipt waits for a batch that is leaving anyway.
constexpr Duration kReceiptDelay = std::chrono::milliseconds(2);

// Drops the first `bytes` from `pieces`.
void Advance(std::span<iovec>& pieces, size_t bytes) {
  for (; !pieces.empty() && bytes >= pieces.front().iov_len; pieces = pieces.subspan(1)) {
    bytes -= pieces.front().iov_len;
  }
  if (bytes == 0) return;
  pieces.front().iov_base = static_cast<char*>(pieces.front().iov_base) + bytes;
  pieces.front().iov_len -= bytes;
}

}  // namespace

TcpConnection::TcpConnection(std::shared_ptr<SecureSocket> socket, Service* service,
                             BufferPool* pool, const TransportOptions& options, TaskScope& scope)
    : ConnectionCore(socket->peer(), service, pool, options, scope), socket_(std::move(socket)) {}

Task<absl::Status> TcpConnection::Receive() {
  inside_batch_ = prefix_bytes_ > 0;
  Expect(std::span(prefix_).subspan(std::exchange(prefix_bytes_, 0)));
  CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/false));
  work_since_yield_ += kWorkPerBatch;

  std::string_view rest(prefix_.data(), prefix_.size());
  const absl::StatusOr<BatchHeader> batch = TakeBatchHeader(rest);
  if (!batch.ok()) co_return Malformed(batch.status());
  TakeReceipt(*batch);
  std::string control(rest);
  // Memory follows what has arrived, and not what the peer says that it will send.
  for (const size_t whole = batch->control_bytes - sizeof *batch; control.size() < whole;) {
    const size_t arrived = control.size();
    control.resize(std::min(whole, 2 * std::max(arrived, kFullControlBytes)));
    Expect(std::span(control).subspan(arrived));
    CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/false));
  }

  rest = control;
  for (uint32_t left = batch->frames; left > 0; --left) {
    CO_RETURN_IF_ERROR(end());
    const absl::StatusOr<Frame> frame = TakeFrame(rest);
    if (!frame.ok()) co_return Malformed(frame.status());
    if (frame->header.kind == FrameKind::kRequest) {
      // Replies that came first are handed over first.
      if (!answered_.empty()) {
        CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/false));
      }
      CO_RETURN_IF_ERROR(co_await ReceiveRequest(*frame, /*last=*/left == 1));
    } else {
      CO_RETURN_IF_ERROR(ExpectReply(*frame));
      if (left == 1 || expected_bytes_ >= kBytesPerTurn) {
        CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/left == 1));
      }
    }
  }
  if (batch->lent != 0) OweReceipt();
  co_return absl::OkStatus();
}

Task<absl::Status> TcpConnection::ReceiveRequest(Frame frame, bool last) {
  CO_ASSIGN_OR_RETURN(Request request, co_await Admit(frame));
  if (!request.payload.empty()) {
    Expect(request.payload.span());
    CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/last));
  }
  Serve(frame.header.call, std::move(request));
  co_return absl::OkStatus();
}

absl::Status TcpConnection::ExpectReply(const Frame& frame) {
  ASSIGN_OR_RETURN(const Transfer* const transfer, AcceptReply(frame));
  const size_t first_piece = expected_.size();
  size_t left = frame.header.payload_bytes;
  if (transfer != nullptr) {
    for (const std::span<char> destination : transfer->receive) {
      const size_t size = std::min(left, destination.size());
      Expect(destination.first(size));
      left -= size;
    }
  }
  if (left > 0) Expect({Scratch(), left});
  answered_.push_back({frame.header.call, first_piece, expected_.size()});
  return absl::OkStatus();
}

char* TcpConnection::Scratch() {
  if (!scratch_) scratch_ = std::make_unique_for_overwrite<char[]>(kMaxPayloadBytes);
  return scratch_.get();
}

void TcpConnection::Recall(uint64_t call) {
  const auto arriving = std::ranges::find(answered_, call, &Answered::call);
  if (arriving != answered_.end()) {
    for (size_t i = arriving->first_piece; i < arriving->end_piece; ++i) {
      expected_[i].iov_base = Scratch();
    }
  }
  Detach(call);
}

void TcpConnection::Expect(std::span<char> destination) {
  if (destination.empty()) return;
  expected_.push_back({destination.data(), destination.size()});
  expected_bytes_ += destination.size();
}

Task<absl::Status> TcpConnection::ReceiveExpected(bool ends_batch) {
  const size_t needed = std::exchange(expected_bytes_, 0);
  if (ends_batch) expected_.push_back({prefix_.data(), prefix_.size()});
  std::span<iovec> pieces = expected_;
  size_t received = 0;
  while (received < needed) {
    if (work_since_yield_ >= kBytesPerTurn) {
      work_since_yield_ = 0;
      co_await Yield();
    }
    // Fails, touching no destination, if the connection ended while this was suspended.
    CO_ASSIGN_OR_RETURN(const size_t moved, socket_->Receive(pieces));
    if (moved == 0) {
      work_since_yield_ = 0;
      SetReceiving(inside_batch_);
      co_await socket_->watch().Readable();
      continue;
    }
    HeardFromPeer();
    inside_batch_ = true;
    received += moved;
    received_bytes_ += moved;
    work_since_yield_ += moved;
    Advance(pieces, moved);
  }
  prefix_bytes_ = received - needed;
  expected_.clear();
  scratch_.reset();
  SetReceiving(false);
  for (const Answered& answered : answered_) Finish(answered.call);
  answered_.clear();
  co_return absl::OkStatus();
}

void TcpConnection::SendRequest(const FrameHeader& header, std::string message, BufferList payload,
                                std::span<const std::span<char>> /*receive*/) {
  Enqueue(header, message, payload);
}

void TcpConnection::SendReply(const FrameHeader& header, Reply reply) {
  Enqueue(header, reply.message, reply.payload);
}

void TcpConnection::SendKeepAlive() {
  if (send_blocked_) return;
  SealBatch();
  Flush();
}

void TcpConnection::Enqueue(const FrameHeader& header, std::string_view message,
                            const BufferList& payload) {
  if (control_.empty()) {
    control_.reserve(kPrefixBytes);
    control_.resize(sizeof(BatchHeader));
  }
  control_.append(BytesOf(header)).append(message);
  ++batch_.frames;
  if (header.kind == FrameKind::kReply) ++batch_replies_;
  std::ranges::copy_if(payload, std::back_inserter(batch_payloads_),
                       [](const Buffer& buffer) { return !buffer.empty(); });
  if (control_.size() >= kFullControlBytes) SealBatch();
  FlushAtEndOfTurn();
}

void TcpConnection::SealBatch() {
  frames_sent.Add(batch_.frames);
  batches_sent.Add();
  auto control = std::make_shared<std::string>(std::exchange(control_, {}));
  control->resize(std::max(control->size(), kPrefixBytes));
  batch_.control_bytes = control->size();
  // Receipts queue behind requests that wait for memory, so what is lent must never fill the pool.
  const bool roomy = pool() == nullptr || pool()->used_bytes() < pool()->budget_bytes() / 4;
  // AbandonLent() could not replace pages that are pinned.
  const bool pinned = pool() != nullptr ? pool()->pinned() : MemoryRegion::AllPinned();
  const bool lend =
      roomy && !pinned && TotalSize(batch_payloads_) >= kMinLentBytes && socket_->can_lend();
  batch_.lent = lend ? 1 : 0;
  batch_.received_bytes = received_bytes_;
  receipt_owed_ = false;
  std::memcpy(control->data(), &batch_, sizeof batch_);
  // Only whole pages of payload are lent: nothing would show that a control section had changed.
  queued_bytes_ += control->size();
  outgoing_.push_back({Buffer({control, control->data()}, control->size()),
                       std::exchange(batch_replies_, 0), /*lend=*/false, queued_bytes_});
  for (Buffer& payload : batch_payloads_) {
    queued_bytes_ += payload.size();
    const bool whole_pages = payload.size() % kPageBytes == 0;
    outgoing_.push_back({std::move(payload), 0, lend && whole_pages, queued_bytes_});
  }
  batch_payloads_.clear();
  batch_ = {};
}

void TcpConnection::Flush() {
  if (closed() || send_blocked_) return;
  if (batch_.frames > 0) SealBatch();
  const absl::StatusOr<bool> emptied = SendQueued();
  if (!emptied.ok()) {
    End(emptied.status());
  } else if (!*emptied) {
    scope().Spawn(FlushWhenWritable(shared_from_this()));
  }
}

// Returns whether the socket took everything.
absl::StatusOr<bool> TcpConnection::SendQueued() {
  while (true) {
    ASSIGN_OR_RETURN(const bool drained, socket_->Drain(/*more=*/!outgoing_.empty()));
    if (!drained || outgoing_.empty()) return drained;
    const bool lend = outgoing_.front().lend;
    sending_.clear();
    for (const Outgoing& next : outgoing_) {
      if (next.lend != lend || sending_.size() == IOV_MAX) break;
      const std::span<char> unsent =
          next.bytes.span().last(std::min(next.bytes.size(), next.end - sent_bytes_));
      sending_.push_back({unsent.data(), unsent.size()});
    }
    const bool more = sending_.size() < outgoing_.size();
    ASSIGN_OR_RETURN(const size_t sent,
                     lend ? socket_->Lend(sending_) : socket_->Send(sending_, more));
    if (sent == 0) return false;
    if (lend) lent_bytes.Add(sent);
    DropSent(sent);
  }
}

void TcpConnection::DropSent(size_t bytes) {
  SentToPeer();
  sent_bytes_ += bytes;
  for (; !outgoing_.empty() && outgoing_.front().end <= sent_bytes_; outgoing_.pop_front()) {
    RepliesLeft(outgoing_.front().replies);
    if (outgoing_.front().lend) lent_.push_back(std::move(outgoing_.front()));
  }
  if (!lent_.empty()) Watch();
}

void TcpConnection::TakeReceipt(const BatchHeader& batch) {
  while (!lent_.empty() && lent_.front().end <= batch.received_bytes) lent_.pop_front();
}

void TcpConnection::OweReceipt() {
  receipt_owed_ = true;
  if (receipt_timer_.is_set() || closed()) return;
  receipt_timer_.Set(kReceiptDelay, [this] {
    if (!receipt_owed_) return;
    SealBatch();
    Flush();
  });
}

// The peer may yet read the pages that it was lent. Those that would now be reused are left to it,
// and replaced by fresh ones, so that it cannot see another file's bytes. A buffer that is still
// shared holds an append, which its node checks and refuses if it has changed.
void TcpConnection::AbandonLent() {
  if (!outgoing_.empty() && outgoing_.front().lend) lent_.push_back(std::move(outgoing_.front()));
  outgoing_.clear();
  for (; !lent_.empty(); lent_.pop_front()) {
    const Buffer& bytes = lent_.front().bytes;
    const bool aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kPageBytes == 0;
    if (aligned && bytes.unique()) madvise(bytes.data(), bytes.size(), MADV_DONTNEED);
  }
}

Task<> TcpConnection::FlushWhenWritable(std::shared_ptr<Connection> /*self*/) {
  send_blocked_ = true;
  Watch();
  co_await socket_->watch().Writable();
  send_blocked_ = false;
  HeardFromPeer();
  Flush();
}

void TcpConnection::Sever() {
  socket_->Shutdown();
  answered_.clear();
  batch_payloads_.clear();
  AbandonLent();
  receipt_timer_.Cancel();
}

}  // namespace redfs
