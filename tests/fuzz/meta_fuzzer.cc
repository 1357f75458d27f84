// libFuzzer's bytes as one mount's requests to a real metadata server.

#include <sys/stat.h>

#include "base/log.h"
#include "proto/meta_wire.h"
#include "server/meta/meta_server.h"
#include "tests/fuzz/input.h"
#include "tests/fuzz/rounds.h"

namespace redfs::fuzz {
namespace {

constexpr uint64_t kCluster = 0xC1;
constexpr uint64_t kRoot = 1;
constexpr uint64_t kFirstDevice = 0xD0;
constexpr uint32_t kDevices = 3;
constexpr int kMaxRequests = 24;

class MetaTarget {
 public:
  Task<> Start() {
    MetaOptions options{.cluster = ClusterId{kCluster},
                        .state_directory = harness_.directory(),
                        .listen = kMetaAddress,
                        .transport = harness_.transport(),
                        .lease = std::chrono::milliseconds(100),
                        .memory_bytes = 32 * kMiB};
    auto started = co_await MetaServer::Start(std::move(options));
    if (!started.ok()) LogError("{}", started.status());
    server_ = std::move(started).value();
    if (methods_.empty()) methods_ = co_await harness_.FindMethods(*harness_.listener);
  }

  Task<> Stop() {
    co_await server_->Stop();
    server_ = nullptr;
  }

  Task<> Run(std::span<const uint8_t> bytes) {
    ++mount_;
    Input plain({}, {});
    for (const MethodId method : kOpening) co_await Send(method, Valid(method, plain));
    Input input(bytes, {kCluster, kRoot, mount_, file_, folder_, epoch_, kFirstDevice});
    for (int count = 0; count < kMaxRequests && !input.empty(); ++count) {
      const uint8_t choice = input.Byte();
      MethodId method = methods_[choice % methods_.size()];
      if (choice >= 192) method = choice % 2 == 0 ? wire::META_CHANGE : wire::META_COMMIT;
      co_await Send(method, input.Mutate(Valid(method, input)));
    }
    co_await Send(wire::META_LEAVE, "");
    harness_.HangUp();
  }

 private:
  // Attaches, and makes a file whose delegation the mount holds.
  static constexpr std::array<MethodId, 2> kOpening = {wire::META_ATTACH, wire::META_CHANGE};

  Task<> Send(MethodId method, std::string message) {
    const auto reply = co_await harness_.Send(*harness_.listener, method, std::move(message));
    if (!reply || !reply->ok()) co_return;
    wire::ChangeReply change;
    wire::Inode delegated;
    if (method == wire::META_CHANGE && change.ParseFromString((*reply)->message)) {
      for (const wire::Inode& inode : change.changed()) {
        if (inode.id() != change.subject()) continue;
        if (S_ISDIR(inode.record().mode())) folder_ = inode.id();
        if (change.delegated()) delegated = inode;
      }
    }
    if (method == wire::META_DELEGATE) delegated.ParseFromString((*reply)->message);
    if (delegated.id() == 0) co_return;
    file_ = delegated.id();
    epoch_ = std::max<uint64_t>(delegated.content().file().epoch(), 1);
  }

  // A request that would succeed, where there is much to get right; otherwise an empty one.
  std::string Valid(MethodId method, Input& input) {
    if (method == wire::META_CHANGE) return Change(input.Byte()).SerializeAsString();
    if (method == wire::META_COMMIT) return Commit(input.Byte()).SerializeAsString();
    if (method == wire::NODE_HEARTBEAT) return Heartbeat(input.Byte()).SerializeAsString();
    if (method == wire::META_ATTACH) {
      wire::AttachRequest attach;
      attach.set_mount(mount_);
      attach.set_is_new(true);
      attach.set_attempt(++sequence_);
      attach.set_io_timeout_ms(100);
      return attach.SerializeAsString();
    }
    if (method == wire::META_SET_LOCK || method == wire::META_TEST_LOCK) {
      wire::LockRequest request;
      request.mutable_lock()->set_inode(file_);
      request.mutable_lock()->set_type(input.Byte() % 3);
      request.mutable_lock()->set_owner(input.Byte() % 3);
      request.mutable_lock()->set_last(input.Byte());
      return request.SerializeAsString();
    }
    if (method < wire::META_LOOKUP || method > wire::META_DELEGATE) return "";
    wire::LookupRequest lookup;  // The others begin with an inode too.
    lookup.set_directory(input.Byte() % 2 == 0 ? file_ : folder_);
    lookup.set_name(input.Text());
    return lookup.SerializeAsString();
  }

