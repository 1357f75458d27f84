#include "rpc/rdma_connection.h"

#include <algorithm>

#include "base/metrics.h"

namespace redfs {
namespace {

Counter rdma_lent_bytes("rdma_lent_bytes_total");
Counter sleeps("rdma_sleeps_total");

// After a completion, the loop looks for the next on every turn for this long.
constexpr Duration kSpinTime = std::chrono::microseconds(50);

// No further pull starts beyond this, or replies and keep-alives would queue long behind them.
constexpr size_t kMaxPullingBytes = 8 * kMiB;

// A peer has the silence limit to answer a cancellation, but only two of these if it says nothing.
constexpr int kRecallTicks = 24;
constexpr int kSilentRecallTicks = 2;

static_assert(sizeof(RdmaFrameHeader) == 32 && sizeof(RdmaSegment) == 16);
static_assert(2 * RdmaMemory::kMaxPieces <= RdmaQueuePair::kMaxWindows);

std::vector<RdmaSegment> TakeSegments(std::string_view& bytes, size_t count) {
  std::vector<RdmaSegment> segments(count);
  for (RdmaSegment& segment : segments) segment = TakeStruct<RdmaSegment>(bytes);
  std::erase_if(segments, [](const RdmaSegment& segment) { return segment.length == 0; });
  return segments;
}

size_t TotalLength(const std::vector<RdmaSegment>& segments) {
  size_t total = 0;
  for (const RdmaSegment& segment : segments) total += segment.length;
  return total;
}

}  // namespace

RdmaConnection::RdmaConnection(std::shared_ptr<SecureSocket> socket,
                               std::unique_ptr<RdmaStream> stream, Service* service,
                               BufferPool* pool, const TransportOptions& options, TaskScope& scope)
    : ConnectionCore(socket->peer(), service, pool, options, scope),
      socket_(std::move(socket)),
      stream_(std::move(stream)),
      pair_(stream_->queue_pair()),
      recall_tick_(options.silence_limit / kRecallTicks) {}

std::shared_ptr<RdmaConnection> RdmaConnection::Start(std::shared_ptr<SecureSocket> socket,
                                                      std::unique_ptr<RdmaStream> stream,
                                                      Service* service, BufferPool* pool,
                                                      const TransportOptions& options,
                                                      TaskScope& scope) {
  std::shared_ptr<RdmaConnection> connection(
      new RdmaConnection(std::move(socket), std::move(stream), service, pool, options, scope));
  scope.Spawn(connection->Pump(connection));
  scope.Spawn(connection->WatchSocket(connection));
  return connection;
}

void RdmaConnection::SendRequest(const FrameHeader& header, std::string message, BufferList payload,
                                 std::span<const std::span<char>> receive) {
  RdmaMemory sources(pair_.nic(), payload);
  const std::shared_ptr<Loan> loan(new Loan{header, std::move(message), std::move(payload),
                                            std::move(sources), RdmaMemory(pair_.nic(), receive)});
  loans_[header.call] = loan;
  unsent_.push_back(loan);
  if (unsent_.size() == 1) scope().Spawn(SendLoans(shared_from_this()));
}

// One at a time, so that calls which wait for staging or for windows still leave in order.
Task<> RdmaConnection::SendLoans(std::shared_ptr<Connection> /*self*/) {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    Loan& loan = *unsent_.front();
    const auto wanted = [&] { return !closed() && loan.state == Loan::State::kUnsent; };
    if (wanted()) co_await loan.sources.Stage(MemoryLevel::kRequest);
    if (wanted()) co_await loan.destinations.Stage(MemoryLevel::kStaging);
    const size_t windows = loan.sources.pieces().size() + loan.destinations.pieces().size();
    while (wanted() && pair_.windows_left() < windows) co_await progressed_.Wait();
    if (!wanted()) continue;
    if (const absl::Status status = Lend(loan); !status.ok()) Fail(status);
  }
}

