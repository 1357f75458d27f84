#include "meta_client/lease.h"

#include <algorithm>
#include <optional>

#include "base/boot_time.h"
#include "base/log.h"
#include "base/metrics.h"
#include "base/random.h"
#include "proto/standby.h"

namespace redfs::meta_client {
namespace {

using std::chrono::milliseconds;

Counter calls("meta_client_calls_total");
Counter background_calls("meta_client_background_calls_total");
Histogram call_latency("meta_client_call_seconds");
Gauge is_attached("meta_client_attached");

constexpr int kRenewalsPerLease = 4;
constexpr Duration kShortestPause = milliseconds(10);
constexpr Duration kLongestPause = milliseconds(250);

// A server whose disk has hung still sends keep-alives and renews leases.
constexpr Duration kLeaveLimit = std::chrono::seconds(3);
constexpr Duration kShortestAttachLimit = std::chrono::seconds(10);

absl::Status Stopped() { return ErrnoError(EIO, "the mount is stopping"); }

Task<absl::StatusOr<std::string>> CallInBackground(std::shared_ptr<Connection> connection,
                                                   MethodId method, std::string message) {
  background_calls.Add();
  co_return co_await connection->Call(method, std::move(message), nullptr);
}

Task<> IgnoreResult(Task<absl::StatusOr<std::string>> call) { (co_await call).IgnoreError(); }

}  // namespace

Lease::Lease(MetaClientOptions options, const TransportOptions& transport, Tenant& tenant)
    : options_(std::move(options)),
      tenant_(tenant),
      transport_(Transport::Tcp(transport, nullptr)),
      mount_(MountId{RandomId()}) {}

Task<absl::Status> Lease::Start() {
  Backoff backoff(kLongestTakeover);
  absl::Status status = co_await AttachToAny();
  while (IsStandingBy(status)) {
    if (!co_await backoff.Pause()) break;
    status = co_await AttachToAny();
  }
  CO_RETURN_IF_ERROR(status);
  tasks_.Spawn(Keep());
  co_return absl::OkStatus();
}

Task<> Lease::Stop() {
  if (std::exchange(stopped_, true)) co_return;
  expires_at_ = {};
  changed_.NotifyAll();
  if (attached_) {
    Timer patience;
    patience.Set(kLeaveLimit, [this] { Disconnect(); });
    co_await IgnoreResult(CallInBackground(connection_, wire::META_LEAVE, ""));
  }
  Disconnect();
  co_await transport_->Stop();
  co_await standby_.Stop();
  co_await tasks_.Stop();
  while (calls_ > 0) co_await changed_.Wait();
}

Duration Lease::time_left() const { return expires_at_ - BootTime(); }

Task<absl::StatusOr<std::string>> Lease::Exchange(MethodId method,
                                                  const google::protobuf::MessageLite& request,
                                                  const CallOptions& options) {
  ++calls_;
  std::optional<Histogram::Timer> timer;
  if (options.interrupted == nullptr) timer.emplace(call_latency);  // A lock may take any time.
  absl::StatusOr<std::string> reply = co_await SendUntilAnswered(method, request, options);
  if (--calls_ == 0 && stopped_) changed_.NotifyAll();
  co_return reply;
}

Task<absl::StatusOr<std::string>> Lease::SendUntilAnswered(
    MethodId method, const google::protobuf::MessageLite& request, const CallOptions& options) {
  bool timed_out = false;
  std::shared_ptr<Connection> connection;  // That the request is waiting on.
  Timer patience;
  if (options.interrupted == nullptr) {
    // Only a break ends a call in flight. It also stops the server from acting on it later.
    patience.Set(options_.io_timeout, [&] {
      timed_out = true;
      if (connection != nullptr && connection == connection_) Disconnect();
      changed_.NotifyAll();
    });
  }
  std::optional<MountId> sent_as;
  while (!stopped_) {
    if (options.interrupted != nullptr && *options.interrupted) co_return ErrnoError(EINTR);
    if (timed_out) {
      // Nothing recalls what a mount's own change makes stale, and this one may have been made.
      if (options.changes_state && sent_as) expires_at_ = {};
      if (last_failure_.ok()) co_return ErrnoError(EIO, "the metadata server took too long");
      co_return ErrnoError(EIO, fmt::format("no metadata server answered ({})", last_failure_));
    }
    if (attached_ && !valid()) Disconnect();
    if (!attached_) {
      co_await changed_.Wait();
      continue;
    }
    if (options.changes_state && sent_as && *sent_as != mount_) {
      co_return ErrnoError(EIO, "the mount was fenced while a change was in flight");
    }
    sent_as = mount_;
    (options.background ? background_calls : calls).Add();
    connection = connection_;
    auto reply = co_await connection->Call(method, request.SerializeAsString(), nullptr);
    if (!absl::IsUnavailable(reply.status())) co_return reply;
    if (std::exchange(connection, nullptr) == connection_) Disconnect();
  }
  co_return Stopped();
}

Task<std::optional<std::string>> Lease::AskStandby(MethodId method,
                                                   const google::protobuf::MessageLite& request) {
  if (!attached_ || stopped_) co_return std::nullopt;
  const Address& active = options_.servers[(next_server_ - 1) % options_.servers.size()];
  ++calls_;
  std::optional<std::string> reply =
      co_await standby_.Ask(active, method, request.SerializeAsString());
  if (--calls_ == 0 && stopped_) changed_.NotifyAll();
  co_return reply;
}

void Lease::Post(MethodId method, const google::protobuf::MessageLite& request) {
  if (connection_ == nullptr || stopped_) return;
  tasks_.Spawn(IgnoreResult(CallInBackground(connection_, method, request.SerializeAsString())));
}

Task<absl::StatusOr<Reply>> Lease::Handle(Request request) {
  if (request.method != wire::MOUNT_RECALL) co_return absl::UnimplementedError("no such method");
  CO_ASSIGN_OR_RETURN(auto recall, ParseMessage<wire::RecallRequest>(request.message));
  const wire::RecallReply reply = co_await tenant_.OnRecall(std::move(recall));
  co_return Reply{.message = reply.SerializeAsString()};
}

void Lease::OnClosed(Connection& connection) {
  if (&connection == connection_.get()) Disconnect();
}

void Lease::Disconnect() {
  attached_ = false;
  is_attached.Set(0);
  if (const std::shared_ptr<Connection> connection = std::exchange(connection_, nullptr)) {
    connection->Close();
  }
  changed_.NotifyAll();
}

Task<> Lease::Keep() {
  Duration pause = kShortestPause;
  while (!stopped_) {
    if (attached_) {
      const Duration until_renewal = time_left() - (length_ - length_ / kRenewalsPerLease);
      if (until_renewal > Duration::zero()) {
        co_await changed_.WaitFor(until_renewal);
      } else {
        co_await Renew();
      }
      continue;
    }
    const absl::Status status = co_await AttachToAny();
    if (stopped_) break;
    if (status.ok()) {
      LogInfo("attached to the metadata server again");
      pause = kShortestPause;
    } else {
      if (status.code() != last_failure_.code()) LogWarning("calls are on hold: {}", status);
      co_await tasks_.Sleep(pause);
      pause = std::min(2 * pause, kLongestPause);
    }
    last_failure_ = status;
  }
}

Task<> Lease::Renew() {
  const Duration sent_at = BootTime();
  const auto answer = co_await CallInBackground(connection_, wire::META_RENEW, "");
  if (stopped_) co_return;
  wire::RenewReply reply;
  // Once the lease has lapsed the server may have stopped waiting for recalls, so the caches have
  // to go; attaching again sees to that.
  if (!answer.ok() || !reply.ParseFromString(*answer) || !valid()) {
    Disconnect();
    co_return;
  }
  expires_at_ = sent_at + length_;
  if (reply.shed()) tenant_.ShedGrants();
}

Task<absl::Status> Lease::AttachToAny() {
  const size_t count = options_.servers.size();
  absl::Status failure = absl::InvalidArgumentError("no metadata server was given");
  for (size_t tried = 0; tried < count; ++tried) {
    if (stopped_) co_return Stopped();
    // After a break, the server that was lost comes last: if it is dead it takes longest to tell.
    const Address& server = options_.servers[next_server_++ % count];
    const auto connection = co_await transport_->Connect(server, this);
    absl::Status status = connection.status();
    if (status.ok()) {
      Timer patience;
      patience.Set(std::max(options_.io_timeout, kShortestAttachLimit),
                   [&connection] { (*connection)->Close(); });
      status = co_await AttachOn(*connection);
      if (status.ok()) co_return status;
      (*connection)->Close();
      Disconnect();
    }
    failure = tried == 0 ? status : MoreTelling(failure, status);
  }
  co_return failure;
}

Task<absl::Status> Lease::AttachOn(std::shared_ptr<Connection> connection) {
  // Attaching stands for the answer to every recall that was missed.
  const Duration kernel_trusts_for = tenant_.KernelCachesExpireAt() - Clock::now();
  if (kernel_trusts_for > Duration::zero()) co_await tasks_.Sleep(kernel_trusts_for);

  while (!stopped_) {
    wire::AttachRequest request;
    request.set_mount(Raw(mount_));
    request.set_is_new(is_new_);
    request.set_attempt(++attempts_);
    request.set_store(store_);
    request.set_io_timeout_ms(std::chrono::ceil<milliseconds>(options_.io_timeout).count());
    expires_at_ = {};
    tenant_.Reclaim(request);
    connection_ = connection;
    const Duration sent_at = BootTime();
    CO_ASSIGN_OR_RETURN(
        const std::string answer,
        co_await CallInBackground(connection, wire::META_ATTACH, request.SerializeAsString()));
    CO_ASSIGN_OR_RETURN(const auto reply, ParseMessage<wire::AttachReply>(answer));
    if (stopped_) break;
    tenant_.OnAttachReply(reply);
    is_new_ = reply.fenced();
    if (reply.fenced()) {
      LogError("this mount was fenced: its locks and its uncommitted writes are lost");
      mount_ = MountId{RandomId()};
      continue;
    }
    store_ = reply.store();
    if (connection->closed()) co_return absl::UnavailableError("the metadata server hung up");
    length_ = milliseconds(reply.lease_ms());
    expires_at_ = sent_at + length_;
    attached_ = true;
    is_attached.Set(1);
    changed_.NotifyAll();
    co_return absl::OkStatus();
  }
  co_return Stopped();
}

}  // namespace redfs::meta_client
