// Makes a queue pair to the peer of a socket that has proved the cluster key.
//
// The server listens through rdma_cm for this one peer only. Inside TLS it tells the client where,
// and two random tickets. The client shows one when it connects, and the server the other when it
// accepts, so the queue pair joins the two ends of that TLS session and nobody else.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "rpc/rdma_path.h"
#include "rpc/rdma_stream.h"
#include "rpc/secure_socket.h"

namespace redfs {

struct RdmaOffer {
  static constexpr size_t kMaxListeners = 16;
  using Ticket = std::array<char, 16>;

  struct Listener {
    IpEndpoint address;
    uint32_t near = 0;  // To the server's thread.
  };

  Ticket client_ticket{};
  Ticket server_ticket{};
  uint32_t count = 0;
  std::array<Listener, kMaxListeners> listeners{};
};

class RdmaHandshake {
 public:
  using Result = absl::StatusOr<std::unique_ptr<RdmaStream>>;

  // Whether a server could offer RDMA at `host`. The error names the remedy.
  static absl::Status CheckHost(const IpEndpoint& host);

  RdmaHandshake(SecureSocket& socket, Duration silence_limit)
      : socket_(socket), silence_limit_(silence_limit) {}

  // Await one of these, once.
  Task<Result> Connect();
  Task<Result> Accept(std::vector<IpEndpoint> hosts);

  // Makes it fail soon.
  void Interrupt();

 private:
  struct Event {
    rdma_cm_event_type type{};
    int status = 0;
    RdmaId requester;  // Of a request to connect.
    rdma_conn_param parameters{};
    RdmaOffer::Ticket ticket{};
  };

  absl::Status Open();
  std::vector<RdmaPath> FindPaths(const RdmaOffer& offer) const;
  Task<Result> ConnectOver(RdmaPath path, const RdmaOffer& offer);
  Task<Result> Admit(Event request, const RdmaOffer& offer);
  void SetDeadline(Duration limit);
  Task<absl::StatusOr<Event>> NextEvent();
  // Follows a call that started something, and returned `started`.
  Task<absl::StatusOr<Event>> Await(int started, rdma_cm_event_type wanted);
  absl::Status Unreachable(std::string_view cause) const;

  SecureSocket& socket_;
  const Duration silence_limit_;
  std::shared_ptr<rdma_event_channel> channel_;
  std::optional<FdWatch> watch_;
  Timer deadline_;
  bool interrupted_ = false;
};

}  // namespace redfs
