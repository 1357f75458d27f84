// A connection over a byte stream.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "rpc/connection_core.h"
#include "rpc/secure_socket.h"

namespace redfs {

class TcpConnection final : public ConnectionCore {
 public:
  // `service` and `pool` may be null. The connection's tasks run in `scope`.
  TcpConnection(std::shared_ptr<SecureSocket> socket, Service* service, BufferPool* pool,
                const TransportOptions& options, TaskScope& scope);

 private:
  // A call that is done once the expected bytes are in.
  struct Answered {
    uint64_t call = 0;
    size_t first_piece = 0;  // In `expected_`.
    size_t end_piece = 0;
  };

  struct Outgoing {
    Buffer bytes;
    uint32_t replies = 0;  // How many a control section holds.
    bool lend = false;
    uint64_t end = 0;  // In the stream.
  };

  // Receiving.
  Task<absl::Status> Receive() override;
  Task<absl::Status> ReceiveRequest(Frame frame, bool last);
  absl::Status ExpectReply(const Frame& frame);
  Task<absl::Status> ReceiveExpected(bool ends_batch);
  void Expect(std::span<char> destination);
  char* Scratch();
  void Recall(uint64_t call) override;

  // Sending.
  void SendRequest(const FrameHeader& header, std::string message, BufferList payload,
                   std::span<const std::span<char>> receive) override;
  void SendReply(const FrameHeader& header, Reply reply) override;
  void SendKeepAlive() override;
  void Enqueue(const FrameHeader& header, std::string_view message, const BufferList& payload);
  void SealBatch();
  void Flush() override;
  absl::StatusOr<bool> SendQueued();
  void DropSent(size_t bytes);
  void TakeReceipt(const BatchHeader& batch);
  void OweReceipt();
  void AbandonLent();
  Task<> FlushWhenWritable(std::shared_ptr<Connection> self);

  void Sever() override;
  bool send_blocked() const override { return send_blocked_; }
  bool awaits_receipt() const override { return !lent_.empty(); }

  const std::shared_ptr<SecureSocket> socket_;

  std::array<char, kPrefixBytes> prefix_{};
  size_t prefix_bytes_ = 0;      // Of the next batch, read along with the last payload.
  std::vector<iovec> expected_;  // Where the next bytes of the stream go.
  size_t expected_bytes_ = 0;
  std::vector<Answered> answered_;
  std::unique_ptr<char[]> scratch_;  // For the payloads of abandoned calls, while one is expected.
  uint64_t received_bytes_ = 0;
  bool receipt_owed_ = false;
  Timer receipt_timer_;
  size_t work_since_yield_ = 0;
  bool inside_batch_ = false;

  std::string control_;  // The batch being built.
  BatchHeader batch_;
  uint32_t batch_replies_ = 0;
  BufferList batch_payloads_;
  std::deque<Outgoing> outgoing_;
  std::deque<Outgoing> lent_;  // Sent, and not yet read by the peer.
  uint64_t queued_bytes_ = 0;
  uint64_t sent_bytes_ = 0;
  std::vector<iovec> sending_;
  bool send_blocked_ = false;
};

}  // namespace redfs
