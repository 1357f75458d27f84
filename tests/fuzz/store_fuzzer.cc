// libFuzzer's bytes as requests to a real data node: a mount's, and a metadata server's orders.

#include <algorithm>

#include "base/log.h"
#include "proto/page_checksum.h"
#include "proto/store.pb.h"
#include "server/store/store_server.h"
#include "tests/fuzz/input.h"
#include "tests/fuzz/rounds.h"

namespace redfs::fuzz {
namespace {

constexpr int kMaxRequests = 16;

class StoreTarget {
 public:
  Task<> Start() {
    StoreOptions options{.cluster = ClusterId{0xC1},
                         .name = "node",
                         .failure_domain = "node",
                         .state_directory = harness_.directory() + "/state",
                         .listen = {"node", 1},
                         .transport = harness_.transport()};
    options.devices.push_back({harness_.directory() + "/device", 64 * kMiB});
    options.metadata_servers.push_back(kMetaAddress);
    harness_.behind_heartbeats = nullptr;
    harness_.last_call.clear();
    auto started = co_await StoreServer::Start(std::move(options));
    if (!started.ok()) LogError("{}", started.status());
    server_ = std::move(started).value();
    while (harness_.last_call.empty()) co_await Yield();
    device_ = ParseMessage<wire::Heartbeat>(harness_.last_call).value().devices(0).id();
    if (!methods_.empty()) co_return;
    methods_ = co_await harness_.FindMethods(*harness_.listener);
    orders_ = co_await harness_.FindMethods(*harness_.behind_heartbeats);
  }

  Task<> Stop() {
    co_await server_->Stop();
    server_ = nullptr;
  }

  Task<> Run(std::span<const uint8_t> bytes) {
    ++shard_.serial;
    written_.clear();
    Input input(bytes, {device_, shard_.origin, shard_.serial});
    for (int count = 0; count < kMaxRequests && !input.empty(); ++count) {
      const uint8_t choice = input.Byte();
      if (choice < 96) {
        co_await Append(input);
      } else if (choice < 160) {
        co_await Read(input);
      } else if (choice < 192) {
        co_await harness_.Send(*harness_.listener, methods_[choice % methods_.size()],
                               input.Mutate(About<wire::ShardOnDevice>().SerializeAsString()));
      } else {
        co_await harness_.Send(*harness_.behind_heartbeats, orders_[choice % orders_.size()],
                               input.Mutate(""));
      }
    }
  }

 private:
  template <typename Message>
  Message About() const {
    Message message;
    message.set_device(device_);
    message.set_shard_origin(shard_.origin);
    message.set_shard_serial(shard_.serial);
    return message;
  }

  Task<> Append(Input& input) {
    const size_t size = input.Number() % (256 * kKiB);
    const std::string whole = written_ + std::string(size, static_cast<char>(input.Byte()));
    auto request = About<wire::AppendRequest>();
    request.set_offset(written_.size());
    request.set_inode(2);
    request.set_writer(3);
    for (size_t page = written_.size() / kPageBytes; page * kPageBytes < whole.size(); ++page) {
      const std::string_view bytes = std::string_view(whole).substr(page * kPageBytes, kPageBytes);
      request.add_checksums(PageChecksum(shard_, page, bytes));
    }
    Buffer payload;
    if (size > 0) {
      payload = co_await pool_->Acquire(RoundUp(size, kPageBytes), MemoryLevel::kRequest);
      payload = payload.Slice(0, size);
      std::copy_n(&whole[written_.size()], size, payload.data());
    }
    const auto reply = co_await harness_.Send(*harness_.listener, wire::STORE_APPEND,
                                              input.Mutate(request.SerializeAsString()), payload);
    if (reply && reply->ok()) written_ = whole;
  }

  Task<> Read(Input& input) {
    auto request = About<wire::ReadRequest>();
    request.set_offset(input.Byte() % (written_.size() / kPageBytes + 1) * kPageBytes);
    request.set_length(written_.size() - request.offset());
    co_await harness_.Send(*harness_.listener, wire::STORE_READ,
                           input.Mutate(request.SerializeAsString()));
  }

  const std::unique_ptr<BufferPool> pool_ = BufferPool::Create(BufferPool::kMinBudgetBytes).value();
  Harness harness_;
  std::unique_ptr<StoreServer> server_;
  std::vector<MethodId> methods_;
  std::vector<MethodId> orders_;
  uint64_t device_ = 0;
  ShardId shard_ = {7, 0};
  std::string written_;  // To `shard_`, if the mutations did not send it elsewhere.
};

}  // namespace
}  // namespace redfs::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  redfs::fuzz::FuzzLoop().Run(redfs::fuzz::RunInRounds<redfs::fuzz::StoreTarget>({data, size}));
  return 0;
}
