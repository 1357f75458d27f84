// Calls between processes, whatever transport carries them. Either end may call the other.
// Everything here belongs to the loop that made it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/status.h"
#include "base/task.h"
#include "base/units.h"

namespace redfs {

using MethodId = uint16_t;

// A peer that exceeds a size limit is disconnected; a caller that would gets InvalidArgument.
inline constexpr size_t kMaxMessageBytes = 4 * kMiB;
inline constexpr size_t kMaxPayloadBytes = 4 * kMiB;

// A connection stops reading while this many of its peer's requests are unanswered or unsent.
inline constexpr size_t kMaxRequestsInProgress = 4096;

class Connection;

struct Request {
  MethodId method = 0;
  std::string message;
  Buffer payload;  // Page-aligned, from the receiver's pool, in a whole number of pages.
  std::shared_ptr<Connection> connection;
};

struct Reply {
  std::string message;
  BufferList payload;  // Held, not copied, until it has been sent.
};

class Service {
 public:
  virtual ~Service() = default;

  // Started for each request in the order of arrival; they then run side by side. An error reaches
  // the caller with its code, message and errno.
  virtual Task<absl::StatusOr<Reply>> Handle(Request request) = 0;

  // Called once when a connection ends. Some of its requests may still be running.
  virtual void OnClosed(Connection& /*connection*/) {}
};

// The memory that a caller lends to one call.
struct Transfer {
  BufferList send;  // The request's payload: taken, and dropped once the peer has it.
  std::vector<std::span<char>> receive;  // Filled in order by the reply's payload.
  size_t received_bytes = 0;
};

class Connection {
 public:
  virtual ~Connection() = default;

  // Returns the reply's message. All calls made in one turn of the loop leave together, in order.
  // Unavailable means that the connection ended first, so the request may or may not have been
  // served. Once this returns, nothing more is written to `transfer`, which may be null.
  virtual Task<absl::StatusOr<std::string>> Call(MethodId method, std::string message,
                                                 Transfer* transfer) = 0;

  // Gives up on the call that was lent `transfer`, if it is still in flight. The call returns
  // Cancelled, or its own outcome if that comes first, and as ever its memory is the caller's only
  // then. On TCP that is at once. On RDMA it takes a round trip, and a peer that lets a twelfth of
  // the silence limit pass is disconnected.
  virtual void Abandon(Transfer& transfer) = 0;

  // Fails the calls in flight. A connection stays open until one end closes it.
  virtual void Close() = 0;
  virtual bool closed() const = 0;

  // The other end's address, for messages.
  virtual const std::string& peer() const = 0;
};

// Parses a protobuf message that a peer sent.
template <typename Message>
absl::StatusOr<Message> ParseMessage(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) return absl::InvalidArgumentError("malformed message");
  return message;
}

}  // namespace redfs
