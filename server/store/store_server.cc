// Puts a data node together: its threads, lanes, devices and heartbeat.
#include "server/store/store_server.h"

#include <algorithm>

#include "base/log.h"
#include "server/store/attach.h"
#include "server/store/heartbeat.h"
#include "server/store/lane.h"
#include "server/store/locality.h"
#include "server/store/node_plan.h"
#include "server/store/store_thread.h"
#include "server/store/upkeep_worker.h"

namespace redfs::store {
namespace {

// These two run on the device's own loop.
Task<absl::Status> OpenStore(AttachedDevice attached, ShardStoreOptions options,
                             HostedDevice& hosted) {
  auto store = ShardStore::Open(std::move(attached.device), std::move(attached.index), options);
  hosted.failure = Annotate(store.status(), fmt::format("cannot use device {}", hosted.path));
  if (store.ok()) hosted.store = *std::move(store);
  co_return absl::OkStatus();
}

Task<absl::Status> CloseStore(HostedDevice& hosted) {
  co_await hosted.store->Stop();
  hosted.store.reset();
  co_return absl::OkStatus();
}

class Node final : public StoreServer {
 public:
  Node(StoreOptions options, const MemoryPlan& memory)
      : options_(std::move(options)),
        memory_(memory),
        transport_(Transport::Tcp(options_.transport, nullptr)),
        heartbeat_(options_, *transport_, devices_) {}

  Task<absl::Status> Open() {
    CO_ASSIGN_OR_RETURN(std::vector<AttachedDevice> attached, co_await Attach());
    if (!options_.attach) CO_RETURN_IF_ERROR(heartbeat_.witness().Open(options_.state_directory));
    std::vector<std::optional<int>> numa_nodes;
    for (const AttachedDevice& device : attached) numa_nodes.push_back(device.numa_node);
    const LanePlan plan = LanePlan::For(numa_nodes, std::min(LaneCount(options_), attached.size()));
    CO_RETURN_IF_ERROR(co_await AddLanes(plan));
    CO_RETURN_IF_ERROR(co_await OpenDevices(std::move(attached), plan));
    CO_RETURN_IF_ERROR(CheckDevices());
    CO_RETURN_IF_ERROR(co_await PinThreads());
    CO_ASSIGN_OR_RETURN(std::vector<Address> addresses, co_await Listen());
    CO_ASSIGN_OR_RETURN(upkeep_, UpkeepWorker::Create(options_.transport));
    heartbeat_.Start(std::move(addresses), *upkeep_);
    co_return absl::OkStatus();
  }

  const Address& address() const override { return lanes_.front()->address(); }

  Task<> Stop() override {
    co_await heartbeat_.Stop();
    if (upkeep_) co_await upkeep_->Stop();
    co_await transport_->Stop();
    for (size_t i = 0; i < lanes_.size(); ++i) {
      co_await RunOn(threads_[i]->loop(), lanes_[i]->Stop());
    }
    std::vector<Task<absl::Status>> closings;
    for (auto& [id, device] : devices_) {
      if (device.store) closings.push_back(device.Run(CloseStore(device)));
    }
    (co_await AllOf(std::move(closings))).IgnoreError();
    for (const auto& thread : threads_) co_await thread->Stop();
  }

 private:
  Task<absl::StatusOr<std::vector<AttachedDevice>>> Attach() const {
    if (options_.attach) co_return options_.attach();
    co_return co_await AttachDevices(options_, memory_.index_bytes);
  }

  Task<absl::Status> AddThread(std::string name, std::optional<int> numa_node) {
    auto start = StoreThread::Start(std::move(name), numa_node);
    CO_ASSIGN_OR_RETURN(auto thread, co_await start);
    threads_.push_back(std::move(thread));
    co_return absl::OkStatus();
  }

  Task<absl::Status> AddLanes(const LanePlan& plan) {
    const std::vector<std::optional<int>>& numa_nodes = plan.numa_node_of_lane;
    for (size_t i = 0; i < numa_nodes.size(); ++i) {
      if (numa_nodes.size() == 1 && !numa_nodes[0] && options_.cpus.empty()) {
        threads_.push_back(std::make_unique<StoreThread>());
      } else {
        std::string name = fmt::format("store-net-{}", i);
        CO_RETURN_IF_ERROR(co_await AddThread(std::move(name), numa_nodes[i]));
      }
      // The thread that first touches a page decides its NUMA node, and pinning a pool touches it.
      auto add = threads_[i]->Run([this] { return AddLane(); });
      CO_RETURN_IF_ERROR(co_await add);
      co_await threads_[i]->Register(lanes_[i]->pool());
    }
    co_return absl::OkStatus();
  }

