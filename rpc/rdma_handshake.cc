#include "rpc/rdma_handshake.h"

#include <fcntl.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "base/random.h"
#include "rpc/frame.h"

namespace redfs {
namespace {

using Channel = std::shared_ptr<rdma_event_channel>;

// Each may take half the silence limit.
constexpr int kMaxPathsTried = 4;

constexpr int kMaxReadsInFlight = 16;
constexpr uint8_t kRetries = 6;  // Soft-RoCE takes 7, the most that fits, to mean for ever.
// Credits keep a receive posted for every message, so a peer that is not ready is broken. To retry
// would stall for 655 ms each time.
constexpr uint8_t kNotReadyRetries = 0;

absl::StatusOr<Channel> NewChannel() {
  RETURN_IF_ERROR(RdmaNic::OpenAll());
  rdma_event_channel* opened = rdma_create_event_channel();
  if (opened == nullptr) return RdmaResourceError(errno, "open rdma_cm (`modprobe rdma_ucm`)");
  Channel channel(opened, rdma_destroy_event_channel);
  if (fcntl(channel->fd, F_SETFL, O_NONBLOCK) != 0) return ErrnoError(errno, "rdma_cm");
  return channel;
}

RdmaId Own(rdma_cm_id* id, const Channel& channel) {
  return {id, [channel](rdma_cm_id* done) { rdma_destroy_id(done); }};
}

// The result's `verbs` is a usable NIC.
absl::StatusOr<RdmaId> BindTo(IpEndpoint host, const Channel& channel) {
  rdma_cm_id* created = nullptr;
  if (rdma_create_id(channel.get(), &created, nullptr, RDMA_PS_TCP) != 0) {
    return RdmaResourceError(errno, "make a connection");
  }
  RdmaId id = Own(created, channel);
  if (rdma_bind_addr(created, &host.any) == 0 && RdmaNic::Find(id->verbs) != nullptr) return id;
  return absl::FailedPreconditionError(
      fmt::format("{} is not the address of a usable RDMA device of this host: give the address of "
                  "an interface that `rdma link` shows, or of IPoIB",
                  host.host()));
}

rdma_conn_param ParametersFor(const RdmaNic& nic, const RdmaOffer::Ticket& ticket) {
  return {
      .private_data = ticket.data(),
      .private_data_len = sizeof ticket,
      .responder_resources =
          static_cast<uint8_t>(std::min(kMaxReadsInFlight, nic.limits.max_qp_rd_atom)),
      .initiator_depth =
          static_cast<uint8_t>(std::min(kMaxReadsInFlight, nic.limits.max_qp_init_rd_atom)),
      .retry_count = kRetries,
      .rnr_retry_count = kNotReadyRetries,
  };
}

bool Matches(const RdmaOffer::Ticket& a, const RdmaOffer::Ticket& b) {
  return CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace

absl::Status RdmaHandshake::CheckHost(const IpEndpoint& host) {
  ASSIGN_OR_RETURN(const Channel channel, NewChannel());
  return BindTo(host, channel).status();
}

absl::Status RdmaHandshake::Open() {
  ASSIGN_OR_RETURN(channel_, NewChannel());
  watch_.emplace(channel_->fd);
  return absl::OkStatus();
}

void RdmaHandshake::Interrupt() {
  interrupted_ = true;
  if (watch_) watch_->Wake();
}

Task<RdmaHandshake::Result> RdmaHandshake::Connect() {
  CO_RETURN_IF_ERROR(Open());
  RdmaOffer offer;
  deadline_.Set(silence_limit_, [this] { socket_.Shutdown(); });
  const std::span<char> offer_bytes(reinterpret_cast<char*>(&offer), sizeof offer);
  CO_RETURN_IF_ERROR(co_await socket_.ReceiveSecret(offer_bytes));

  std::vector<RdmaPath> paths = FindPaths(offer);
  Result result = Unreachable(
      "no RDMA device of this host leads to one of its own. Check `rdma link` and the addresses "
      "of the interfaces, or use the transport tcp");
  for (int tried = 0; tried < kMaxPathsTried && !paths.empty(); ++tried, DropFailedPath(paths)) {
    result = co_await ConnectOver(paths.front(), offer);
    if (!absl::IsUnavailable(result.status())) break;
    result = absl::UnavailableError(fmt::format("{} (from {} to {})", result.status(),
                                                paths[0].local.host(), paths[0].remote.host()));
  }
  co_return result;
}

std::vector<RdmaPath> RdmaHandshake::FindPaths(const RdmaOffer& offer) const {
  std::vector<RdmaPath> paths;
  const size_t count = std::min<size_t>(offer.count, offer.listeners.size());
  for (const RdmaOffer::Listener& listener : std::span(offer.listeners).first(count)) {
    for (const IpEndpoint& source : SourcesFor(listener.address)) {
      const absl::StatusOr<RdmaId> id = BindTo(source, channel_);
      if (!id.ok()) continue;
      const bool near = RunsOnNumaNode(RdmaNic::Find((*id)->verbs)->numa_node);
      paths.push_back({source, listener.address, near, listener.near != 0});
    }
  }
  RankPaths(paths, RandomId());
  return paths;
}

Task<RdmaHandshake::Result> RdmaHandshake::ConnectOver(RdmaPath path, const RdmaOffer& offer) {
  const Duration limit = silence_limit_ / 2;
  const int milliseconds = std::chrono::ceil<std::chrono::milliseconds>(limit).count();
  SetDeadline(limit);
  // rdma_cm chooses the GIDs, and with them the RoCE version and the VLAN, by the addresses.
  CO_ASSIGN_OR_RETURN(const RdmaId id, BindTo(path.local, channel_));
  const RdmaNic& nic = *RdmaNic::Find(id->verbs);
  int started = rdma_resolve_addr(id.get(), nullptr, &path.remote.any, milliseconds);
  CO_RETURN_IF_ERROR((co_await Await(started, RDMA_CM_EVENT_ADDR_RESOLVED)).status());
  started = rdma_resolve_route(id.get(), milliseconds);
  CO_RETURN_IF_ERROR((co_await Await(started, RDMA_CM_EVENT_ROUTE_RESOLVED)).status());

  CO_ASSIGN_OR_RETURN(std::unique_ptr<RdmaStream> stream, RdmaStream::Create(id, nic));
  rdma_conn_param parameters = ParametersFor(nic, offer.client_ticket);
  started = rdma_connect(id.get(), &parameters);
  CO_ASSIGN_OR_RETURN(const Event accepted, co_await Await(started, RDMA_CM_EVENT_ESTABLISHED));
  if (!Matches(accepted.ticket, offer.server_ticket)) co_return Unreachable("a stranger answered");
  co_return stream;
}

Task<RdmaHandshake::Result> RdmaHandshake::Accept(std::vector<IpEndpoint> hosts) {
  CO_RETURN_IF_ERROR(Open());
  RdmaOffer offer;
  FillRandom(offer.client_ticket);
  FillRandom(offer.server_ticket);
  std::vector<RdmaId> listeners;
  for (const IpEndpoint& host : hosts) {
    // A NIC that has lost its address is left out.
    const RdmaId id = BindTo(host, channel_).value_or(nullptr);
    if (!id || rdma_listen(id.get(), kMaxPathsTried) != 0) continue;
    const bool near = RunsOnNumaNode(RdmaNic::Find(id->verbs)->numa_node);
    offer.listeners.at(offer.count++) = {IpEndpoint::Of(*rdma_get_local_addr(id.get())), near};
    listeners.push_back(id);
  }
  deadline_.Set(silence_limit_, [this] { socket_.Shutdown(); });
  CO_RETURN_IF_ERROR(co_await socket_.SendSecret(BytesOf(offer)));

  SetDeadline(silence_limit_ * (kMaxPathsTried + 1) / 2);
  while (true) {
    CO_ASSIGN_OR_RETURN(Event event, co_await NextEvent());
    if (!event.requester) continue;
    if (Matches(event.ticket, offer.client_ticket)) {
      listeners.clear();
      co_return co_await Admit(std::move(event), offer);
    }
    rdma_reject(event.requester.get(), nullptr, 0);
  }
}

Task<RdmaHandshake::Result> RdmaHandshake::Admit(Event request, const RdmaOffer& offer) {
  rdma_cm_id* id = request.requester.get();
  const RdmaNic* nic = RdmaNic::Find(id->verbs);
  if (nic == nullptr) co_return Unreachable("it came through a device that cannot be used");
  CO_ASSIGN_OR_RETURN(std::unique_ptr<RdmaStream> stream,
                      RdmaStream::Create(request.requester, *nic));
  rdma_conn_param parameters = ParametersFor(*nic, offer.server_ticket);
  parameters.initiator_depth =
      std::min(parameters.initiator_depth, request.parameters.initiator_depth);
  parameters.responder_resources =
      std::min(parameters.responder_resources, request.parameters.responder_resources);
  const int started = rdma_accept(id, &parameters);
  CO_RETURN_IF_ERROR((co_await Await(started, RDMA_CM_EVENT_ESTABLISHED)).status());
  co_return stream;
}

void RdmaHandshake::SetDeadline(Duration limit) {
  deadline_.Set(limit, [this] { watch_->Wake(); });
}

Task<absl::StatusOr<RdmaHandshake::Event>> RdmaHandshake::NextEvent() {
  rdma_cm_event* raw = nullptr;
  while (interrupted_ || rdma_get_cm_event(channel_.get(), &raw) != 0) {
    if (interrupted_ || !deadline_.is_set()) co_return Unreachable("it did not answer in time");
    if (errno != EAGAIN) co_return Unreachable(fmt::format("{}", ErrnoError(errno)));
    co_await watch_->Readable();
  }
  Event event{.type = raw->event, .status = raw->status, .parameters = raw->param.conn};
  if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST) event.requester = Own(raw->id, channel_);
  // The fabric may pad private data.
  if (event.parameters.private_data_len >= event.ticket.size()) {
    std::memcpy(event.ticket.data(), event.parameters.private_data, event.ticket.size());
  }
  rdma_ack_cm_event(raw);
  co_return event;
}

Task<absl::StatusOr<RdmaHandshake::Event>> RdmaHandshake::Await(int started,
                                                                rdma_cm_event_type wanted) {
  if (started != 0) co_return Unreachable(fmt::format("{}", ErrnoError(errno)));
  CO_ASSIGN_OR_RETURN(Event event, co_await NextEvent());
  if (event.type == wanted) co_return event;
  co_return Unreachable(fmt::format("{}, status {}", rdma_event_str(event.type), event.status));
}

absl::Status RdmaHandshake::Unreachable(std::string_view cause) const {
  return absl::UnavailableError(fmt::format("cannot reach {} by RDMA: {}", socket_.peer(), cause));
}

}  // namespace redfs
