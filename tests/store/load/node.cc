// Loads on a whole data node, which runs on a thread of this process and is called over TCP.
#include <fcntl.h>
#include <sys/resource.h>

#include <filesystem>
#include <random>

#include "base/threads.h"
#include "proto/store.pb.h"
#include "server/store/attach.h"
#include "server/store/format.h"
#include "tests/store/load/load.h"

namespace redfs::store::load {
namespace {

constexpr uint64_t kShardBytes = 16 * kMiB;
constexpr uint64_t kShardsPerDevice = 8;

StoreOptions OptionsIn(const std::string& folder, int devices) {
  StoreOptions options{.cluster = ClusterId{1},
                       .name = "node",
                       .state_directory = folder + "/state",
                       .listen = {"127.0.0.1", 0},
                       .transport = {ClusterKey::Generate()}};
  for (int i = 0; i < devices; ++i) {
    options.devices.push_back({fmt::format("{}/device{}", folder, i), 1024 * kGiB});
  }
  return options;
}

rusage Usage() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage;
}

// Fill()'s shards come from a thousand mounts.
ShardId FilledId(uint64_t number) { return {std::minstd_rand(1 + (number % 1000))(), number}; }

class RunningNode {
 public:
  Task<absl::Status> Start(StoreOptions options) {
    for (const DeviceOptions& device : options.devices) paths_.push_back(device.path);
    transport_ = Transport::Tcp(options.transport, nullptr);
    CO_ASSIGN_OR_RETURN(thread_, LoopThread::Start("node"));
    auto start = RunOn(thread_->loop(), StoreServer::Start(std::move(options)));
    CO_ASSIGN_OR_RETURN(server_, co_await start);
    for (const std::string& path : paths_) {
      std::string page(kPageBytes, '\0');
      const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
      if (read(file.get(), page.data(), page.size()) < 0) co_return ErrnoError(errno, path);
      CO_ASSIGN_OR_RETURN(const Label label, Label::Decode(Label::Kind::kDevice, page));
      devices_.push_back(label.device);
    }
    CO_ASSIGN_OR_RETURN(connection_, co_await transport_->Connect(server_->address(), nullptr));
    co_return absl::OkStatus();
  }

  Task<> Stop() {
    co_await transport_->Stop();
    if (server_) co_await RunOn(thread_->loop(), Close());
  }

  // Shards are dealt out to the devices by their serials.
  Task<absl::Status> Append(ShardId shard, uint64_t offset, Buffer bytes) {
    auto call = CallFor<wire::AppendRequest>(shard, offset);
    for (const uint32_t sum : ChecksumsOf(shard, offset / kPageBytes, bytes.view())) {
      call.add_checksums(sum);
    }
    Transfer transfer{{std::move(bytes)}};
    auto sent = connection_->Call(wire::STORE_APPEND, call.SerializeAsString(), &transfer);
    co_return (co_await sent).status();
  }

  Task<absl::Status> Read(ShardId shard, uint64_t offset, std::span<char> bytes) {
    auto call = CallFor<wire::ReadRequest>(shard, offset);
    call.set_length(bytes.size());
    Transfer transfer{.receive = {bytes}};
    auto sent = connection_->Call(wire::STORE_READ, call.SerializeAsString(), &transfer);
    co_return (co_await sent).status();
  }

 private:
  template <typename Message>
  Message CallFor(ShardId shard, uint64_t offset) const {
    Message call;
    call.set_device(Raw(devices_[shard.serial % devices_.size()]));
    call.set_shard_origin(shard.origin);
    call.set_shard_serial(shard.serial);
    call.set_offset(offset);
    return call;
  }

  Task<> Close() {
    co_await server_->Stop();
    server_.reset();
  }

