// What connections do alike on every transport: match replies with calls, serve requests within
// limits, send keep-alives, and give up on a peer that has stopped.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "base/sync.h"
#include "rpc/connection.h"
#include "rpc/frame.h"
#include "rpc/transport.h"

namespace redfs {

class ConnectionCore : public Connection, public std::enable_shared_from_this<ConnectionCore> {
 public:
  // Receives until the connection ends.
  Task<> Run();

  Task<absl::StatusOr<std::string>> Call(MethodId method, std::string message,
                                         Transfer* transfer) final;
  void Abandon(Transfer& transfer) final;
  void Close() final;
  bool closed() const final { return !end_.ok(); }
  const std::string& peer() const final { return peer_; }

 protected:
  // `service` and `pool` may be null. The connection's tasks run in `scope`.
  ConnectionCore(std::string peer, Service* service, BufferPool* pool,
                 const TransportOptions& options, TaskScope& scope);

  // Takes the next bytes that the peer sends. An error ends the connection.
  virtual Task<absl::Status> Receive() = 0;
  // `receive` is good until the call is finished or detached.
  virtual void SendRequest(const FrameHeader& header, std::string message, BufferList payload,
                           std::span<const std::span<char>> receive) = 0;
  // Must lead to RepliesLeft().
  virtual void SendReply(const FrameHeader& header, Reply reply) = 0;
  virtual void SendKeepAlive() = 0;
  // Sends what is queued, as far as that needs no wait.
  virtual void Flush() = 0;
  // Takes the call's memory back from the peer, which must soon lead to Finish(), Detach() or
  // End().
  virtual void Recall(uint64_t call) = 0;
  // Ends the link. Once it returns, the peer reaches no memory of any call.
  virtual void Sever() = 0;
  // Whether the peer has yet to take something that is queued or was sent.
  virtual bool send_blocked() const = 0;
  virtual bool awaits_receipt() const { return false; }

  // Waits for a request slot, and then for the memory of the payload.
  Task<absl::StatusOr<Request>> Admit(Frame frame);
  void Serve(uint64_t call, Request request);
  void RepliesLeft(size_t count);

  // Notes a call's result. Returns where its payload belongs, or null if nobody wants it.
  absl::StatusOr<Transfer*> AcceptReply(const Frame& frame);
  // Lets the caller go on. Unless a reply was accepted, it gets Cancelled.
  void Finish(uint64_t call);
  // The same with Cancelled, but the reply is still expected.
  void Detach(uint64_t call);

  // The peer's process has shown that it runs.
  void HeardFromPeer() { silent_ticks_ = 0; }
  void SentToPeer() { sent_since_tick_ = true; }
  // Brackets the wait for the rest of something that the peer has begun to send.
  void SetReceiving(bool receiving);
  // Call whenever either end may have come to owe the other something.
  void Watch();

  void FlushAtEndOfTurn();
  absl::Status Malformed(std::string_view what) const;
  absl::Status Malformed(const absl::Status& what) const;
  void End(const absl::Status& cause);

  const absl::Status& end() const { return end_; }
  BufferPool* pool() const { return pool_; }
  TaskScope& scope() const { return scope_; }

 private:
  struct PendingCall {
    Transfer* transfer = nullptr;
    std::optional<absl::StatusOr<std::string>> result;
    Condition finished;
  };

  Task<> Answer(uint64_t call, Request request);
  void Tick();

  const std::string peer_;
  Service* const service_;
  BufferPool* const pool_;
  const Duration tick_;
  const int64_t ticks_per_answer_limit_;
  TaskScope& scope_;
  absl::Status end_;

  uint64_t next_call_ = 1;
  absl::flat_hash_map<uint64_t, PendingCall*> calls_;  // Null once detached.
  size_t requests_in_progress_ = 0;
  Condition request_finished_;
  bool holding_back_ = false;  // Not reading, for lack of memory or of request slots.
  bool flush_scheduled_ = false;

  Timer watchdog_;
  int silent_ticks_ = 0;
  int64_t ticks_ = 0;
  std::optional<int64_t> receiving_since_;  // In ticks.
  uint64_t first_recent_call_ = 0;  // Calls before it have had the answer limit by the next check.
  bool sent_since_tick_ = false;
};

}  // namespace redfs
