#include "rpc/tcp_connection.h"

#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "base/log.h"
#include "base/metrics.h"

namespace redfs {
namespace {

Counter frames_sent("rpc_frames_sent_total");
Counter batches_sent("rpc_batches_sent_total");
Counter lent_bytes("rpc_lent_bytes_total");

// Silence is counted in ticks and not by the clock, so that a process which was itself frozen does
// not blame its peers when it wakes.
constexpr int kTicksPerSilenceLimit = 6;

// After this many bytes the loop's other work gets a turn, while they are still in the cache.
constexpr size_t kBytesPerTurn = 1 * kMiB;
constexpr size_t kWorkPerBatch = 16 * kKiB;

// A batch with less payload than this is cheaper to copy than to lend.
constexpr size_t kMinLentBytes = 128 * kKiB;
// How long a receipt waits for a batch that is leaving anyway.
constexpr Duration kReceiptDelay = std::chrono::milliseconds(2);

template <typename Header>
Header TakeHeader(std::string_view& bytes) {
  Header header;
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&header), sizeof header));
  return header;
}

// Drops the first `bytes` from `pieces`.
void Advance(std::span<iovec>& pieces, size_t bytes) {
  for (; !pieces.empty() && bytes >= pieces.front().iov_len; pieces = pieces.subspan(1)) {
    bytes -= pieces.front().iov_len;
  }
  if (bytes == 0) return;
  pieces.front().iov_base = static_cast<char*>(pieces.front().iov_base) + bytes;
  pieces.front().iov_len -= bytes;
}

absl::Status CheckLimits(std::string_view message, const BufferList& payload) {
  if (message.size() <= kMaxMessageBytes && TotalSize(payload) <= kMaxPayloadBytes) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      fmt::format("a message of {} bytes with a payload of {} is over the limits of {} and {}",
                  message.size(), TotalSize(payload), kMaxMessageBytes, kMaxPayloadBytes));
}

}  // namespace

TcpConnection::TcpConnection(std::shared_ptr<SecureSocket> socket, Service* service,
                             BufferPool* pool, const TransportOptions& options, TaskScope& scope)
    : socket_(std::move(socket)),
      service_(service),
      pool_(pool),
      tick_(options.silence_limit / kTicksPerSilenceLimit),
      ticks_per_answer_limit_(std::max<int64_t>(1, options.answer_limit / tick_)),
      scope_(scope) {}

Task<absl::StatusOr<std::string>> TcpConnection::Call(MethodId method, std::string message,
                                                      Transfer* transfer) {
  BufferList payload;
  if (transfer != nullptr) payload.swap(transfer->send);
  CO_RETURN_IF_ERROR(end_);
  CO_RETURN_IF_ERROR(CheckLimits(message, payload));
  PendingCall call{.transfer = transfer};
  calls_[next_call_] = &call;
  Enqueue({.call = next_call_++, .method = method, .kind = FrameKind::kRequest}, message, payload);
  payload.clear();
  Watch();
  co_await call.finished.Wait();
  REDFS_CHECK(call.result.has_value());
  co_return *std::move(call.result);
}

Task<> TcpConnection::Run() {
  while (!closed()) {
    const absl::Status status = co_await ReceiveBatch();
    if (!status.ok()) End(status);
  }
  if (service_ != nullptr) service_->OnClosed(*this);
}

Task<absl::Status> TcpConnection::ReceiveBatch() {
  inside_batch_ = false;
  Expect(std::span(prefix_).subspan(std::exchange(prefix_bytes_, 0)));
  CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/false));
  inside_batch_ = true;
  work_since_yield_ += kWorkPerBatch;

  std::string_view rest(prefix_.data(), prefix_.size());
  const auto batch = TakeHeader<BatchHeader>(rest);
  if (batch.control_bytes < kPrefixBytes || batch.control_bytes > kMaxControlBytes) {
    co_return Malformed("a batch of an impossible size");
  }
  TakeReceipt(batch);
  std::string control(rest);
  control.resize(batch.control_bytes - sizeof batch);
  if (control.size() > rest.size()) {
    Expect(std::span(control).subspan(rest.size()));
    CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/false));
  }

  rest = control;
  for (uint32_t left = batch.frames; left > 0; --left) {
    CO_RETURN_IF_ERROR(end_);
    if (rest.size() < sizeof(FrameHeader)) co_return Malformed("a truncated frame");
    const auto header = TakeHeader<FrameHeader>(rest);
    if (header.message_bytes > std::min(rest.size(), kMaxMessageBytes) ||
        header.payload_bytes > kMaxPayloadBytes) {
      co_return Malformed("an oversized frame");
    }
    const std::string_view message = rest.substr(0, header.message_bytes);
    rest.remove_prefix(message.size());
    if (header.kind == FrameKind::kRequest) {
      // Replies that came first are handed over first.
      if (!answered_.empty()) {
        CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/false));
      }
      CO_RETURN_IF_ERROR(co_await ReceiveRequest(header, message, /*last=*/left == 1));
    } else {
      CO_RETURN_IF_ERROR(ExpectReply(header, message));
      if (left == 1 || expected_bytes_ >= kBytesPerTurn) {
        CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/left == 1));
      }
    }
  }
  if (batch.lent != 0) OweReceipt();
  co_return absl::OkStatus();
}

