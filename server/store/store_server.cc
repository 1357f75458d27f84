#include "server/store/store_server.h"

#include <algorithm>

#include "proto/shard_list.pb.h"
#include "proto/store.pb.h"
#include "server/store/attach.h"
#include "server/store/heartbeat.h"
#include "server/store/shard_store.h"
#include "server/store/upkeep_worker.h"

namespace redfs {
namespace {

// How a node's memory is shared out. All but the pool's part is for one device.
struct MemoryPlan {
  static absl::StatusOr<MemoryPlan> For(const StoreOptions& options) {
    constexpr uint64_t kMinDeviceBytes = 16 * kMiB;
    const uint64_t devices = options.devices.size();
    const uint64_t needed = 2 * std::max(BufferPool::kMinBudgetBytes, devices * kMinDeviceBytes);
    if (options.memory_bytes < needed) {
      return absl::InvalidArgumentError(
          fmt::format("give this data node at least {} MiB of memory", needed / kMiB));
    }
    const uint64_t device_bytes = options.memory_bytes / 2 / devices;
    return MemoryPlan{
        .pool_bytes = options.memory_bytes / 2,
        .index_bytes = device_bytes * 3 / 8,
        .store = {.cache_bytes = device_bytes * 3 / 8, .deferred_budget_bytes = device_bytes / 16}};
  }

  uint64_t pool_bytes = 0;
  uint64_t index_bytes = 0;
  store::ShardStoreOptions store;
};

class Node final : public StoreServer, private Service {
 public:
  Node(StoreOptions options, std::unique_ptr<BufferPool> pool)
      : options_(std::move(options)),
        pool_(std::move(pool)),
        transport_(Transport::Tcp(options_.transport, pool_.get())),
        heartbeat_(options_, *transport_, stores_) {}

  Task<absl::Status> Open(const MemoryPlan& memory) {
    CO_ASSIGN_OR_RETURN(auto devices, co_await store::AttachDevices(options_, memory.index_bytes));
    for (size_t i = 0; i < devices.size(); ++i) {
      store::AttachedDevice& device = devices[i];
      store::ShardStoreOptions settings = memory.store;
      settings.device_class = options_.devices[i].device_class;
      auto opened =
          store::ShardStore::Open(std::move(device.device), std::move(device.index), settings);
      if (!opened.ok()) {
        co_return Annotate(opened.status(), fmt::format("cannot use device {}", device.path));
      }
      stores_[device.id] = *std::move(opened);
    }
    CO_ASSIGN_OR_RETURN(address_, transport_->Listen(options_.listen, *this));
    CO_ASSIGN_OR_RETURN(upkeep_, store::UpkeepWorker::Create(options_.transport));
    heartbeat_.Start(address_, *upkeep_);
    co_return absl::OkStatus();
  }

  const Address& address() const override { return address_; }

  Task<> Stop() override {
    co_await heartbeat_.Stop();
    if (upkeep_) co_await upkeep_->Stop();
    co_await transport_->Stop();
    for (const auto& entry : stores_) co_await entry.second->Stop();
  }

 private:
  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    if (request.method == wire::STORE_APPEND) return Append(std::move(request));
    if (request.method == wire::STORE_READ) return Read(std::move(request.message));
    if (request.method == wire::STORE_LIST) return List(std::move(request.message));
    return RefuseMethod(request.method);
  }

  static Task<absl::StatusOr<Reply>> RefuseMethod(MethodId method) {
    co_return absl::UnimplementedError(fmt::format(
        "this is a data node, which has no method {}; check the address and the versions", method));
  }

  Task<absl::StatusOr<Reply>> Append(Request request) {
    CO_ASSIGN_OR_RETURN(const auto call, ParseMessage<wire::AppendRequest>(request.message));
    CO_ASSIGN_OR_RETURN(store::ShardStore* const store, Find(DeviceId{call.device()}));
    if (heartbeat_.IsFenced(MountId{call.writer()})) {
      co_return absl::PermissionDeniedError("this mount has lost its lease, and may not write");
    }
    if (!call.background()) heartbeat_.foreground().Add(request.payload.size());
    Task<absl::Status> append = store->Append({
        .shard = {call.shard_origin(), call.shard_serial()},
        .offset = call.offset(),
        .payload = std::move(request.payload),
        .checksums = {call.checksums().data(), static_cast<size_t>(call.checksums_size())},
        .inode = InodeId{call.inode()},
        .writer = MountId{call.writer()},
        .patient = call.patient(),
        .lifetime = wire::Lifetime_IsValid(call.lifetime())
                        ? static_cast<store::Lifetime>(call.lifetime())
                        : store::Lifetime::kLong,
    });
    CO_RETURN_IF_ERROR(co_await append);
    co_return Reply{};
  }

