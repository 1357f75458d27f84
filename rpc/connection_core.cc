#include "rpc/connection_core.h"

#include <algorithm>

#include "base/log.h"

namespace redfs {
namespace {

// Silence is counted in ticks and not by the clock, so that a process which was itself frozen does
// not blame its peers when it wakes.
constexpr int kTicksPerSilenceLimit = 6;

// A peer that trickles a frame holds memory meanwhile, so it may not take for ever.
constexpr int kTicksPerFrame = 10 * kTicksPerSilenceLimit;

absl::Status CheckLimits(std::string_view message, const BufferList& payload) {
  if (message.size() <= kMaxMessageBytes && TotalSize(payload) <= kMaxPayloadBytes) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      fmt::format("a message of {} bytes with a payload of {} is over the limits of {} and {}",
                  message.size(), TotalSize(payload), kMaxMessageBytes, kMaxPayloadBytes));
}

absl::Status Abandoned() { return absl::CancelledError("the call was abandoned"); }

}  // namespace

ConnectionCore::ConnectionCore(std::string peer, Service* service, BufferPool* pool,
                               const TransportOptions& options, TaskScope& scope)
    : peer_(std::move(peer)),
      service_(service),
      pool_(pool),
      tick_(options.silence_limit / kTicksPerSilenceLimit),
      ticks_per_answer_limit_(std::max<int64_t>(1, options.answer_limit / tick_)),
      scope_(scope) {}

Task<> ConnectionCore::Run() {
  while (!closed()) {
    const absl::Status status = co_await Receive();
    if (!status.ok()) End(status);
  }
  if (service_ != nullptr) service_->OnClosed(*this);
}

Task<absl::StatusOr<std::string>> ConnectionCore::Call(MethodId method, std::string message,
                                                       Transfer* transfer) {
  BufferList payload;
  std::span<const std::span<char>> receive;
  if (transfer != nullptr) {
    payload.swap(transfer->send);
    receive = transfer->receive;
  }
  CO_RETURN_IF_ERROR(end_);
  CO_RETURN_IF_ERROR(CheckLimits(message, payload));
  const FrameHeader header{.call = next_call_++,
                           .message_bytes = static_cast<uint32_t>(message.size()),
                           .payload_bytes = static_cast<uint32_t>(TotalSize(payload)),
                           .method = method,
                           .kind = FrameKind::kRequest};
  PendingCall call{.transfer = transfer};
  calls_[header.call] = &call;
  SendRequest(header, std::move(message), std::move(payload), receive);
  Watch();
  if (!call.result) co_await call.finished.Wait();
  REDFS_CHECK(call.result.has_value());
  co_return *std::move(call.result);
}

void ConnectionCore::Abandon(Transfer& transfer) {
  const auto found = std::ranges::find_if(calls_, [&](const auto& entry) {
    return entry.second != nullptr && entry.second->transfer == &transfer;
  });
  if (found != calls_.end()) Recall(found->first);
}

absl::StatusOr<Transfer*> ConnectionCore::AcceptReply(const Frame& frame) {
  const auto& [header, message] = frame;
  const auto found = calls_.find(header.call);
  if (header.kind != FrameKind::kReply || found == calls_.end() ||
      (found->second != nullptr && found->second->result)) {
    return Malformed("a reply to no call");
  }
  if (found->second == nullptr) return nullptr;
  PendingCall& call = *found->second;
  size_t room = 0;
  if (call.transfer != nullptr) {
    for (const std::span<char> destination : call.transfer->receive) room += destination.size();
  }
  if (header.payload_bytes > room) return Malformed("a reply longer than was asked for");
  if (call.transfer != nullptr) call.transfer->received_bytes = header.payload_bytes;
  if (header.status_code == 0) {
    call.result = std::string(message);
  } else {
    const absl::Status error(static_cast<absl::StatusCode>(header.status_code),
                             {message.data(), message.size()});
    call.result = WithErrno(error, header.error_number);
  }
  return call.transfer;
}

void ConnectionCore::Finish(uint64_t call) {
  const auto entry = calls_.extract(call);
  if (entry.empty() || entry.mapped() == nullptr) return;
  PendingCall& pending = *entry.mapped();
  if (!pending.result) pending.result = Abandoned();
  pending.finished.NotifyAll();
}

void ConnectionCore::Detach(uint64_t call) {
  PendingCall& pending = *std::exchange(calls_.at(call), nullptr);
  pending.result = Abandoned();
  pending.finished.NotifyAll();
}