absl::Status RdmaConnection::Lend(Loan& loan) {
  const auto bind = [&](const RdmaMemory& memory, ibv_access_flags access) -> absl::Status {
    for (const RdmaMemory::Piece& piece : memory.pieces()) {
      ASSIGN_OR_RETURN(const RdmaQueuePair::Window window, pair_.Bind(piece, access));
      loan.windows.push_back(window);
      rdma_lent_bytes.Add(piece.memory.size());
    }
    return absl::OkStatus();
  };
  loan.sources.CopyToStaging();
  RETURN_IF_ERROR(bind(loan.sources, IBV_ACCESS_REMOTE_READ));
  RETURN_IF_ERROR(bind(loan.destinations, IBV_ACCESS_REMOTE_WRITE));
  WriteFrame({loan.header, static_cast<uint32_t>(loan.sources.pieces().size()),
              static_cast<uint32_t>(loan.destinations.pieces().size())},
             std::exchange(loan.message, {}));
  for (const RdmaQueuePair::Window& window : loan.windows) stream_->Write(BytesOf(window.segment));
  loan.state = Loan::State::kSent;
  return absl::OkStatus();
}

// The reply followed its payload on the same queue pair, so that is in place.
absl::Status RdmaConnection::TakeReply(const Frame& frame) {
  const uint64_t call = frame.header.call;
  const auto found = loans_.find(call);
  if (found == loans_.end() || found->second->state != Loan::State::kSent) {
    return Malformed("a reply to no call");
  }
  RETURN_IF_ERROR(AcceptReply(frame).status());
  Loan& loan = *found->second;
  loan.state = Loan::State::kAnswered;
  loan.recall.Cancel();
  if (loan.windows.empty()) {
    Settle(call, 0);
    return absl::OkStatus();
  }
  for (const RdmaQueuePair::Window& window : loan.windows) pair_.Invalidate(window);
  pair_.Then([this, call, bytes = frame.header.payload_bytes] { Settle(call, bytes); },
             /*urgent=*/false);
  FlushAtEndOfTurn();
  return absl::OkStatus();
}

void RdmaConnection::Settle(uint64_t call, size_t received_bytes) {
  loans_.extract(call).mapped()->destinations.CopyFromStaging(received_bytes);
  Finish(call);
}

// To invalidate the windows now would break the connection if the payload were on its way. So the
// peer is asked to answer at once, and the connection is broken only if it does not.
void RdmaConnection::Recall(uint64_t call) {
  Loan& loan = *loans_.at(call);
  if (loan.state == Loan::State::kUnsent) {
    loan.state = Loan::State::kDropped;
    loans_.erase(call);
    Finish(call);
  } else if (loan.state == Loan::State::kSent && !loan.recall.is_set()) {
    WriteFrame({{.call = call, .kind = FrameKind::kCancel}}, {});
    AwaitRecall(loan, 0, 0);
  }
}

void RdmaConnection::AwaitRecall(Loan& loan, int ticks, int silent_ticks) {
  if (ticks == kRecallTicks || silent_ticks == kSilentRecallTicks) {
    End(absl::UnavailableError(fmt::format("{} does not give back a buffer", peer())));
    return;
  }
  loan.recall.Set(recall_tick_, [this, &loan, ticks, silent_ticks, heard = messages_received_] {
    AwaitRecall(loan, ticks + 1, heard == messages_received_ ? silent_ticks + 1 : 0);
  });
}

Task<absl::Status> RdmaConnection::TakeRequest(Frame frame, Segments sources,
                                               Segments destinations) {
  const uint64_t call = frame.header.call;
  if (TotalLength(sources) != frame.header.payload_bytes) {
    co_return Malformed("a payload that is not as long as its memory");
  }
  while (pulling_bytes_ >= kMaxPullingBytes && !closed()) co_await progressed_.Wait();
  CO_ASSIGN_OR_RETURN(Request request, co_await Admit(frame));
  if (!unanswered_.emplace(call, std::move(destinations)).second) {
    co_return Malformed("two calls with one number");
  }
  const std::span<char> payload = request.payload.span();
  Arrival& arrival = arrivals_.emplace_back(call, std::move(request), !payload.empty());
  if (arrival.pulling) {
    const std::shared_ptr<ibv_mr> registration = pair_.nic().RegistrationOf(payload);
    REDFS_CHECK(registration != nullptr);  // Every pool is a MemoryRegion.
    char* next = payload.data();
    for (const RdmaSegment& source : sources) {
      pair_.Read(next, *registration, source);
      next += source.length;
    }
    pulling_bytes_ += payload.size();
    const auto pulled = [this, &arrival] {
      arrival.pulling = false;
      pulling_bytes_ -= arrival.request->payload.size();
      Dispatch();
    };
    pair_.Then(pulled, /*urgent=*/true);
    FlushAtEndOfTurn();
  }
  Dispatch();
  co_return absl::OkStatus();
}

