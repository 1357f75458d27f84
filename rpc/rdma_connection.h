// A connection over RDMA. The caller lends its memory through windows, and the callee moves the
// payloads: it pulls a request's by RDMA READ and pushes a reply's by RDMA WRITE.
//
// A frame in the stream is: RdmaFrameHeader, message, RdmaSegment... (sources, then destinations).
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "rpc/connection_core.h"
#include "rpc/rdma_stream.h"
#include "rpc/secure_socket.h"

namespace redfs {

struct RdmaFrameHeader {
  FrameHeader frame;
  uint32_t sources = 0;       // Segments that hold a request's payload.
  uint32_t destinations = 0;  // Segments for its reply's.
};

class RdmaConnection final : public ConnectionCore {
 public:
  // `socket` proved the key. It carries nothing more, but its end is the connection's, so a peer
  // that dies is noticed at once. The rest is as for ConnectionCore.
  static std::shared_ptr<RdmaConnection> Start(std::shared_ptr<SecureSocket> socket,
                                               std::unique_ptr<RdmaStream> stream, Service* service,
                                               BufferPool* pool, const TransportOptions& options,
                                               TaskScope& scope);

 private:
  // A call of ours, from SendRequest() until its memory has been taken back.
  struct Loan {
    enum class State : uint8_t { kUnsent, kDropped, kSent, kAnswered };

    FrameHeader header;
    std::string message;
    BufferList payload;
    RdmaMemory sources;
    RdmaMemory destinations;
    std::vector<RdmaQueuePair::Window> windows;
    State state = State::kUnsent;
    Timer recall;
  };

  // A request that waits for its payload, or for those before it. With no request, a cancellation.
  struct Arrival {
    uint64_t call = 0;
    std::optional<Request> request;
    bool pulling = false;
  };

  using Segments = std::vector<RdmaSegment>;

  RdmaConnection(std::shared_ptr<SecureSocket> socket, std::unique_ptr<RdmaStream> stream,
                 Service* service, BufferPool* pool, const TransportOptions& options,
                 TaskScope& scope);

  // Calling.
  void SendRequest(const FrameHeader& header, std::string message, BufferList payload,
                   std::span<const std::span<char>> receive) override;
  Task<> SendLoans(std::shared_ptr<Connection> self);
  absl::Status Lend(Loan& loan);
  absl::Status TakeReply(const Frame& frame);
  void Settle(uint64_t call, size_t received_bytes);
  void Recall(uint64_t call) override;
  void AwaitRecall(Loan& loan, int ticks, int silent_ticks);

  // Serving.
  Task<absl::Status> TakeRequest(Frame frame, Segments sources, Segments destinations);
  void Dispatch();
  void SendReply(const FrameHeader& header, Reply reply) override;
  Task<> Push(std::shared_ptr<Connection> self, FrameHeader header, Reply reply,
              Segments destinations);

  // The link.
  Task<absl::Status> Receive() override;
  Task<absl::Status> ReadStream(std::string& bytes, size_t size);
  void WriteFrame(const RdmaFrameHeader& header, std::string_view message);
  void SendKeepAlive() override;
  void Flush() override;
  Task<> Pump(std::shared_ptr<Connection> self);
  absl::StatusOr<bool> TakeCompletions();
  Task<> WatchSocket(std::shared_ptr<Connection> self);
  void Fail(const absl::Status& cause);
  void Sever() override;
  bool send_blocked() const override { return stream_->has_unsent() && !pair_.busy(); }

  const std::shared_ptr<SecureSocket> socket_;
  const std::unique_ptr<RdmaStream> stream_;
  RdmaQueuePair& pair_;
  const Duration recall_tick_;
  uint64_t messages_received_ = 0;
  Condition progressed_;  // Something has completed, or the connection has ended.

  absl::flat_hash_map<uint64_t, std::shared_ptr<Loan>> loans_;
  std::deque<std::shared_ptr<Loan>> unsent_;  // SendLoans() runs while there are any.

  std::deque<Arrival> arrivals_;
  size_t pulling_bytes_ = 0;
  absl::flat_hash_map<uint64_t, Segments> unanswered_;  // Where each request's reply is to go.
};

}  // namespace redfs
