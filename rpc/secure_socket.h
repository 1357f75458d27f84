// A TCP socket whose peer has proved the cluster key.
#pragma once

#include <sys/uio.h>

#include <memory>
#include <span>
#include <string>

#include "base/fd.h"
#include "base/fd_watch.h"
#include "rpc/transport.h"

struct ssl_st;
struct ssl_ctx_st;

namespace redfs {

// Raised with every change to framing or messages that an older peer would misread.
inline constexpr uint32_t kProtocolVersion = 1;

// The key and the TLS settings that a transport's sockets share.
class TlsContext {
 public:
  explicit TlsContext(const ClusterKey& key);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;
  ~TlsContext();

  ssl_ctx_st* get() const { return context_; }

 private:
  ClusterKey key_;
  ssl_ctx_st* context_;
};

class SecureSocket {
 public:
  enum class Role : uint8_t { kClient, kServer };

  // `socket` is non-blocking, and connected or connecting.
  SecureSocket(Fd socket, std::string peer);

  // Proves the key both ways, compares protocol versions, and leaves TLS if neither end wants it.
  Task<absl::Status> Handshake(const TlsContext& context, Role role, bool encrypt,
                               bool rdma = false);

  // Whether both ends asked for RDMA. Then the socket stays inside TLS, for these two, which move
  // one record of a size that both ends know.
  bool agreed_on_rdma() const { return agreed_on_rdma_; }
  Task<absl::Status> SendSecret(std::string_view bytes);
  Task<absl::Status> ReceiveSecret(std::span<char> bytes);

  // Move as many bytes as can be moved now; 0 means "wait". The end of the stream is an error.
  // `more` says that further bytes follow at once.
  absl::StatusOr<size_t> Send(std::span<iovec> pieces, bool more = false);
  absl::StatusOr<size_t> Receive(std::span<iovec> pieces);

  // Like Send(), but the kernel takes references to the pages and copies nothing, so they must not
  // change until the peer has read them. REQUIRES: can_lend().
  absl::StatusOr<size_t> Lend(std::span<iovec> pieces);
  bool can_lend();

  // Passes on what Lend() has taken and the socket has not, and returns whether that was all of it.
  // Until it was, nothing else may be sent.
  absl::StatusOr<bool> Drain(bool more);

  // Makes every waiter wake and every later call fail.
  void Shutdown();

  FdWatch& watch() { return watch_; }
  const std::string& peer() const { return peer_; }

 private:
  struct TlsDeleter {
    void operator()(ssl_st* tls) const;
  };

  // Repeats an OpenSSL call until it has no more need to wait.
  Task<absl::Status> DriveTls(std::function<int()> step);
  absl::StatusOr<size_t> MoveThroughTls(std::span<iovec> pieces, bool sending);
  absl::StatusOr<size_t> Moved(ssize_t result) const;
  absl::Status TlsError(int kind) const;
  absl::Status Lost(std::string_view cause) const;
  bool PeerIsLoopback() const;

  Fd socket_;
  FdWatch watch_;
  std::string peer_;
  std::unique_ptr<ssl_st, TlsDeleter> tls_;
  Fd pipe_in_;  // Lent pages reach the socket through a pipe.
  Fd pipe_out_;
  size_t piped_bytes_ = 0;
  bool shut_down_ = false;
  bool agreed_on_rdma_ = false;
};

}  // namespace redfs
