#include "server/meta/active_server.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "server/meta/backups.h"
#include "server/meta/compactor.h"
#include "server/meta/healer.h"
#include "server/meta/inspection.h"
#include "server/meta/lock_table.h"
#include "server/meta/name_tree.h"
#include "server/meta/namespace_service.h"
#include "server/meta/node_table.h"
#include "server/meta/orphan_sweep.h"
#include "server/meta/router.h"
#include "server/meta/upkeep_context.h"

namespace redfs::meta {
namespace {

Histogram request_latency("meta_request_seconds");

constexpr Duration kSweepPeriod = std::chrono::seconds(1);

// An eighth of the budget goes to grants, and the rest to the store.
constexpr uint64_t kBudgetBytesPerGrant = 8 * 64;

class Server final : public ActiveServer {
 public:
  Server(const MetaOptions& options, Stores& stores, const wire::IdentityRecord& identity)
      : options_(options), stores_(stores), store_id_(identity.store()) {
    Add(nodes_);
    Add(guard_);
    Add(dead_shards_);
    Add(grants_);
    Add(reaper_);
    Add(backups_);
    Add(inspection_);
    Add(healer_);
    Add(orphans_);
    Add(compactor_);

    router_.ForAnybody(wire::NODE_HEARTBEAT, *this, &Server::Heartbeat);
    router_.ForAnybody(wire::META_ATTACH, *this, &Server::Attach);
    router_.ForAnybody(wire::META_STATUS, *this, &Server::Status);
    router_.ForAnybody(wire::META_CLUSTER_MAP, *this, &Server::GetMap);
    router_.ForAnybody(wire::META_RECOVERY_STATUS, backups_, &Backups::Status);
    router_.ForAnybody(wire::META_BACK_UP, backups_, &Backups::BackUp);
    router_.ForAnybody(wire::META_CONFIRM, guard_, &Guard::Confirm);
    router_.ForAnybody(wire::META_OPEN_SNAPSHOT, inspection_, &Inspection::OpenSnapshot);
    router_.ForAnybody(wire::META_SCAN, inspection_, &Inspection::Scan);
    router_.ForAnybody(wire::META_CHECK_WRITER, inspection_, &Inspection::CheckWriter);
    router_.ForAnybody(wire::META_RECLAIM_STATUS, *this, &Server::DescribeReclaim);
    router_.ForMount(wire::META_RENEW, *this, &Server::Renew);
    router_.ForMount(wire::META_LEAVE, *this, &Server::Leave);
    router_.ForMount(wire::META_RETURN, *this, &Server::Return);
    router_.ForMount(wire::META_LOOKUP, tree_, &NamespaceService::Lookup);
    router_.ForMount(wire::META_GET_INODE, tree_, &NamespaceService::GetInode);
    router_.ForMount(wire::META_LIST, tree_, &NamespaceService::List);
    router_.ForMount(wire::META_GET_XATTR, tree_, &NamespaceService::GetXattr);
    router_.ForMount(wire::META_LAYOUT, tree_, &NamespaceService::GetLayout);
    router_.ForMount(wire::META_CHANGE, tree_, &NamespaceService::Change);
    router_.ForMount(wire::META_DELEGATE, delegations_, &Delegations::Acquire);
    router_.ForMount(wire::META_COMMIT, delegations_, &Delegations::Commit);
    router_.ForMount(wire::META_SET_LOCK, locks_, &LockTable::Set);
    router_.ForMount(wire::META_TEST_LOCK, locks_, &LockTable::Test);
    router_.ForMount(wire::META_CANCEL_WAIT, locks_, &LockTable::CancelWait);
    healer_.AddRoutes(router_);
  }

  Task<absl::Status> Start() override {
    CO_RETURN_IF_ERROR(co_await sessions_.Load());
    for (const auto& load : loads_) CO_RETURN_IF_ERROR(co_await load());
    for (const auto& start : starts_) start();
    sweeper_.Spawn(SweepPeriodically());
    co_return absl::OkStatus();
  }