Task<absl::Status> TcpConnection::ReceiveRequest(FrameHeader header, std::string_view message,
                                                 bool last) {
  if (service_ == nullptr || (header.payload_bytes > 0 && pool_ == nullptr)) {
    co_return Malformed("a request that this end does not serve");
  }
  Request request{header.method, std::string(message), {}, shared_from_this()};
  Watch();
  holding_back_ = true;
  while (requests_in_progress_ >= kMaxRequestsInProgress && !closed()) {
    co_await request_finished_.Wait();
  }
  if (header.payload_bytes > 0) {
    request.payload = co_await pool_->Acquire(header.payload_bytes, MemoryLevel::kRequest);
  }
  holding_back_ = false;
  if (header.payload_bytes > 0) {
    Expect(request.payload.span());
    CO_RETURN_IF_ERROR(co_await ReceiveExpected(/*ends_batch=*/last));
  }
  CO_RETURN_IF_ERROR(end_);
  ++requests_in_progress_;
  scope_.Spawn(Serve(header.call, std::move(request)));
  co_return absl::OkStatus();
}

absl::Status TcpConnection::ExpectReply(const FrameHeader& header, std::string_view message) {
  const auto found = calls_.find(header.call);
  if (header.kind != FrameKind::kReply || found == calls_.end() || found->second->result) {
    return Malformed("a reply to no call");
  }
  PendingCall& call = *found->second;
  size_t left = header.payload_bytes;
  if (call.transfer != nullptr) {
    call.transfer->received_bytes = left;
    for (const std::span<char> destination : call.transfer->receive) {
      const size_t size = std::min(left, destination.size());
      Expect(destination.first(size));
      left -= size;
    }
  }
  if (left > 0) return Malformed("a reply longer than was asked for");
  if (header.status_code == 0) {
    call.result = std::string(message);
  } else {
    const absl::Status error(static_cast<absl::StatusCode>(header.status_code),
                             {message.data(), message.size()});
    call.result = WithErrno(error, header.error_number);
  }
  answered_.push_back(header.call);
  return absl::OkStatus();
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
      if (inside_batch_) Watch();
      co_await socket_->watch().Readable();
      continue;
    }
    silent_ticks_ = 0;
    received += moved;
    received_bytes_ += moved;
    work_since_yield_ += moved;
    Advance(pieces, moved);
  }
  prefix_bytes_ = received - needed;
  expected_.clear();
  for (const uint64_t id : answered_) calls_.extract(id).mapped()->finished.NotifyAll();
  answered_.clear();
  co_return absl::OkStatus();
}

Task<> TcpConnection::Serve(uint64_t call, Request request) {
  const std::shared_ptr<Connection> self = request.connection;
  absl::StatusOr<Reply> reply = co_await service_->Handle(std::move(request));
  if (closed()) co_return;
  const absl::Status status =
      reply.ok() ? CheckLimits(reply->message, reply->payload) : reply.status();
  const FrameHeader header{.call = call,
                           .kind = FrameKind::kReply,
                           .status_code = static_cast<uint8_t>(status.code()),
                           .error_number = ErrnoOf(status)};
  if (status.ok()) {
    Enqueue(header, reply->message, reply->payload);
  } else {
    Enqueue(header, std::string(status.message().substr(0, kFullControlBytes)), {});
  }
}

absl::Status TcpConnection::Malformed(std::string_view what) const {
  LogWarning("disconnecting {}, which sent {}", peer(), what);
  return absl::UnavailableError(fmt::format("{} sent {}", peer(), what));
}