  std::vector<std::string> paths_;
  std::vector<DeviceId> devices_;
  std::unique_ptr<LoopThread> thread_;
  std::unique_ptr<StoreServer> server_;
  std::unique_ptr<Transport> transport_;
  std::shared_ptr<Connection> connection_;
};

Task<absl::Status> CallUntil(RunningNode& node, const Settings& settings, uint64_t caller,
                             Instant end, uint64_t& calls) {
  const Buffer bytes = AllocatePages(settings["bytes"] / kPageBytes);
  std::minstd_rand random(1 + caller);
  std::ranges::generate(bytes.span(), random);
  const bool write = settings["write"] != 0;
  for (uint64_t done = 0; Clock::now() < end; done += bytes.size(), ++calls) {
    const ShardId written{2 + (done / kShardBytes), caller};
    const ShardId read{1, random() % (2 * kShardsPerDevice)};
    const uint64_t offset = RoundDown(random() % kShardBytes, bytes.size());
    auto call = write ? node.Append(written, done % kShardBytes, bytes)
                      : node.Read(read, offset, bytes.span());
    CO_RETURN_IF_ERROR(co_await call);
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<Figures>> MeasureCalls(RunningNode& node, const Settings& settings) {
  const Buffer piece = AllocatePages(kMaxPayloadBytes / kPageBytes);
  std::ranges::generate(piece.span(), std::minstd_rand());
  const uint64_t shards = settings["write"] != 0 ? 0 : 2 * kShardsPerDevice;
  for (uint64_t done = 0; done < shards * kShardBytes; done += piece.size()) {
    const ShardId shard{1, done / kShardBytes};
    CO_RETURN_IF_ERROR(co_await node.Append(shard, done % kShardBytes, piece));
  }
  uint64_t calls = 0;
  const std::clock_t cpu_start = std::clock();
  const Instant start = Clock::now();
  std::vector<Task<absl::Status>> callers;
  for (uint64_t caller = 0; caller < settings["depth"]; ++caller) {
    callers.push_back(CallUntil(node, settings, caller, start + settings.time(), calls));
  }
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(callers)));
  Figures figures;
  figures["per_s"] = calls / Seconds(Clock::now() - start);
  figures["cpu_us"] = 1e6 * (std::clock() - cpu_start) / CLOCKS_PER_SEC / calls;
  co_return figures;
}

Task<absl::Status> ReadSome(RunningNode& node, uint64_t shards, uint64_t reads, uint64_t seed) {
  std::minstd_rand random(seed);
  const Buffer page = AllocatePages(1);
  for (; reads > 0; --reads) {
    CO_RETURN_IF_ERROR(co_await node.Read(FilledId(random() % shards), 0, page.span()));
  }
  co_return absl::OkStatus();
}

void DropFromPageCache(const std::string& folder) {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    const Fd file(open(entry.path().c_str(), O_RDONLY | O_CLOEXEC));
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  }
}

}  // namespace

Task<absl::StatusOr<Figures>> Calls(Settings settings) {
  StoreOptions options = OptionsIn(settings.folder, 2);
  if (settings["split"] != 0) options.threading = Threading::kSplit;
  RunningNode node;
  absl::StatusOr<Figures> figures;
  const absl::Status started = co_await node.Start(std::move(options));
  if (started.ok()) figures = co_await MeasureCalls(node, settings);
  co_await node.Stop();
  CO_RETURN_IF_ERROR(started);
  co_return figures;
}

// Shards of 4 to 512 KiB lie in random order, with a gap after each: the allocator's worst case.
Task<absl::StatusOr<Figures>> Fill(Settings settings) {
  const StoreOptions options = OptionsIn(settings.folder, 1);
  CO_ASSIGN_OR_RETURN(const auto devices, co_await AttachDevices(options, 64 * kMiB));
  CO_RETURN_IF_ERROR(devices[0].failure);
  std::minstd_rand random(1);
  std::vector<uint32_t> checksums(128);
  std::ranges::generate(checksums, random);
  uint64_t next_page = kFirstDataPage;
  IndexBatch batch;
  for (uint64_t number = 0; number < settings["shards"]; ++number) {
    const uint64_t pages = 1 + (random() % checksums.size());
    const ShardRecord record{InodeId{number}, MountId{1}, pages * kPageBytes, {{next_page, pages}}};
    next_page += pages + 1;
    batch.push_back({ShardKey(FilledId(number)), record.Encode()});
    batch.push_back(
        {ChecksumKey(FilledId(number), 0), EncodeChecksums(std::span(checksums).first(pages))});
    if (batch.size() >= 10'000 || number + 1 == settings["shards"]) {
      CO_RETURN_IF_ERROR(devices[0].index->Commit(std::exchange(batch, {})));
    }
  }
  std::filesystem::resize_file(options.devices[0].path, next_page * kPageBytes);
  co_return Figures();
}

Task<absl::StatusOr<Figures>> Start(Settings settings) {
  constexpr uint64_t kReaders = 32;
  DropFromPageCache(settings.folder);
  Figures figures;
  RunningNode node;
  const Instant start = Clock::now();
  absl::Status status = co_await node.Start(OptionsIn(settings.folder, 1));
  const Instant started = Clock::now();
  figures["seconds"] = Seconds(started - start);
  figures["started_mib"] = Usage().ru_maxrss / 1024.0;
  std::vector<Task<absl::Status>> readers;
  for (uint64_t seed = 1; seed <= kReaders; ++seed) {
    readers.push_back(ReadSome(node, settings["shards"], settings["reads"] / kReaders, seed));
  }
  if (status.ok()) status = co_await AllOf(std::move(readers));
  figures["reads_per_s"] = settings["reads"] / Seconds(Clock::now() - started);
  figures["peak_mib"] = Usage().ru_maxrss / 1024.0;
  figures["budget_mib"] = static_cast<double>(StoreOptions::kDefaultMemoryPerDeviceBytes) / kMiB;
  co_await node.Stop();
  CO_RETURN_IF_ERROR(status);
  co_return figures;
}

}  // namespace redfs::store::load