  Task<> Stop() override {
    gate_.Stop();
    for (const auto& interrupt : interrupts_) interrupt();
    co_await sessions_.Stop();
    locks_.WakeAll();
    for (const auto& entry : std::exchange(connections_, {})) entry.second->Close();
    while (requests_ > 0) co_await requests_ended_.Wait();
    co_await sweeper_.Stop();
    for (const auto& stop : std::views::reverse(stops_)) co_await stop();
  }

  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    if (!request.connection->closed()) {
      connections_.try_emplace(request.connection.get(), request.connection);
    }
    std::optional<Histogram::Timer> timer;
    if (request.method != wire::META_SET_LOCK) timer.emplace(request_latency);  // Locks may wait.
    ++requests_;
    const bool changes = request.method == wire::META_CHANGE || request.method == wire::META_COMMIT;
    absl::StatusOr<Reply> reply = co_await router_.Route(std::move(request));
    if (changes) guard_.NoteChange();
    if (--requests_ == 0) requests_ended_.NotifyAll();
    co_return reply;
  }

  void OnClosed(Connection& connection) override {
    sessions_.Detach(connection);
    nodes_.NoteClosed(connection);
    locks_.WakeAll();
    connections_.erase(&connection);
  }

 private:
  // Ties a part's life to the term. It may have any of these:
  //   Task<absl::Status> Load()  reads its state; in the order of adding.
  //   void Start()               begins its background work, once all parts have loaded.
  //   void Interrupt()           ends the long waits of its requests.
  //   Task<> Stop()              once all requests have ended; in reverse order, and even if the
  //                              part never loaded.
  template <typename Part>
  void Add(Part& part) {
    if constexpr (requires { part.Load(); }) loads_.emplace_back([&part] { return part.Load(); });
    if constexpr (requires { part.Start(); }) starts_.emplace_back([&part] { part.Start(); });
    if constexpr (requires { part.Interrupt(); }) {
      interrupts_.emplace_back([&part] { part.Interrupt(); });
    }
    if constexpr (requires { part.Stop(); }) stops_.emplace_back([&part] { return part.Stop(); });
  }

  Task<absl::StatusOr<wire::HeartbeatReply>> Heartbeat(std::shared_ptr<Connection> connection,
                                                       const wire::Heartbeat& heartbeat) {
    if (heartbeat.cluster() != Raw(options_.cluster)) {
      co_return absl::FailedPreconditionError(
          fmt::format("this metadata server belongs to cluster {:016x}, not {:016x}",
                      Raw(options_.cluster), heartbeat.cluster()));
    }
    wire::HeartbeatReply reply;
    CO_RETURN_IF_ERROR(co_await guard_.Serve(heartbeat, reply));
    CO_RETURN_IF_ERROR(co_await healer_.NoteFounders(heartbeat));
    CO_RETURN_IF_ERROR(co_await nodes_.NoteHeartbeat(heartbeat, connection));
    if (guard_.MayDelete()) CO_RETURN_IF_ERROR(co_await dead_shards_.Serve(heartbeat, reply));
    for (const MountId mount : sessions_.Fenced()) reply.add_fenced_mounts(Raw(mount));
    co_return reply;
  }

  wire::ClusterMap Map() const {
    wire::ClusterMap map = nodes_.Map();
    *map.mutable_geometry() = ToWire(options_.geometry);
    map.set_reclaiming(mover_.reclaiming());
    return map;
  }

  Task<absl::StatusOr<wire::ClusterMap>> GetMap(const wire::Empty& /*request*/) { co_return Map(); }

