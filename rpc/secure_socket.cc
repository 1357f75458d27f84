#include "rpc/secure_socket.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <climits>
#include <system_error>

#include "rpc/frame.h"

namespace redfs {
namespace {

constexpr std::string_view kKeyIdentity = "redfs";
constexpr int kPipeBytes = 1 * kMiB;  // The most that Linux allows by default.

// The first bytes each way inside TLS. Its layout is the same in every protocol version.
struct Hello {
  uint32_t version = kProtocolVersion;
  uint16_t wants_encryption = 0;
  uint16_t wants_rdma = 0;
};

unsigned CopyKey(SSL* tls, unsigned char* out, unsigned room) {
  const auto* key = static_cast<const ClusterKey*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(tls)));
  if (room < key->bytes.size()) return 0;
  std::ranges::copy(key->bytes, out);
  return key->bytes.size();
}

unsigned ClientKey(SSL* tls, const char* /*hint*/, char* identity, unsigned identity_room,
                   unsigned char* key, unsigned key_room) {
  if (identity_room <= kKeyIdentity.size()) return 0;
  identity[kKeyIdentity.copy(identity, identity_room)] = '\0';
  return CopyKey(tls, key, key_room);
}

unsigned ServerKey(SSL* tls, const char* identity, unsigned char* key, unsigned key_room) {
  return identity == kKeyIdentity ? CopyKey(tls, key, key_room) : 0;
}

msghdr MessageOf(std::span<iovec> pieces) {
  return {.msg_iov = pieces.data(), .msg_iovlen = std::min<size_t>(pieces.size(), IOV_MAX)};
}

}  // namespace

TlsContext::TlsContext(const ClusterKey& key) : key_(key), context_(SSL_CTX_new(TLS_method())) {
  REDFS_CHECK(context_ != nullptr);
  SSL_CTX_set_app_data(context_, &key_);
  REDFS_CHECK(SSL_CTX_set_min_proto_version(context_, TLS1_3_VERSION) == 1);
  REDFS_CHECK(SSL_CTX_set_ciphersuites(context_, "TLS_AES_128_GCM_SHA256") == 1);
  SSL_CTX_set_psk_client_callback(context_, ClientKey);
  SSL_CTX_set_psk_server_callback(context_, ServerKey);
  SSL_CTX_set_num_tickets(context_, 0);
  SSL_CTX_set_session_cache_mode(context_, SSL_SESS_CACHE_OFF);
  SSL_CTX_set_mode(context_, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
}

TlsContext::~TlsContext() { SSL_CTX_free(context_); }

void SecureSocket::TlsDeleter::operator()(ssl_st* tls) const { SSL_free(tls); }

SecureSocket::SecureSocket(Fd socket, std::string peer)
    : socket_(std::move(socket)), watch_(socket_.get()), peer_(std::move(peer)) {}

Task<absl::Status> SecureSocket::Handshake(const TlsContext& context, Role role, bool encrypt,
                                           bool rdma) {
  tls_.reset(SSL_new(context.get()));
  SSL* tls = tls_.get();
  REDFS_CHECK(tls != nullptr && SSL_set_fd(tls, socket_.get()) == 1);
  // No certificate is trusted, so a server cannot offer one in place of the key.
  if (role == Role::kClient) SSL_set_verify(tls, SSL_VERIFY_PEER, nullptr);
  const std::function<int()> negotiate = [&] {
    return role == Role::kClient ? SSL_connect(tls) : SSL_accept(tls);
  };
  CO_RETURN_IF_ERROR(co_await DriveTls(negotiate));
  if (SSL_session_reused(tls) != 1) co_return Lost("it did not prove the cluster key");

  const Hello ours{.wants_encryption = encrypt && !PeerIsLoopback(), .wants_rdma = rdma};
  Hello theirs{.version = 0};
  const std::span<char> their_bytes(reinterpret_cast<char*>(&theirs), sizeof theirs);
  CO_RETURN_IF_ERROR(co_await SendSecret(BytesOf(ours)));
  CO_RETURN_IF_ERROR(co_await ReceiveSecret(their_bytes));
  if (theirs.version != kProtocolVersion) {
    co_return absl::FailedPreconditionError(
        fmt::format("{} speaks protocol version {} and this program version {}: run the same "
                    "release of RedFS on both",
                    peer_, theirs.version, kProtocolVersion));
  }
  if (PeerIsLoopback()) {
    // Loopback has no congestion to control, and pacing, as BBR does it, halves the rate there.
    constexpr std::string_view kAlgorithm = "reno";
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, kAlgorithm.data(), kAlgorithm.size());
  }
  agreed_on_rdma_ = rdma && theirs.wants_rdma != 0;
  // OpenSSL reads no further than the record that it needs, so the rest is still in the socket.
  if (ours.wants_encryption == 0 && theirs.wants_encryption == 0 && !agreed_on_rdma_) tls_.reset();
  co_return absl::OkStatus();
}

Task<absl::Status> SecureSocket::SendSecret(std::string_view bytes) {
  REDFS_CHECK(tls_ != nullptr);
  return DriveTls([this, bytes] { return SSL_write(tls_.get(), bytes.data(), bytes.size()); });
}

Task<absl::Status> SecureSocket::ReceiveSecret(std::span<char> bytes) {
  REDFS_CHECK(tls_ != nullptr);
  int received = 0;
  const std::function<int()> step = [&] {
    return received = SSL_read(tls_.get(), bytes.data(), bytes.size());
  };
  CO_RETURN_IF_ERROR(co_await DriveTls(step));
  if (received != std::ssize(bytes)) co_return Lost("it sent a truncated greeting");
  co_return absl::OkStatus();
}