void RdmaConnection::Dispatch() {
  while (!arrivals_.empty() && !arrivals_.front().pulling) {
    Arrival arrival = std::move(arrivals_.front());
    arrivals_.pop_front();
    if (arrival.request) {
      Serve(arrival.call, *std::move(arrival.request));
    } else if (unanswered_.erase(arrival.call) != 0) {
      constexpr std::string_view kText = "the call was abandoned";
      WriteFrame({{.call = arrival.call,
                   .message_bytes = kText.size(),
                   .kind = FrameKind::kReply,
                   .status_code = static_cast<uint8_t>(absl::StatusCode::kCancelled),
                   .error_number = EIO}},
                 kText);
    }
  }
}

void RdmaConnection::SendReply(const FrameHeader& header, Reply reply) {
  auto destinations = unanswered_.extract(header.call);
  if (destinations.empty()) {  // It was cancelled.
    RepliesLeft(1);
    return;
  }
  scope().Spawn(
      Push(shared_from_this(), header, std::move(reply), std::move(destinations.mapped())));
}

Task<> RdmaConnection::Push(std::shared_ptr<Connection> /*self*/, FrameHeader header, Reply reply,
                            Segments destinations) {
  // A payload that does not fit is left out, and the caller refuses the reply by its header.
  if (header.payload_bytes > 0 && header.payload_bytes <= TotalLength(destinations)) {
    RdmaMemory payload(pair_.nic(), reply.payload);
    co_await payload.Stage(MemoryLevel::kReserve);
    if (closed()) co_return;
    payload.CopyToStaging();
    auto destination = destinations.begin();
    for (const RdmaMemory::Piece& piece : payload.pieces()) {
      for (std::span<char> left = piece.memory; !left.empty();) {
        const uint32_t size = std::min<size_t>(left.size(), destination->length);
        pair_.Write(left.data(), *piece.registration,
                    {destination->address, size, destination->key});
        left = left.subspan(size);
        destination->address += size;
        destination->length -= size;
        if (destination->length == 0) ++destination;
      }
    }
    // Holds the memory until the NIC has read it.
    pair_.Then([buffers = std::move(reply.payload), staged = std::move(payload)] {},
               /*urgent=*/false);
  }
  WriteFrame({header}, reply.message);
  stream_->Mark();
}

Task<absl::Status> RdmaConnection::Receive() {
  std::string bytes;
  CO_RETURN_IF_ERROR(co_await ReadStream(bytes, sizeof(RdmaFrameHeader)));
  std::string_view rest = bytes;
  const auto header = TakeStruct<RdmaFrameHeader>(rest);
  if (const absl::Status status = CheckFrameHeader(header.frame); !status.ok()) {
    co_return Malformed(status);
  }
  if (std::max(header.sources, header.destinations) > RdmaMemory::kMaxPieces) {
    co_return Malformed("a payload in too many pieces");
  }
  const size_t segment_bytes = (header.sources + header.destinations) * sizeof(RdmaSegment);
  CO_RETURN_IF_ERROR(
      co_await ReadStream(bytes, sizeof header + header.frame.message_bytes + segment_bytes));
  SetReceiving(false);
  const std::string_view body = std::string_view(bytes).substr(sizeof header);
  const Frame frame{header.frame, body.substr(0, header.frame.message_bytes)};

  if (frame.header.kind == FrameKind::kRequest) {
    rest = body.substr(frame.message.size());
    Segments sources = TakeSegments(rest, header.sources);
    Segments destinations = TakeSegments(rest, header.destinations);
    co_return co_await TakeRequest(frame, std::move(sources), std::move(destinations));
  }
  if (frame.header.kind != FrameKind::kCancel) co_return TakeReply(frame);
  // It waits its turn, since the answer must not overtake the pull of the call's own payload.
  arrivals_.push_back({frame.header.call});
  Dispatch();
  co_return absl::OkStatus();
}