  absl::Status AddLane() {
    ASSIGN_OR_RETURN(auto pool, BufferPool::Create(memory_.pool_bytes));
    const Lane::Shared shared{options_, devices_, heartbeat_.fenced(), heartbeat_.foreground()};
    lanes_.push_back(std::make_unique<Lane>(shared, std::move(pool)));
    return absl::OkStatus();
  }

  // Devices on different threads read their indexes side by side.
  Task<absl::Status> OpenDevices(std::vector<AttachedDevice> attached, const LanePlan& plan) {
    std::vector<Task<absl::Status>> openings;
    for (size_t i = 0; i < attached.size(); ++i) {
      AttachedDevice& device = attached[i];
      const size_t lane = plan.lane_of_device[i];
      HostedDevice& hosted = devices_[device.id];
      if (hosted.loop != nullptr) {
        co_return absl::InvalidArgumentError(fmt::format(
            "{} and {} are one device, or copies of one; name only one", hosted.path, device.path));
      }
      hosted = {.path = device.path,
                .device_class = device.device_class,
                .lane = static_cast<uint32_t>(lane),
                .loop = &threads_[lane]->loop(),
                .failure = device.failure};
      if (!device.failure.ok()) continue;
      if (options_.threading == Threading::kSplit) {
        std::string name = fmt::format("store-dev-{}", i);
        CO_RETURN_IF_ERROR(co_await AddThread(std::move(name), device.numa_node));
        co_await threads_.back()->Register(lanes_[lane]->pool());
        hosted.loop = &threads_.back()->loop();
      }
      openings.push_back(hosted.Run(OpenStore(std::move(device), memory_.store, hosted)));
    }
    co_return co_await AllOf(std::move(openings));
  }

  absl::Status CheckDevices() const {
    const bool any_works =
        std::ranges::any_of(devices_, [](const auto& entry) { return entry.second.failure.ok(); });
    for (const auto& [id, device] : devices_) {
      if (device.failure.ok()) continue;
      if (!any_works || !IsDeviceFault(device.failure)) return device.failure;
      LogError("{}; the node goes on without it", device.failure);
    }
    return absl::OkStatus();
  }

  // After the stores have started their helper threads, which would share the processor.
  Task<absl::Status> PinThreads() {
    CpuDealer dealer(options_.cpus);
    for (const auto& thread : threads_) {
      const std::optional<int> cpu = dealer.Next(thread->numa_node());
      if (!cpu) break;
      auto pin = thread->Run([&] { return RunOnCpu(*cpu); });
      CO_RETURN_IF_ERROR(co_await pin);
    }
    co_return absl::OkStatus();
  }

  Task<absl::StatusOr<std::vector<Address>>> Listen() {
    std::vector<Address> addresses;
    for (size_t i = 0; i < lanes_.size(); ++i) {
      Address address = options_.listen;
      if (address.port != 0) address.port += i;
      auto listen = threads_[i]->Run([&] { return lanes_[i]->Listen(address); });
      const absl::Status status = co_await listen;
      CO_RETURN_IF_ERROR(i == 0 ? status : Annotate(status, "each of `threads` needs a port"));
      addresses.push_back(lanes_[i]->address());
    }
    co_return addresses;
  }

  const StoreOptions options_;
  const MemoryPlan memory_;
  HostedDevices devices_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<std::unique_ptr<StoreThread>> threads_;  // Those of the lanes come first.
  std::unique_ptr<UpkeepWorker> upkeep_;
  std::unique_ptr<Transport> transport_;  // To the metadata service.
  Heartbeat heartbeat_;
};

}  // namespace
}  // namespace redfs::store

namespace redfs {

Task<absl::StatusOr<std::unique_ptr<StoreServer>>> StoreServer::Start(StoreOptions options) {
  if (!options.attach && (options.devices.empty() || options.state_directory.empty())) {
    co_return absl::InvalidArgumentError("give the data node a device and a state directory");
  }
  if (options.listen.port + store::LaneCount(options) - 1 > UINT16_MAX) {
    co_return absl::InvalidArgumentError("each of `threads` needs a port; listen on a lower one");
  }
  CO_ASSIGN_OR_RETURN(const auto memory, store::MemoryPlan::For(options));
  auto node = std::make_unique<store::Node>(std::move(options), memory);
  const absl::Status status = co_await node->Open();
  if (status.ok()) co_return std::move(node);
  co_await node->Stop();
  co_return status;
}

}  // namespace redfs