Task<absl::Status> SecureSocket::DriveTls(std::function<int()> step) {
  while (!shut_down_) {
    ERR_clear_error();
    errno = 0;
    const int result = step();
    if (result > 0) co_return absl::OkStatus();
    const int kind = SSL_get_error(tls_.get(), result);
    if (kind == SSL_ERROR_WANT_READ) {
      co_await watch_.Readable();
    } else if (kind == SSL_ERROR_WANT_WRITE) {
      co_await watch_.Writable();
    } else {
      co_return TlsError(kind);
    }
  }
  co_return Lost("it did not answer in time");
}

absl::StatusOr<size_t> SecureSocket::Send(std::span<iovec> pieces, bool more) {
  if (shut_down_) return Lost("the connection was closed");
  if (tls_) return MoveThroughTls(pieces, /*sending=*/true);
  const msghdr message = MessageOf(pieces);
  return Moved(sendmsg(socket_.get(), &message, MSG_NOSIGNAL | (more ? MSG_MORE : 0)));
}

absl::StatusOr<size_t> SecureSocket::Receive(std::span<iovec> pieces) {
  if (shut_down_) return Lost("the connection was closed");
  if (tls_) return MoveThroughTls(pieces, /*sending=*/false);
  msghdr message = MessageOf(pieces);
  return Moved(recvmsg(socket_.get(), &message, 0));
}

bool SecureSocket::can_lend() {
  if (tls_ || pipe_in_.valid()) return !tls_;
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return false;
  pipe_out_ = Fd(ends[0]);
  pipe_in_ = Fd(ends[1]);
  // A user who has used up the allowance for pipes keeps a small one, which is only slower.
  fcntl(pipe_in_.get(), F_SETPIPE_SZ, kPipeBytes);
  return true;
}

absl::StatusOr<size_t> SecureSocket::Lend(std::span<iovec> pieces) {
  REDFS_CHECK(pipe_in_.valid() && piped_bytes_ == 0);
  const size_t count = std::min<size_t>(pieces.size(), IOV_MAX);
  ASSIGN_OR_RETURN(piped_bytes_,
                   Moved(vmsplice(pipe_in_.get(), pieces.data(), count, SPLICE_F_NONBLOCK)));
  return piped_bytes_;
}

absl::StatusOr<bool> SecureSocket::Drain(bool more) {
  const unsigned flags = SPLICE_F_NONBLOCK | (more ? SPLICE_F_MORE : 0);
  while (piped_bytes_ > 0) {
    ASSIGN_OR_RETURN(const size_t moved, Moved(splice(pipe_out_.get(), nullptr, socket_.get(),
                                                      nullptr, piped_bytes_, flags)));
    if (moved == 0) return false;
    piped_bytes_ -= moved;
  }
  return true;
}

absl::StatusOr<size_t> SecureSocket::Moved(ssize_t result) const {
  if (result > 0) return result;
  if (result == 0) return Lost("it closed the connection");
  if (errno == EAGAIN) return 0;
  return Lost(std::generic_category().message(errno));
}

absl::StatusOr<size_t> SecureSocket::MoveThroughTls(std::span<iovec> pieces, bool sending) {
  size_t total = 0;
  for (const iovec& piece : pieces) {
    size_t moved = 0;
    ERR_clear_error();
    errno = 0;
    const int result = sending ? SSL_write_ex(tls_.get(), piece.iov_base, piece.iov_len, &moved)
                               : SSL_read_ex(tls_.get(), piece.iov_base, piece.iov_len, &moved);
    if (result <= 0) {
      const int kind = SSL_get_error(tls_.get(), result);
      if (total > 0 || kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE) break;
      return TlsError(kind);
    }
    total += moved;
    if (moved < piece.iov_len) break;
  }
  return total;
}

absl::Status SecureSocket::TlsError(int kind) const {
  if (kind != SSL_ERROR_SSL) {
    return Lost(errno != 0 ? std::generic_category().message(errno) : "it closed the connection");
  }
  const auto error = ERR_peek_last_error();
  const int reason = ERR_GET_REASON(error);
  if (reason == SSL_R_BINDER_DOES_NOT_VERIFY || reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER ||
      reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR) {
    return absl::UnauthenticatedError(
        fmt::format("{} has a different cluster key: use the cluster.key of that cluster", peer_));
  }
  const char* text = ERR_reason_error_string(error);
  return Lost(fmt::format("TLS: {}", text != nullptr ? text : "unknown error"));
}

absl::Status SecureSocket::Lost(std::string_view cause) const {
  return absl::UnavailableError(fmt::format("cannot reach {}: {}", peer_, cause));
}

bool SecureSocket::PeerIsLoopback() const {
  sockaddr_storage peer{};
  socklen_t size = sizeof peer;
  if (getpeername(socket_.get(), reinterpret_cast<sockaddr*>(&peer), &size) != 0) return false;
  if (peer.ss_family == AF_INET) {
    const uint32_t host = ntohl(reinterpret_cast<const sockaddr_in&>(peer).sin_addr.s_addr);
    return host >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  const in6_addr& host = reinterpret_cast<const sockaddr_in6&>(peer).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&host) ||
         (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET);
}

void SecureSocket::Shutdown() {
  shut_down_ = true;
  shutdown(socket_.get(), SHUT_RDWR);
  watch_.Wake();
}

}  // namespace redfs
