#include "server/meta/meta_server.h"

#include "base/log.h"
#include "base/random.h"
#include "proto/meta_wire.h"
#include "server/meta/keys.h"
#include "server/meta/lock_table.h"
#include "server/meta/name_tree.h"
#include "server/meta/namespace_service.h"
#include "server/meta/node_table.h"
#include "server/meta/rocks_store.h"
#include "server/meta/upkeep_context.h"

namespace redfs::meta {
namespace {

constexpr uint32_t kFormat = 1;
constexpr uint64_t kMinMemoryBytes = 32 * kMiB;
constexpr Duration kMinLease = std::chrono::milliseconds(100);
constexpr Duration kSweepPeriod = std::chrono::seconds(1);

// An eighth of the budget goes to grants, and the rest to the store.
constexpr uint64_t kBudgetBytesPerGrant = 8 * 64;

absl::Status CheckOptions(const MetaOptions& options) {
  if (options.memory_bytes < kMinMemoryBytes) {
    return absl::InvalidArgumentError("the metadata server needs at least 32 MiB of memory");
  }
  if (options.lease < kMinLease) return absl::InvalidArgumentError("a lease is at least 100 ms");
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

absl::StatusOr<wire::IdentityRecord> CheckIdentity(const std::string& stored, ClusterId cluster) {
  ASSIGN_OR_RETURN(auto identity, ParseRecord<wire::IdentityRecord>(stored));
  if (identity.format() != kFormat) {
    return absl::FailedPreconditionError(fmt::format(
        "the metadata has format {} and this program reads format {}; run a newer RedFS",
        identity.format(), kFormat));
  }
  if (identity.cluster() != Raw(cluster)) {
    return absl::FailedPreconditionError(
        fmt::format("the metadata belongs to cluster {:016x}, not {:016x}; check the configuration",
                    identity.cluster(), Raw(cluster)));
  }
  return identity;
}

Task<absl::Status> Format(Transaction& transaction, const wire::IdentityRecord& identity) {
  PutRecord(transaction, keys::Identity(), identity);
  MakeRoot(transaction);
  co_return absl::OkStatus();
}

template <typename Message>
absl::StatusOr<Reply> ToReply(const absl::StatusOr<Message>& result) {
  if (!result.ok()) return result.status();
  return Reply{.message = result->SerializeAsString()};
}

class Server final : public MetaServer, public Service {
 public:
  Server(MetaOptions options, std::unique_ptr<KvStore> store, uint64_t store_id)
      : options_(std::move(options)), store_(std::move(store)), store_id_(store_id) {}

  Task<absl::Status> Serve() {
    CO_RETURN_IF_ERROR(co_await sessions_.Load());
    CO_RETURN_IF_ERROR(co_await nodes_.Load());
    CO_RETURN_IF_ERROR(co_await dead_shards_.Load());
    CO_RETURN_IF_ERROR(co_await reaper_.Load());
    CO_ASSIGN_OR_RETURN(address_, transport_->Listen(options_.listen, *this));
    sweeper_.Spawn(SweepPeriodically());
    co_return absl::OkStatus();
  }

  const Address& address() const override { return address_; }

  Task<> Stop() override {
    gate_.Stop();
    co_await sessions_.Stop();
    locks_.WakeAll();
    co_await transport_->Stop();
    co_await sweeper_.Stop();
    co_await reaper_.Stop();
    co_await grants_.Stop();
  }

  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    switch (request.method) {
      case wire::META_RENEW:
        return ForMount(std::move(request), *this, &Server::Renew);
      case wire::META_LEAVE:
        return ForMount(std::move(request), *this, &Server::Leave);
      case wire::META_RETURN:
        return ForMount(std::move(request), *this, &Server::Return);
      case wire::META_LOOKUP:
        return ForMount(std::move(request), tree_, &NamespaceService::Lookup);
      case wire::META_GET_INODE:
        return ForMount(std::move(request), tree_, &NamespaceService::GetInode);
      case wire::META_LIST:
        return ForMount(std::move(request), tree_, &NamespaceService::List);
      case wire::META_GET_XATTR:
        return ForMount(std::move(request), tree_, &NamespaceService::GetXattr);
      case wire::META_LAYOUT:
        return ForMount(std::move(request), tree_, &NamespaceService::GetLayout);
      case wire::META_CHANGE:
        return ForMount(std::move(request), tree_, &NamespaceService::Change);
      case wire::META_DELEGATE:
        return ForMount(std::move(request), delegations_, &Delegations::Acquire);
      case wire::META_COMMIT:
        return ForMount(std::move(request), delegations_, &Delegations::Commit);
      case wire::META_SET_LOCK:
        return ForMount(std::move(request), locks_, &LockTable::Set);
      case wire::META_TEST_LOCK:
        return ForMount(std::move(request), locks_, &LockTable::Test);
      case wire::META_CANCEL_WAIT:
        return ForMount(std::move(request), locks_, &LockTable::CancelWait);
      default:
        return ForAnybody(std::move(request));
    }
  }

  void OnClosed(Connection& connection) override {
    sessions_.Detach(connection);
    nodes_.NoteClosed(connection);
    locks_.WakeAll();
  }

 private:
  template <typename Part, typename Result, typename Message>
  Task<absl::StatusOr<Reply>> ForMount(Request request, Part& part,
                                       Task<Result> (Part::*method)(Caller, const Message&)) {
    CO_ASSIGN_OR_RETURN(Caller caller, sessions_.CallerOn(request.connection));
    CO_ASSIGN_OR_RETURN(const Message message, ParseMessage<Message>(request.message));
    Task<Result> task = (part.*method)(std::move(caller), message);
    co_return ToReply(co_await task);
  }

  Task<absl::StatusOr<Reply>> ForAnybody(Request request) {
    if (request.method == wire::NODE_HEARTBEAT) co_return ToReply(co_await Heartbeat(request));
    if (request.method == wire::META_ATTACH) co_return ToReply(co_await Attach(request));
    if (request.method == wire::META_STATUS) co_return ToReply(co_await Status());
    if (request.method == wire::META_CLUSTER_MAP) co_return Reply{Map().SerializeAsString()};
    co_return absl::UnimplementedError(
        fmt::format("this is a metadata server, and has no method {}", request.method));
  }

  Task<absl::StatusOr<wire::HeartbeatReply>> Heartbeat(const Request& request) {
    CO_ASSIGN_OR_RETURN(const auto heartbeat, ParseMessage<wire::Heartbeat>(request.message));
    if (heartbeat.cluster() != Raw(options_.cluster)) {
      co_return absl::FailedPreconditionError(
          fmt::format("this metadata server belongs to cluster {:016x}, not {:016x}",
                      Raw(options_.cluster), heartbeat.cluster()));
    }
    CO_RETURN_IF_ERROR(co_await nodes_.NoteHeartbeat(heartbeat, request.connection));
    wire::HeartbeatReply reply;
    CO_RETURN_IF_ERROR(co_await dead_shards_.Serve(heartbeat, reply));
    for (const MountId mount : sessions_.Fenced()) reply.add_fenced_mounts(Raw(mount));
    co_return reply;
  }

  wire::ClusterMap Map() const {
    wire::ClusterMap map = nodes_.Map();
    *map.mutable_geometry() = ToWire(options_.geometry);
    return map;
  }

  Task<absl::StatusOr<wire::StatusReply>> Status() {
    wire::StatusReply reply;
    // Deletions move from the first queue to the second, so this order misses none.
    reply.set_pending_file_deletions(reaper_.pending());
    CO_ASSIGN_OR_RETURN(const uint64_t shards, co_await dead_shards_.Count());
    reply.set_pending_shard_deletions(shards);
    CO_ASSIGN_OR_RETURN(const auto totals, co_await Transact(*store_, ReadTotals));
    reply.set_inodes(totals.inodes());
    reply.set_cluster(Raw(options_.cluster));
    *reply.mutable_map() = Map();
    reply.set_mounts(sessions_.size());
    reply.set_metadata_redundancy(store_->DescribeRedundancy());
    co_return reply;
  }

  Task<absl::StatusOr<wire::AttachReply>> Attach(const Request& call) {
    CO_ASSIGN_OR_RETURN(const auto request, ParseMessage<wire::AttachRequest>(call.message));
    if (request.mount() == 0) co_return absl::InvalidArgumentError("a mount needs an id");
    if (request.store() != 0 && request.store() != store_id_) {
      co_return absl::FailedPreconditionError(
          "the metadata has been replaced since this mount began; unmount and mount again");
    }
    CO_ASSIGN_OR_RETURN(const auto caller, sessions_.Attach(request, call.connection));
    wire::AttachReply reply;
    reply.set_fenced(!caller);
    if (!caller) co_return reply;

    const MountId mount = caller->mount();
    if (!request.is_new()) grants_.ReturnAll(mount);
    for (const uint64_t inode : request.pins()) grants_.Pin(mount, InodeId{inode});
    reaper_.NoteAllReturned();
    CO_RETURN_IF_ERROR(locks_.Reclaim(mount, request, reply));
    CO_ASSIGN_OR_RETURN(const auto lost, co_await delegations_.Reclaim(*caller, request));
    for (const InodeId inode : lost) reply.add_lost_delegations(Raw(inode));
    CO_RETURN_IF_ERROR(co_await sessions_.Store(*caller->session));
    CO_RETURN_IF_ERROR(caller->CheckCurrent());
    sessions_.NoteReclaimed(mount);
    reply.set_store(store_id_);
    reply.set_lease_ms(std::chrono::floor<std::chrono::milliseconds>(options_.lease).count());
    co_return reply;
  }

  Task<absl::StatusOr<wire::RenewReply>> Renew(Caller caller, const wire::Empty& /*request*/) {
    sessions_.Renew(*caller.session);
    wire::RenewReply reply;
    reply.set_shed(grants_.crowded());
    co_return reply;
  }

  Task<absl::StatusOr<wire::Empty>> Leave(Caller caller, const wire::Empty& /*request*/) {
    CO_RETURN_IF_ERROR(co_await sessions_.Leave(caller.session));
    co_return wire::Empty();
  }

  Task<absl::StatusOr<wire::Empty>> Return(Caller caller, const wire::ReturnRequest& request) {
    for (const uint64_t inode : request.inodes()) {
      grants_.Return(caller.mount(), InodeId{inode});
      reaper_.NoteReturned(InodeId{inode});
    }
    for (const wire::Delegation& held : request.delegations()) {
      delegations_.Return(caller.mount(), InodeId{held.inode()}, Epoch{held.epoch()});
    }
    co_return wire::Empty();
  }

  void ForgetMount(MountId mount) {
    grants_.ReturnAll(mount);
    delegations_.ReturnAll(mount);
    locks_.ReleaseAll(mount);
    reaper_.NoteAllReturned();
  }

  Task<> SweepPeriodically() {
    const std::function<bool(DeviceId)> exists = [this](DeviceId device) {
      return nodes_.HasDevice(device);
    };
    absl::Status last;
    while (co_await sweeper_.Sleep(kSweepPeriod)) {
      grants_.Sweep();
      absl::Status status = co_await sessions_.Sweep();
      status.Update(co_await dead_shards_.DropSomeUnless(exists));
      if (!status.ok() && status != last) LogError("upkeep failed: {}", status);
      last = status;
    }
  }

  const MetaOptions options_;
  const std::unique_ptr<KvStore> store_;  // Holds both namespaces.
  const uint64_t store_id_;
  NodeTable nodes_{*store_};
  DeadShards dead_shards_{*store_};
  Sessions sessions_{*store_, options_.lease, [this](MountId mount) { ForgetMount(mount); }};
  Grants grants_{sessions_, options_.memory_bytes / kBudgetBytesPerGrant};
  Delegations delegations_{*store_, *store_, sessions_, grants_, dead_shards_};
  LockTable locks_{sessions_};
  Reaper reaper_{*store_, *store_, sessions_, grants_, delegations_, dead_shards_};
  NamespaceService tree_{*store_, *store_, sessions_, grants_, delegations_, reaper_};
  UpkeepGate gate_{nodes_, options_.upkeep.busy_share};
  UpkeepWriters upkeep_writers_;
  const UpkeepContext upkeep_{*store_,   *store_, nodes_,       gate_,       upkeep_writers_,
                              sessions_, grants_, delegations_, dead_shards_};
  const std::unique_ptr<Transport> transport_ = Transport::Tcp(options_.transport, nullptr);
  Address address_;
  TaskScope sweeper_;
};

struct OpenedStore {
  std::unique_ptr<KvStore> store;
  uint64_t id = 0;
};

Task<absl::StatusOr<OpenedStore>> OpenStore(const MetaOptions& options) {
  const std::string directory = options.state_directory + "/db";
  CO_ASSIGN_OR_RETURN(const auto peeked, PeekRocksStore(directory, keys::Identity()));
  wire::IdentityRecord identity;
  if (peeked) {
    CO_ASSIGN_OR_RETURN(identity, CheckIdentity(*peeked, options.cluster));
  }
  CO_ASSIGN_OR_RETURN(auto store, OpenRocksStore(directory, options.memory_bytes / 8 * 7));
  if (!peeked) {
    identity.set_format(kFormat);
    identity.set_cluster(Raw(options.cluster));
    identity.set_store(RandomId());
    CO_RETURN_IF_ERROR(co_await Transact(*store, Format, identity));
  }
  co_return OpenedStore{std::move(store), identity.store()};
}

}  // namespace
}  // namespace redfs::meta

namespace redfs {

Task<absl::StatusOr<std::unique_ptr<MetaServer>>> MetaServer::Start(MetaOptions options) {
  CO_RETURN_IF_ERROR(meta::CheckOptions(options));
  auto opened = co_await meta::OpenStore(options);
  CO_RETURN_IF_ERROR(Annotate(opened.status(), options.state_directory));
  auto server =
      std::make_unique<meta::Server>(std::move(options), std::move(opened->store), opened->id);
  const absl::Status serving = co_await server->Serve();
  if (serving.ok()) co_return std::move(server);
  co_await server->Stop();
  co_return serving;
}

}  // namespace redfs
