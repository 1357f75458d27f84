// Resolves, connects, listens and accepts. Every connection begins on TCP, and may move to RDMA.
#include "rpc/transport.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <csignal>
#include <list>
#include <thread>

#include "base/log.h"
#include "base/metrics.h"
#include "base/threads.h"
#include "rpc/on_demand_connection.h"
#include "rpc/rdma_connection.h"
#include "rpc/rdma_handshake.h"
#include "rpc/secure_socket.h"
#include "rpc/tcp_connection.h"

namespace redfs {
namespace {

Gauge tcp_connections("rpc_tcp_connections");
Gauge rdma_connections("rpc_rdma_connections");

// Further connections wait in the kernel's queue.
constexpr size_t kMaxIncomingHandshakes = 512;
constexpr Duration kAcceptPause = std::chrono::milliseconds(50);

using ResolvedAddresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<ResolvedAddresses> Resolve(const Address& address, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int result =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (result != 0) {
    return absl::UnavailableError(
        fmt::format("cannot resolve the host name {}: {}", address.host, gai_strerror(result)));
  }
  return ResolvedAddresses(found, freeaddrinfo);
}

Address AddressOf(const sockaddr_storage& address) {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&address), sizeof address, host.data(), host.size(),
              nullptr, 0, NI_NUMERICHOST);
  // The port is in the same place in both families.
  return {host.data(), ntohs(reinterpret_cast<const sockaddr_in&>(address).sin_port)};
}