void TcpConnection::Enqueue(FrameHeader header, std::string_view message,
                            const BufferList& payload) {
  header.message_bytes = message.size();
  header.payload_bytes = TotalSize(payload);
  if (control_.empty()) {
    control_.reserve(kPrefixBytes);
    control_.resize(sizeof(BatchHeader));
  }
  control_.append(reinterpret_cast<const char*>(&header), sizeof header).append(message);
  ++batch_.frames;
  if (header.kind == FrameKind::kReply) ++batch_replies_;
  std::ranges::copy_if(payload, std::back_inserter(batch_payloads_),
                       [](const Buffer& buffer) { return !buffer.empty(); });
  if (control_.size() >= kFullControlBytes) SealBatch();

  if (std::exchange(flush_scheduled_, true)) return;
  Loop::Current().AtEndOfTurn([self = shared_from_this()] {
    self->flush_scheduled_ = false;
    self->Flush();
  });
}

void TcpConnection::SealBatch() {
  frames_sent.Add(batch_.frames);
  batches_sent.Add();
  auto control = std::make_shared<std::string>(std::exchange(control_, {}));
  control->resize(std::max(control->size(), kPrefixBytes));
  batch_.control_bytes = control->size();
  // Receipts queue behind requests that wait for memory, so what is lent must never fill the pool.
  const bool roomy = pool_ == nullptr || pool_->used_bytes() < pool_->budget_bytes() / 4;
  const bool lend = roomy && TotalSize(batch_payloads_) >= kMinLentBytes && socket_->can_lend();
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
    scope_.Spawn(FlushWhenWritable(shared_from_this()));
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
  sent_since_tick_ = true;
  sent_bytes_ += bytes;
  for (; !outgoing_.empty() && outgoing_.front().end <= sent_bytes_; outgoing_.pop_front()) {
    requests_in_progress_ -= outgoing_.front().replies;
    if (outgoing_.front().lend) lent_.push_back(std::move(outgoing_.front()));
  }
  if (!lent_.empty()) Watch();
  request_finished_.NotifyAll();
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

Task<> TcpConnection::FlushWhenWritable(std::shared_ptr<TcpConnection> /*self*/) {
  send_blocked_ = true;
  Watch();
  co_await socket_->watch().Writable();
  send_blocked_ = false;
  silent_ticks_ = 0;
  Flush();
}

void TcpConnection::Watch() {
  if (watchdog_.is_set() || closed()) return;
  watchdog_.Set(tick_, [this] { Tick(); });
}

void TcpConnection::Tick() {
  const bool peer_owes =
      send_blocked_ || (!holding_back_ && (inside_batch_ || !calls_.empty() || !lent_.empty()));
  const bool we_owe = holding_back_ || requests_in_progress_ > 0;
  silent_ticks_ = peer_owes ? silent_ticks_ + 1 : 0;
  if (silent_ticks_ > kTicksPerSilenceLimit) {
    End(absl::UnavailableError(fmt::format("{} has stopped answering", peer())));
    return;
  }
  if (++ticks_ % ticks_per_answer_limit_ == 0) {
    const uint64_t first_recent = std::exchange(first_recent_call_, next_call_);
    if (std::ranges::any_of(calls_, [&](const auto& call) { return call.first < first_recent; })) {
      End(WithErrno(absl::UnavailableError(fmt::format("a call to {} hangs", peer())), ETIMEDOUT));
      return;
    }
  }
  if (!std::exchange(sent_since_tick_, false) && we_owe && !send_blocked_) {
    SealBatch();
    Flush();
  }
  if (peer_owes || we_owe) Watch();
}

void TcpConnection::Close() {
  // Replies that were made in this turn still leave, if the socket takes them at once.
  Flush();
  End(absl::UnavailableError(fmt::format("the connection to {} was closed", peer())));
}

void TcpConnection::End(const absl::Status& cause) {
  if (closed()) return;
  end_ = WithErrno(absl::UnavailableError(cause.message()), ErrnoOf(cause));
  socket_->Shutdown();
  watchdog_.Cancel();
  for (const auto& [id, call] : std::exchange(calls_, {})) {
    call->result = end_;
    call->finished.NotifyAll();
  }
  answered_.clear();
  batch_payloads_.clear();
  AbandonLent();
  receipt_timer_.Cancel();
  request_finished_.NotifyAll();
}

}  // namespace redfs