Task<absl::StatusOr<Request>> ConnectionCore::Admit(Frame frame) {
  const FrameHeader& header = frame.header;
  if (service_ == nullptr || (header.payload_bytes > 0 && pool_ == nullptr)) {
    co_return Malformed("a request that this end does not serve");
  }
  Request request{header.method, std::string(frame.message), {}, shared_from_this()};
  Watch();
  holding_back_ = true;
  while (requests_in_progress_ >= kMaxRequestsInProgress && !closed()) {
    co_await request_finished_.Wait();
  }
  if (header.payload_bytes > 0) {
    request.payload = co_await pool_->Acquire(header.payload_bytes, MemoryLevel::kRequest);
  }
  holding_back_ = false;
  CO_RETURN_IF_ERROR(end_);
  ++requests_in_progress_;
  co_return request;
}

void ConnectionCore::Serve(uint64_t call, Request request) {
  scope_.Spawn(Answer(call, std::move(request)));
}

Task<> ConnectionCore::Answer(uint64_t call, Request request) {
  const std::shared_ptr<Connection> self = request.connection;
  absl::StatusOr<Reply> reply = co_await service_->Handle(std::move(request));
  if (closed()) co_return;
  const absl::Status status =
      reply.ok() ? CheckLimits(reply->message, reply->payload) : reply.status();
  if (!status.ok()) reply = Reply{std::string(status.message().substr(0, kFullControlBytes))};
  const FrameHeader header{.call = call,
                           .message_bytes = static_cast<uint32_t>(reply->message.size()),
                           .payload_bytes = static_cast<uint32_t>(TotalSize(reply->payload)),
                           .kind = FrameKind::kReply,
                           .status_code = static_cast<uint8_t>(status.code()),
                           .error_number = ErrnoOf(status)};
  SendReply(header, *std::move(reply));
}

void ConnectionCore::RepliesLeft(size_t count) {
  requests_in_progress_ -= count;
  request_finished_.NotifyAll();
}

void ConnectionCore::FlushAtEndOfTurn() {
  if (std::exchange(flush_scheduled_, true)) return;
  Loop::Current().AtEndOfTurn([self = shared_from_this()] {
    self->flush_scheduled_ = false;
    self->Flush();
  });
}

absl::Status ConnectionCore::Malformed(std::string_view what) const {
  LogWarning("disconnecting {}, which sent {}", peer(), what);
  return absl::UnavailableError(fmt::format("{} sent {}", peer(), what));
}

absl::Status ConnectionCore::Malformed(const absl::Status& what) const {
  return Malformed(fmt::format("{}", what));
}

void ConnectionCore::SetReceiving(bool receiving) {
  if (!receiving) {
    receiving_since_.reset();
  } else if (!receiving_since_) {
    receiving_since_ = ticks_;
    Watch();
  }
}

void ConnectionCore::Watch() {
  if (watchdog_.is_set() || closed()) return;
  watchdog_.Set(tick_, [this] { Tick(); });
}

void ConnectionCore::Tick() {
  const bool expecting = receiving_since_ || !calls_.empty() || awaits_receipt();
  const bool peer_owes = send_blocked() || (expecting && !holding_back_);
  const bool we_owe = holding_back_ || requests_in_progress_ > 0;
  silent_ticks_ = peer_owes ? silent_ticks_ + 1 : 0;
  if (silent_ticks_ > kTicksPerSilenceLimit) {
    End(absl::UnavailableError(fmt::format("{} has stopped answering", peer())));
    return;
  }
  if (receiving_since_ && ticks_ - *receiving_since_ > kTicksPerFrame) {
    End(Malformed("a frame too slowly"));
    return;
  }
  if (++ticks_ % ticks_per_answer_limit_ == 0) {
    const uint64_t first_recent = std::exchange(first_recent_call_, next_call_);
    if (std::ranges::any_of(calls_, [&](const auto& call) { return call.first < first_recent; })) {
      End(WithErrno(absl::UnavailableError(fmt::format("a call to {} hangs", peer())), ETIMEDOUT));
      return;
    }
  }
  if (!std::exchange(sent_since_tick_, false) && we_owe) SendKeepAlive();
  if (peer_owes || we_owe) Watch();
}

void ConnectionCore::Close() {
  // Replies that were made in this turn still leave, if they can at once.
  Flush();
  End(absl::UnavailableError(fmt::format("the connection to {} was closed", peer())));
}

void ConnectionCore::End(const absl::Status& cause) {
  if (closed()) return;
  end_ = WithErrno(absl::UnavailableError(cause.message()), ErrnoOf(cause));
  watchdog_.Cancel();
  Sever();
  for (const auto& [id, call] : std::exchange(calls_, {})) {
    if (call == nullptr) continue;
    call->result = end_;
    call->finished.NotifyAll();
  }
  request_finished_.NotifyAll();
}

}  // namespace redfs
