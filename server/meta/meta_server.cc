// Listens, and takes turns with other servers at being the active one. What the active one does is
// in active_server.cc.
#include "server/meta/meta_server.h"

#include "base/log.h"
#include "base/metrics.h"
#include "proto/standby.h"
#include "server/meta/active_server.h"
#include "server/meta/namespace_service.h"
#include "server/meta/open_stores.h"
#include "server/meta/router.h"

namespace redfs::meta {
namespace {

Gauge is_active("meta_active");
Counter terms("meta_terms_total");
Counter standby_layouts("meta_standby_layouts_total");

constexpr uint64_t kMinMemoryBytes = 32 * kMiB;
constexpr Duration kMinLease = std::chrono::milliseconds(100);
constexpr int kAttemptsPerTermLease = 20;

absl::Status CheckOptions(const MetaOptions& options) {
  if (options.memory_bytes < kMinMemoryBytes) {
    return absl::InvalidArgumentError("the metadata server needs at least 32 MiB of memory");
  }
  if (std::min(options.lease, options.term_lease) < kMinLease) {
    return absl::InvalidArgumentError("a lease is at least 100 ms");
  }
  const Geometry& geometry = options.geometry;
  if (geometry.k > kMaxDataShards || geometry.m > kMaxParityShards) {
    return absl::InvalidArgumentError(fmt::format(
        "a stripe has at most {} data and {} parity shards", kMaxDataShards, kMaxParityShards));
  }
  const Group sample{
      .id = {1, 1}, .geometry = geometry, .devices = std::vector<DeviceId>(geometry.width())};
  if (sample.Validate().ok()) return absl::OkStatus();
  return absl::InvalidArgumentError("a stripe needs a data shard, and a unit of 4 to 64 KiB");
}

class Contender final : public MetaServer, public Service {
 public:
  Contender(MetaOptions options, std::unique_ptr<Backend> backend)
      : options_(std::move(options)), backend_(std::move(backend)) {}

  Task<absl::Status> Serve() {
    // Listening comes first, so that a server that cannot takes nobody's term.
    CO_ASSIGN_OR_RETURN(address_, transport_->Listen(options_.listen, *this));
    CO_RETURN_IF_ERROR(co_await TryToLead());
    if (!active()) LogInfo("standing by: another metadata server is active");
    turns_.Spawn(TakeTurns());
    co_return absl::OkStatus();
  }

  const Address& address() const override { return address_; }
  bool active() const override { return active_ != nullptr && term_->valid(); }

  Task<> Stop() override {
    stopping_ = true;
    const std::shared_ptr<Term> term = term_;
    if (term != nullptr) co_await term->Stop();
    backend_->Interrupt();
    co_await turns_.Stop();
    co_await transport_->Stop();
  }

  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    backend_->NoteCall();
    if (!active()) co_return co_await HandleAsStandby(std::move(request));
    const std::shared_ptr<Term> term = term_;
    absl::StatusOr<Reply> reply = co_await active_->Handle(std::move(request));
    // The answer may rest on caches, which are right only while nobody else can be active.
    if (!term->valid()) co_return StandingBy();
    co_return reply;
  }

  void OnClosed(Connection& connection) override {
    if (parts_ != nullptr) parts_->OnClosed(connection);
  }

 private:
  Task<absl::StatusOr<Reply>> HandleAsStandby(Request request) {
    Stores* const stores = backend_->shared_stores();
    if (request.method != wire::META_LAYOUT || stores == nullptr) co_return StandingBy();
    CO_ASSIGN_OR_RETURN(const auto layout, ParseMessage<wire::LayoutRequest>(request.message));
    standby_layouts.Add();
    co_return ToReply(co_await FetchLayout(*stores, layout));
  }

  Task<> TakeTurns() {
    absl::Status last;
    while (true) {
      if (term_ != nullptr) {
        const absl::Status ending = co_await term_->AwaitEnd();
        if (!stopping_) LogWarning("standing by: {}", ending);
        co_await StepDown();
      }
      co_await turns_.Sleep(options_.term_lease / kAttemptsPerTermLease);
      if (stopping_) co_return;
      const absl::Status status = co_await TryToLead();
      if (!status.ok() && status != last && !stopping_) LogError("cannot take over: {}", status);
      last = status;
    }
  }

  // Succeeds too if it is another server's term.
  Task<absl::Status> TryToLead() {
    CO_ASSIGN_OR_RETURN(term_, co_await backend_->TryBeginTerm());
    if (term_ == nullptr) co_return absl::OkStatus();
    absl::Status status = absl::CancelledError("the server is stopping");
    if (!stopping_) status = co_await StartParts();
    if (!status.ok()) co_await StepDown();
    co_return status;
  }

  Task<absl::Status> StartParts() {
    CO_ASSIGN_OR_RETURN(const auto identity,
                        co_await IdentifyOrFormat(term_->stores(), options_.cluster));
    if (term_->went_back()) CO_RETURN_IF_ERROR(co_await ForgetRuns(term_->stores()));
    parts_ = ActiveServer::Create(options_, term_->stores(), identity);
    CO_RETURN_IF_ERROR(co_await parts_->Start());
    active_ = parts_.get();
    terms.Add();
    is_active.Set(1);
    co_return absl::OkStatus();
  }

  Task<> StepDown() {
    active_ = nullptr;
    is_active.Set(0);
    co_await term_->Stop();
    if (parts_ != nullptr) co_await parts_->Stop();
    parts_ = nullptr;
    term_ = nullptr;
  }

  const MetaOptions options_;
  const std::unique_ptr<Backend> backend_;
  std::shared_ptr<Term> term_;
  std::unique_ptr<ActiveServer> parts_;
  ActiveServer* active_ = nullptr;  // `parts_`, from when they have started until they are stopped.
  const std::unique_ptr<Transport> transport_ = Transport::Tcp(options_.transport, nullptr);
  Address address_;
  bool stopping_ = false;
  TaskScope turns_;
};

}  // namespace
}  // namespace redfs::meta

namespace redfs {

Task<absl::StatusOr<std::unique_ptr<MetaServer>>> MetaServer::Start(MetaOptions options) {
  CO_RETURN_IF_ERROR(meta::CheckOptions(options));
  CO_ASSIGN_OR_RETURN(auto backend, meta::OpenBackend(options));
  auto server = std::make_unique<meta::Contender>(std::move(options), std::move(backend));
  const absl::Status serving = co_await server->Serve();
  if (serving.ok()) co_return std::move(server);
  co_await server->Stop();
  co_return serving;
}

}  // namespace redfs
