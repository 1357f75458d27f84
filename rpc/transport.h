// Makes connections. Each begins with a TLS 1.3 handshake that proves the cluster key.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/units.h"
#include "rpc/address.h"
#include "rpc/cluster_key.h"
#include "rpc/connection.h"

namespace redfs {

class Transport;

enum class TransportKind : uint8_t { kTcp, kRdma };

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

  // A connection moves to RDMA, after the handshake, if both ends say so. Nothing is encrypted
  // there.
  TransportKind kind = TransportKind::kTcp;

  // The addresses of the NICs on which a listener offers RDMA. With none, it offers only TCP.
  std::vector<std::string> rdma_hosts;

  // An RDMA connection that is unused for this long, or at most twice as long, frees its share of
  // the NIC until the next call. Callers do not notice.
  Duration idle_limit = std::chrono::seconds(60);

  // If set, makes the transport instead: for tests.
  std::function<std::unique_ptr<Transport>(const TransportOptions&, BufferPool*)> substitute;
};

// Belongs to the loop that made it.
class Transport {
 public:
  // Payloads of requests come out of `pool`, which must outlive the transport. With a null pool,
  // such requests are refused.
  static std::unique_ptr<Transport> Create(const TransportOptions& options, BufferPool* pool);

  // The same, whatever `options.kind` says: for metadata, which never uses RDMA.
  static std::unique_ptr<Transport> Tcp(const TransportOptions& options, BufferPool* pool);

  // Does now, for the whole process, the set-up that the first connection would: on RDMA, opens the
  // NICs and pins every MemoryRegion. The error names the remedy. Thread-safe.
  static absl::Status Prepare(const TransportOptions& options);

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