  Task<absl::StatusOr<wire::StatusReply>> Status(const wire::Empty& /*request*/) {
    wire::StatusReply reply;
    // Deletions move from the first queue to the second, so this order misses none.
    reply.set_pending_file_deletions(reaper_.pending());
    CO_ASSIGN_OR_RETURN(const uint64_t shards, co_await dead_shards_.Count());
    reply.set_pending_shard_deletions(shards);
    CO_ASSIGN_OR_RETURN(const auto totals, co_await Transact(stores_.names(), ReadTotals));
    reply.set_inodes(totals.inodes());
    reply.set_cluster(Raw(options_.cluster));
    *reply.mutable_map() = Map();
    reply.set_mounts(sessions_.size());
    reply.set_metadata_redundancy(stores_.DescribeRedundancy());
    co_return reply;
  }

  Task<absl::StatusOr<wire::ReclaimStatus>> DescribeReclaim(const wire::Empty& /*request*/) {
    wire::ReclaimStatus status;
    orphans_.Describe(status);
    CO_RETURN_IF_ERROR(co_await compactor_.Describe(status));
    co_return status;
  }

  Task<absl::StatusOr<wire::AttachReply>> Attach(std::shared_ptr<Connection> connection,
                                                 const wire::AttachRequest& request) {
    if (request.mount() == 0) co_return absl::InvalidArgumentError("a mount needs an id");
    CO_ASSIGN_OR_RETURN(const bool same_history, co_await guard_.Remembers(request.store()));
    if (request.store() != 0 && !same_history) {
      co_return absl::FailedPreconditionError(
          "the metadata has been replaced since this mount began; unmount and mount again");
    }
    CO_ASSIGN_OR_RETURN(const auto caller, sessions_.Attach(request, connection));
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
    reply.set_store(guard_.run());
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
    if (std::ranges::count(sessions_.Fenced(), mount) > 0) orphans_.Request();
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

  const MetaOptions& options_;
  Stores& stores_;
  const uint64_t store_id_;

  NodeTable nodes_{stores_.names()};
  Guard guard_{stores_, nodes_, store_id_};
  DeadShards dead_shards_{stores_};
  Sessions sessions_{stores_.names(), options_.lease,
                     [this](MountId mount) { ForgetMount(mount); }};
  Grants grants_{sessions_, options_.memory_bytes / kBudgetBytesPerGrant};
  Delegations delegations_{stores_, sessions_, grants_, dead_shards_};
  LockTable locks_{sessions_};
  Reaper reaper_{stores_, sessions_, grants_, delegations_, dead_shards_};
  NamespaceService tree_{stores_, sessions_, grants_, delegations_, reaper_};
  UpkeepGate gate_{nodes_, guard_, options_.upkeep.busy_share};
  UpkeepWriters upkeep_writers_;
  const UpkeepContext upkeep_{stores_,   nodes_,  gate_,        upkeep_writers_,
                              sessions_, grants_, delegations_, dead_shards_};
  Backups backups_{options_, stores_, guard_, dead_shards_, [this] { return Map(); }};
  Inspection inspection_{stores_, [this](MountId writer) {
                           return sessions_.Has(writer) || upkeep_writers_.IsLive(writer);
                         }};
  Healer healer_{upkeep_, options_};
  OrphanSweep orphans_{upkeep_, options_.transport, options_.upkeep.sweep_period,
                       options_.upkeep.compaction_delay};
  ExtentMover mover_{upkeep_, options_.geometry, [this] { orphans_.Request(); }};
  Compactor compactor_{upkeep_, mover_, options_.upkeep.compaction_delay};

  Router router_{sessions_};
  std::vector<std::function<Task<absl::Status>()>> loads_;
  std::vector<std::function<void()>> starts_;
  std::vector<std::function<void()>> interrupts_;
  std::vector<std::function<Task<>()>> stops_;
  absl::flat_hash_map<const Connection*, std::shared_ptr<Connection>> connections_;
  size_t requests_ = 0;
  Condition requests_ended_;
  TaskScope sweeper_;
};

}  // namespace

std::unique_ptr<ActiveServer> ActiveServer::Create(const MetaOptions& options, Stores& stores,
                                                   const wire::IdentityRecord& identity) {
  return std::make_unique<Server>(options, stores, identity);
}

}  // namespace redfs::meta
