// A client and an echo server on one loop. They use RDMA if $REDFS_RDMA_HOST is the address of one
// of this host's RDMA devices, and otherwise TCP.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/sync.h"
#include "rpc/secure_socket.h"
#include "rpc/transport.h"
#include "tests/support/growth.h"
#include "tests/support/support.h"

namespace redfs::testing {

enum Method : MethodId { kEcho = 1, kFail, kHold, kCallBack };

class EchoService final : public Service {
 public:
  Task<absl::StatusOr<Reply>> Handle(Request request) override;
  void OnClosed(Connection& /*connection*/) override { ++closed; }

  // Lets kHold requests go on.
  void Release();

  std::vector<size_t> payload_sizes;  // Of every request, in order.
  int handled = 0;
  int closed = 0;
  bool holding = true;
  Condition released;
};

TransportOptions TestOptions();

struct Pair {
  Pair();
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair();

  Loop& loop = TestLoop();
  TransportOptions options = TestOptions();
  TlsContext tls{options.key};
  std::unique_ptr<BufferPool> pool = Must(BufferPool::Create(BufferPool::kMinBudgetBytes));
  EchoService service;
  EchoService client_service;
  std::unique_ptr<Transport> server = Transport::Create(options, pool.get());
  std::unique_ptr<Transport> client = Transport::Create(options, nullptr);
  Address address;
  std::shared_ptr<Connection> connection;
};

// Unix sockets that have made the handshake. They are not loopback, so they stand for two hosts.
struct SocketPair {
  static SocketPair Greet(const TlsContext& tls, bool client_encrypts, bool server_encrypts);

  std::shared_ptr<SecureSocket> near;
  std::shared_ptr<SecureSocket> far;
  int far_fd = -1;
};

// A socket that is connecting to a port on loopback.
Fd Dial(const Address& address);

// Random bytes outside any pool, which differ with the seed.
Buffer SomeBytes(size_t size, uint64_t seed);

// Sends a message and a payload of `size`, and checks that they come back.
Task<absl::Status> Echo(Connection& connection, MethodId method, size_t size, uint64_t seed);

Task<absl::Status> StatusOf(Task<absl::StatusOr<std::string>> call);

// Starts a task, which must end before this is destroyed.
class Started {
 public:
  explicit Started(Task<absl::Status> task);

  bool ended() const { return result_.has_value(); }
  absl::Status Wait();

 private:
  std::optional<absl::Status> result_;
};

}  // namespace redfs::testing
