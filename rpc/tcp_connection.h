// A connection over a byte stream.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/sync.h"
#include "rpc/connection.h"
#include "rpc/frame.h"
#include "rpc/secure_socket.h"

namespace redfs {

class TcpConnection final : public Connection, public std::enable_shared_from_this<TcpConnection> {
 public:
  // `service` and `pool` may be null. The connection's tasks run in `scope`.
  TcpConnection(std::shared_ptr<SecureSocket> socket, Service* service, BufferPool* pool,
                const TransportOptions& options, TaskScope& scope);

  // Receives until the connection ends.
  Task<> Run();

  Task<absl::StatusOr<std::string>> Call(MethodId method, std::string message,
                                         Transfer* transfer) override;
  void Close() override;
  bool closed() const override { return !end_.ok(); }
  const std::string& peer() const override { return socket_->peer(); }

 private:
  struct PendingCall {
    Transfer* transfer = nullptr;
    std::optional<absl::StatusOr<std::string>> result;  // Set when the reply's header arrives.
    Condition finished;
  };

  struct Outgoing {
    Buffer bytes;
    uint32_t replies = 0;  // How many a control section holds.
    bool lend = false;
    uint64_t end = 0;  // In the stream.
  };

  // Receiving.
  Task<absl::Status> ReceiveBatch();
  Task<absl::Status> ReceiveRequest(FrameHeader header, std::string_view message, bool last);
  absl::Status ExpectReply(const FrameHeader& header, std::string_view message);
  Task<absl::Status> ReceiveExpected(bool ends_batch);
  void Expect(std::span<char> destination);
  Task<> Serve(uint64_t call, Request request);
  absl::Status Malformed(std::string_view what) const;

  // Sending.
  void Enqueue(FrameHeader header, std::string_view message, const BufferList& payload);
  void SealBatch();
  void Flush();
  absl::StatusOr<bool> SendQueued();
  void DropSent(size_t bytes);
  void TakeReceipt(const BatchHeader& batch);
  void OweReceipt();
  void AbandonLent();
  Task<> FlushWhenWritable(std::shared_ptr<TcpConnection> self);

  // Liveness.
  void Watch();
  void Tick();
  void End(const absl::Status& cause);

  const std::shared_ptr<SecureSocket> socket_;
  Service* const service_;
  BufferPool* const pool_;
  const Duration tick_;
  const int64_t ticks_per_answer_limit_;
  TaskScope& scope_;
  absl::Status end_;

  uint64_t next_call_ = 1;
  absl::flat_hash_map<uint64_t, PendingCall*> calls_;
  size_t requests_in_progress_ = 0;
  Condition request_finished_;

  std::array<char, kPrefixBytes> prefix_{};
  size_t prefix_bytes_ = 0;      // Of the next batch, read along with the last payload.
  std::vector<iovec> expected_;  // Where the next bytes of the stream go.
  size_t expected_bytes_ = 0;
  std::vector<uint64_t> answered_;  // Calls that are done once the expected bytes are in.
  uint64_t received_bytes_ = 0;
  bool receipt_owed_ = false;
  Timer receipt_timer_;
  size_t work_since_yield_ = 0;
  bool inside_batch_ = false;
  bool holding_back_ = false;  // Not reading, for lack of memory or of request slots.

  std::string control_;  // The batch being built.
  BatchHeader batch_;
  uint32_t batch_replies_ = 0;
  BufferList batch_payloads_;
  std::deque<Outgoing> outgoing_;
  std::deque<Outgoing> lent_;  // Sent, and not yet read by the peer.
  uint64_t queued_bytes_ = 0;
  uint64_t sent_bytes_ = 0;
  std::vector<iovec> sending_;
  bool flush_scheduled_ = false;
  bool send_blocked_ = false;

  Timer watchdog_;
  int silent_ticks_ = 0;
  int64_t ticks_ = 0;
  uint64_t first_recent_call_ = 0;  // Calls before it have had the answer limit by the next check.
  bool sent_since_tick_ = false;
};

}  // namespace redfs