Task<absl::Status> RdmaConnection::ReadStream(std::string& bytes, size_t size) {
  while (!closed()) {
    const size_t before = bytes.size();
    stream_->Read(bytes, size);
    if (bytes.size() > before) FlushAtEndOfTurn();
    if (bytes.size() == size) break;
    SetReceiving(!bytes.empty());
    co_await progressed_.Wait();
  }
  co_return end();
}

void RdmaConnection::WriteFrame(const RdmaFrameHeader& header, std::string_view message) {
  stream_->Write(BytesOf(header));
  stream_->Write(message);
  FlushAtEndOfTurn();
}

void RdmaConnection::SendKeepAlive() {
  stream_->KeepAlive();
  Flush();
}

void RdmaConnection::Flush() {
  if (closed()) return;
  const absl::StatusOr<RdmaStream::Flushed> flushed = stream_->Flush();
  if (!flushed.ok()) {
    Fail(flushed.status());
    return;
  }
  if (flushed->sent) SentToPeer();
  RepliesLeft(flushed->marks);
  if (send_blocked()) Watch();
}

Task<> RdmaConnection::Pump(std::shared_ptr<Connection> /*self*/) {
  Instant last_completion;
  bool armed = false;
  while (!closed()) {
    const absl::StatusOr<bool> found = TakeCompletions();
    if (!found.ok()) {
      Fail(found.status());
      break;
    }
    if (*found) last_completion = Loop::Current().now();
    if (*found || Loop::Current().now() - last_completion < kSpinTime) {
      armed = false;
      co_await Yield();
    } else if (std::exchange(armed, !armed)) {
      sleeps.Add();
      co_await pair_.AwaitEvent();
    } else if (const absl::Status status = pair_.Arm(); !status.ok()) {
      Fail(status);
    }
  }
}

absl::StatusOr<bool> RdmaConnection::TakeCompletions() {
  std::vector<RdmaQueuePair::Received> received;
  std::vector<std::function<void()>> done;
  ASSIGN_OR_RETURN(const bool found, pair_.Poll(received, done));
  if (!found) return false;
  for (const RdmaQueuePair::Received& message : received) {
    if (!stream_->Accept(message)) return Malformed("a message that breaks flow control");
    // Only a message shows life: the NIC of a frozen process still acknowledges work.
    HeardFromPeer();
    ++messages_received_;
  }
  for (const std::function<void()>& action : done) {
    if (!closed()) action();
  }
  progressed_.NotifyAll();
  FlushAtEndOfTurn();
  return true;
}

Task<> RdmaConnection::WatchSocket(std::shared_ptr<Connection> /*self*/) {
  char byte = 0;
  iovec piece{&byte, 1};
  while (!closed()) {
    const absl::StatusOr<size_t> received = socket_->Receive({&piece, 1});
    if (!received.ok()) {
      End(received.status());
    } else if (*received > 0) {
      End(Malformed("bytes over TCP after the move to RDMA"));
    } else {
      co_await socket_->watch().Readable();
    }
  }
}

void RdmaConnection::Fail(const absl::Status& cause) {
  End(absl::UnavailableError(fmt::format("cannot reach {}: {}", peer(), cause)));
}

void RdmaConnection::Sever() {
  pair_.Destroy();
  socket_->Shutdown();
  for (const auto& [call, loan] : loans_) loan->recall.Cancel();
  loans_.clear();
  arrivals_.clear();
  unanswered_.clear();
  progressed_.NotifyAll();
}

}  // namespace redfs