  wire::ChangeRequest Change(uint8_t choice) {
    wire::ChangeRequest request;
    request.set_sequence(++sequence_);
    const std::string name = choice < 128 ? fmt::format("{}", mount_) : "a";
    const uint64_t directory = choice % 128 < 64 ? kRoot : folder_;
    const auto name_in = [&](auto* change) {
      change->set_directory(directory);
      change->set_name(name);
      return change;
    };
    const auto xattr = [&](wire::Xattr* change) {
      change->set_inode(choice < 128 ? file_ : folder_);
      change->set_name("user.a");
      change->set_value("b");
    };
    switch (choice % 8) {
      case 0:
        name_in(request.mutable_create())->set_mode(S_IFREG | 0644);
        request.mutable_create()->set_delegate(true);
        break;
      case 1:
        name_in(request.mutable_create())->set_mode(S_IFDIR | 0755);
        break;
      case 2:
        name_in(request.mutable_link())->set_inode(file_);
        break;
      case 3:
        name_in(request.mutable_remove());
        break;
      case 4:
        request.mutable_rename()->set_from_directory(directory);
        request.mutable_rename()->set_from_name(name);
        request.mutable_rename()->set_to_directory(folder_);
        request.mutable_rename()->set_to_name("b");
        break;
      case 5:
        request.mutable_set_attributes()->set_inode(file_);
        request.mutable_set_attributes()->set_permissions(0600);
        break;
      case 6:
        xattr(request.mutable_set_xattr());
        break;
      default:
        xattr(request.mutable_remove_xattr());
    }
    return request;
  }

  wire::CommitRequest Commit(uint8_t choice) {
    Group group{.id = {mount_, ++sequence_ * 64}, .geometry = {.k = 1, .m = kDevices - 1}};
    for (uint32_t i = 0; i < kDevices; ++i) group.devices.push_back(DeviceId{kFirstDevice + i});
    group.length = group.striped_length = group.geometry.stripe_bytes();
    group.closed = choice % 2 == 0;
    const std::vector<Extent> extents = {
        {.offset = choice * kPageBytes * 8, .length = group.length, .group = group.id}};
    wire::CommitRequest request;
    request.set_inode(file_);
    request.set_epoch(epoch_);
    request.set_sequence(sequence_);
    request.set_size(extents[0].offset + group.length);
    *request.mutable_extents() = ToWire(extents);
    *request.add_groups() = ToWire(group);
    return request;
  }

  static wire::Heartbeat Heartbeat(uint8_t choice) {
    wire::Heartbeat heartbeat;
    heartbeat.set_cluster(kCluster);
    heartbeat.set_node(fmt::format("node{}", choice % kDevices));
    heartbeat.set_address("node:1");
    heartbeat.set_failure_domain(heartbeat.node());
    wire::DeviceReport& device = *heartbeat.add_devices();
    device.set_id(kFirstDevice + choice % kDevices);
    device.set_capacity_bytes(kGiB);
    device.set_used_bytes(kMiB);
    return heartbeat;
  }

  Harness harness_;
  std::unique_ptr<MetaServer> server_;
  std::vector<MethodId> methods_;
  uint64_t mount_ = 1000;
  uint64_t sequence_ = 0;
  uint64_t file_ = 0;
  uint64_t epoch_ = 1;
  uint64_t folder_ = kRoot;
};

}  // namespace
}  // namespace redfs::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  redfs::fuzz::FuzzLoop().Run(redfs::fuzz::RunInRounds<redfs::fuzz::MetaTarget>({data, size}));
  return 0;
}