// Accepted sockets inherit these options.
Fd NewSocket(int family) {
  Fd fd(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return fd;
  const auto set = [&](int level, int option, int value) {
    setsockopt(fd.get(), level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  // Ends idle connections whose host has vanished.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
  return fd;
}

// A killed server's io_uring, and so its socket, outlives it for a moment. Sets errno on failure.
bool BindPatiently(const Fd& fd, const addrinfo& address) {
  constexpr int kAttempts = 50;
  for (int attempt = 1; bind(fd.get(), address.ai_addr, address.ai_addrlen) != 0; ++attempt) {
    if (errno != EADDRINUSE || attempt == kAttempts) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

absl::StatusOr<std::vector<IpEndpoint>> CheckedRdmaHosts(const TransportOptions& options) {
  std::vector<IpEndpoint> hosts;
  if (options.kind != TransportKind::kRdma) return hosts;
  if (options.rdma_hosts.size() > RdmaOffer::kMaxListeners) {
    return absl::InvalidArgumentError(
        fmt::format("give at most {} addresses for RDMA", RdmaOffer::kMaxListeners));
  }
  for (const std::string& host : options.rdma_hosts) {
    ASSIGN_OR_RETURN(const ResolvedAddresses found, Resolve({host, 0}, 0));
    hosts.push_back(IpEndpoint::Of(*found->ai_addr));
    RETURN_IF_ERROR(RdmaHandshake::CheckHost(hosts.back()));
  }
  return hosts;
}

class NetworkTransport final : public Transport {
 public:
  NetworkTransport(const TransportOptions& options, BufferPool* pool)
      : options_(options), pool_(pool), tls_(options.key) {}

  Task<absl::StatusOr<std::shared_ptr<Connection>>> Connect(Address address,
                                                            Service* service) override {
    return scope_.Run(ConnectOnDemand(std::move(address), service));
  }

  absl::StatusOr<Address> Listen(const Address& address, Service& service) override {
    ASSIGN_OR_RETURN(rdma_hosts_, CheckedRdmaHosts(options_));
    ASSIGN_OR_RETURN(const ResolvedAddresses found, Resolve(address, AI_PASSIVE));
    Fd fd = NewSocket(found->ai_family);
    sockaddr_storage bound{};
    socklen_t size = sizeof bound;
    if (!fd.valid() || !BindPatiently(fd, *found) || listen(fd.get(), SOMAXCONN) != 0 ||
        getsockname(fd.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
      const int error = errno;
      return ErrnoError(error, fmt::format("cannot listen on {}", address.ToString()));
    }
    scope_.Spawn(Accept(std::move(fd), service));
    return Address{address.host, AddressOf(bound).port};
  }

  Task<> Stop() override {
    stopped_ = true;
    for (const std::function<void()>& close : closers_) close();
    co_await scope_.Stop();
  }

 private:
  // Has Stop() call `close`, for as long as this lives.
  class Closer {
   public:
    Closer(NetworkTransport& transport, std::function<void()> close)
        : list_(transport.closers_), entry_(list_.insert(list_.end(), std::move(close))) {
      if (transport.stopped_) (*entry_)();
    }
    Closer(const Closer&) = delete;
    Closer& operator=(const Closer&) = delete;
    ~Closer() { list_.erase(entry_); }

   private:
    std::list<std::function<void()>>& list_;
    std::list<std::function<void()>>::iterator entry_;
  };

  Task<absl::StatusOr<std::shared_ptr<Connection>>> ConnectOnDemand(Address address,
                                                                    Service* service) {
    CO_ASSIGN_OR_RETURN(std::shared_ptr<Connection> link, co_await Dial(address, service));
    // An end that may be called has to stay within reach.
    if (service != nullptr || dynamic_cast<RdmaConnection*>(link.get()) == nullptr) co_return link;
    auto connection = std::make_shared<OnDemandConnection>(
        std::move(link), [this, address] { return Dial(address, nullptr); }, options_.idle_limit);
    scope_.Spawn(Run(connection));
    co_return connection;
  }

  Task<absl::StatusOr<std::shared_ptr<Connection>>> Dial(Address address, Service* service) {
    absl::StatusOr<ResolvedAddresses> found = Resolve(address, AI_NUMERICHOST);
    if (!found.ok()) {
      if (!resolver_) resolver_ = std::make_unique<WorkerPool>("resolver", 1);
      const std::function<void()> look_up = [&] { found = Resolve(address, 0); };
      co_await resolver_->Run(look_up);
    }
    CO_RETURN_IF_ERROR(found.status());
    absl::StatusOr<std::shared_ptr<Connection>> result;
    for (const addrinfo* next = found->get(); next != nullptr; next = next->ai_next) {
      Fd fd = NewSocket(next->ai_family);
      if (fd.valid() &&
          (connect(fd.get(), next->ai_addr, next->ai_addrlen) == 0 || errno == EINPROGRESS)) {
        result = co_await Establish(std::move(fd), address, SecureSocket::Role::kClient, service);
        if (!absl::IsUnavailable(result.status())) break;
      } else {
        const absl::Status cause = ErrnoError(errno);
        result =
            absl::UnavailableError(fmt::format("cannot reach {}: {}", address.ToString(), cause));
      }
    }
    co_return result;
  }

  Task<absl::StatusOr<std::shared_ptr<Connection>>> Establish(Fd fd, Address peer,
                                                              SecureSocket::Role role,
                                                              Service* service) {
    auto socket = std::make_shared<SecureSocket>(std::move(fd), peer.ToString());
    const Closer closer(*this, [&socket] { socket->Shutdown(); });
    Timer deadline;
    deadline.Set(options_.silence_limit, [&socket] { socket->Shutdown(); });
    const bool is_client = role == SecureSocket::Role::kClient;
    const bool rdma = is_client ? options_.kind == TransportKind::kRdma : !rdma_hosts_.empty();
    CO_RETURN_IF_ERROR(co_await socket->Handshake(tls_, role, options_.encrypt, rdma));
    deadline.Cancel();
    if (!socket->agreed_on_rdma()) {
      auto connection = std::make_shared<TcpConnection>(socket, service, pool_, options_, scope_);
      scope_.Spawn(RunCounted(connection, tcp_connections));
      co_return connection;
    }

    RdmaHandshake handshake(*socket, options_.silence_limit);
    const Closer interrupter(*this, [&handshake] { handshake.Interrupt(); });
    Task<RdmaHandshake::Result> move =
        is_client ? handshake.Connect() : handshake.Accept(rdma_hosts_);
    CO_ASSIGN_OR_RETURN(std::unique_ptr<RdmaStream> stream, co_await move);
    auto connection =
        RdmaConnection::Start(socket, std::move(stream), service, pool_, options_, scope_);
    scope_.Spawn(RunCounted(connection, rdma_connections));
    co_return connection;
  }

  Task<> RunCounted(std::shared_ptr<ConnectionCore> connection, Gauge& count) {
    count.Add(1);
    co_await Run(std::move(connection));
    count.Add(-1);
  }

  template <typename Kind>
  Task<> Run(std::shared_ptr<Kind> connection) {
    const Closer closer(*this, [&connection] { connection->Close(); });
    co_await connection->Run();
  }

  Task<> Accept(Fd listener, Service& service) {
    FdWatch watch(listener.get());
    const Closer closer(*this, [&] {
      shutdown(listener.get(), SHUT_RDWR);
      watch.Wake();
    });
    while (!stopped_) {
      if (incoming_handshakes_ < kMaxIncomingHandshakes) {
        sockaddr_storage peer{};
        socklen_t size = sizeof peer;
        Fd fd(accept4(listener.get(), reinterpret_cast<sockaddr*>(&peer), &size,
                      SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (fd.valid()) {
          scope_.Spawn(Admit(std::move(fd), AddressOf(peer), service));
          continue;
        }
        if (errno == EAGAIN) {
          co_await watch.Readable();
          continue;
        }
      }
      co_await scope_.Sleep(kAcceptPause);  // Out of descriptors, or of handshake slots.
    }
  }

  Task<> Admit(Fd fd, Address peer, Service& service) {
    ++incoming_handshakes_;
    const absl::StatusOr<std::shared_ptr<Connection>> connection =
        co_await Establish(std::move(fd), peer, SecureSocket::Role::kServer, &service);
    --incoming_handshakes_;
    // At most a line a second, or anybody could fill the disk that holds the log.
    if (!connection.ok() && !absl::IsUnavailable(connection.status()) && refusal_log_.Allow()) {
      LogWarning("refused a connection: {}", connection.status());
    }
  }

  const TransportOptions options_;
  BufferPool* const pool_;
  const TlsContext tls_;
  std::vector<IpEndpoint> rdma_hosts_;
  std::unique_ptr<WorkerPool> resolver_;
  std::list<std::function<void()>> closers_;
  size_t incoming_handshakes_ = 0;
  LogLimiter refusal_log_;
  bool stopped_ = false;
  TaskScope scope_;
};

}  // namespace

std::unique_ptr<Transport> Transport::Create(const TransportOptions& options, BufferPool* pool) {
  if (options.substitute) return options.substitute(options, pool);
  // OpenSSL writes to sockets with write(2).
  REDFS_CHECK(std::signal(SIGPIPE, SIG_IGN) != SIG_ERR);
  return std::make_unique<NetworkTransport>(options, pool);
}

std::unique_ptr<Transport> Transport::Tcp(const TransportOptions& options, BufferPool* pool) {
  TransportOptions tcp = options;
  tcp.kind = TransportKind::kTcp;
  return Create(tcp, pool);
}

absl::Status Transport::Prepare(const TransportOptions& options) {
  if (options.kind == TransportKind::kRdma) RETURN_IF_ERROR(RdmaNic::OpenAll());
  return CheckedRdmaHosts(options).status();
}

}  // namespace redfs