  Task<absl::StatusOr<Reply>> Read(std::string message) {
    CO_ASSIGN_OR_RETURN(const auto call, ParseMessage<wire::ReadRequest>(message));
    CO_ASSIGN_OR_RETURN(store::ShardStore* const store, Find(DeviceId{call.device()}));
    if (call.offset() % kPageBytes != 0 || call.length() % kPageBytes != 0 || call.length() == 0 ||
        call.length() > kMaxPayloadBytes) {
      co_return absl::InvalidArgumentError(
          fmt::format("a read must be of whole pages, and at most {} bytes", kMaxPayloadBytes));
    }
    if (!call.background()) heartbeat_.foreground().Add(call.length());
    // No request waits for memory while it holds some, or a shard, so a full pool cannot deadlock.
    Buffer buffer = co_await pool_->Acquire(call.length(), MemoryLevel::kRequest);
    auto read =
        store->Read({call.shard_origin(), call.shard_serial()}, call.offset(), std::move(buffer));
    CO_ASSIGN_OR_RETURN(store::ShardBytes found, co_await read);

    wire::ReadReply answer;
    answer.mutable_checksums()->Add(found.checksums.begin(), found.checksums.end());
    Reply reply{answer.SerializeAsString()};
    if (!found.bytes.empty()) reply.payload.push_back(std::move(found.bytes));
    co_return reply;
  }

  Task<absl::StatusOr<Reply>> List(std::string message) {
    constexpr uint32_t kMaxListedShards = 16 * 1024;
    CO_ASSIGN_OR_RETURN(const auto call, ParseMessage<wire::ListShardsRequest>(message));
    CO_ASSIGN_OR_RETURN(store::ShardStore* const store, Find(DeviceId{call.device()}));
    auto list = store->List({call.from_origin(), call.from_serial()},
                            std::clamp(call.limit(), 1U, kMaxListedShards));
    CO_ASSIGN_OR_RETURN(const store::ShardStore::Listing listing, co_await list);
    wire::ListShardsReply answer;
    for (const auto& [id, record] : listing) {
      wire::ListedShard& shard = *answer.add_shards();
      shard.set_origin(id.origin);
      shard.set_serial(id.serial);
      shard.set_inode(Raw(record.inode));
      shard.set_writer(Raw(record.writer));
      shard.set_length(record.length);
    }
    co_return Reply{answer.SerializeAsString()};
  }

  absl::StatusOr<store::ShardStore*> Find(DeviceId device) const {
    const auto found = stores_.find(device);
    if (found != stores_.end()) return found->second.get();
    return absl::NotFoundError(
        fmt::format("node {} has no device {}", options_.name, ToString(device)));
  }

  StoreOptions options_;
  std::unique_ptr<BufferPool> pool_;
  store::ShardStores stores_;
  std::unique_ptr<store::UpkeepWorker> upkeep_;
  std::unique_ptr<Transport> transport_;
  store::Heartbeat heartbeat_;
  Address address_;
};

}  // namespace

Task<absl::StatusOr<std::unique_ptr<StoreServer>>> StoreServer::Start(StoreOptions options) {
  if (options.devices.empty() || options.state_directory.empty()) {
    co_return absl::InvalidArgumentError("give the data node a device and a state directory");
  }
  CO_ASSIGN_OR_RETURN(const MemoryPlan memory, MemoryPlan::For(options));
  CO_ASSIGN_OR_RETURN(auto pool, BufferPool::Create(memory.pool_bytes));
  auto node = std::make_unique<Node>(std::move(options), std::move(pool));
  const absl::Status status = co_await node->Open(memory);
  if (status.ok()) co_return std::move(node);
  co_await node->Stop();
  co_return status;
}

}  // namespace redfs
