// Makes connections. Each begins with a TLS 1.3 handshake that proves the cluster key.
#pragma once

#include <memory>

#include "base/buffer.h"
#include "base/units.h"
#include "rpc/address.h"
#include "rpc/cluster_key.h"
#include "rpc/connection.h"

namespace redfs {

struct TransportOptions {
  ClusterKey key;

  // Traffic between hosts stays encrypted unless both ends turn this off. Loopback never is.
  bool encrypt = true;

  // A peer that owes an answer, or a handshake, and sends nothing for this long is disconnected.
  // A live peer that is only slow sends keep-alives.
  Duration silence_limit = std::chrono::seconds(3);

  // A live peer that leaves a call unanswered for this long, or at most twice as long, is
  // disconnected too, and the calls' errors carry ETIMEDOUT.
  Duration answer_limit = Duration::max();
};

// Belongs to the loop that made it.
class Transport {
 public:
  // Payloads of requests come out of `pool`, which must outlive the transport. With a null pool,
  // such requests are refused.
  static std::unique_ptr<Transport> Tcp(const TransportOptions& options, BufferPool* pool);

  virtual ~Transport() = default;

  // `service`, which may be null, answers the peer's calls and must live until Stop() has ended.
  // Returns Unavailable if nothing answers, Unauthenticated if the keys differ, and
  // FailedPrecondition if the protocol versions do.
  virtual Task<absl::StatusOr<std::shared_ptr<Connection>>> Connect(Address address,
                                                                    Service* service) = 0;

  // Serves connections to `address` until Stop(). Returns the address with the port that was
  // chosen, if 0 was asked for.
  virtual absl::StatusOr<Address> Listen(const Address& address, Service& service) = 0;

  // Closes every listener and connection, and waits for the handlers that are still running, so
  // first wake any that wait for long. Must be awaited before destruction.
  virtual Task<> Stop() = 0;
};

}  // namespace redfs
