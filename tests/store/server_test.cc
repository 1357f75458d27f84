// The real data node: over TCP, with a stand-in for the metadata server, and what it refuses.
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "proto/store.pb.h"
#include "server/store/store_server.h"
#include "store_client/shard_list.h"
#include "tests/store/workload.h"
#include "tests/support/support.h"

namespace redfs::store {
namespace {

namespace fs = std::filesystem;
using testing::Await;
using testing::AwaitCondition;
using testing::Must;

constexpr uint64_t kOrigin = 3;

class HeartbeatRecorder final : public Service {
 public:
  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    CO_ASSIGN_OR_RETURN(last, ParseMessage<wire::Heartbeat>(request.message));
    ++beats;
    deletions += last.deleted_size();
    if (last.deleted_size() > 0) orders.clear_delete_shards();
    co_return Reply{orders.SerializeAsString()};
  }

  wire::Heartbeat last;
  wire::HeartbeatReply orders;
  int beats = 0;
  int deletions = 0;
};

void Overwrite(const fs::path& path, std::streamoff offset, std::string_view bytes) {
  std::ofstream(path, std::ios::app).close();
  std::fstream file(path);
  file.seekp(offset) << bytes;
}

// Every file under `root` that is not empty, with a hash of its bytes.
std::map<std::string, size_t> Fingerprint(const fs::path& root) {
  std::map<std::string, size_t> files;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file() || entry.file_size() == 0) continue;
    std::ostringstream bytes;
    bytes << std::ifstream(entry.path()).rdbuf();
    files[entry.path()] = std::hash<std::string>()(bytes.str());
  }
  return files;
}

struct Node {
  Node() { options.metadata_servers = {Must(transport->Listen({"127.0.0.1", 0}, metadata))}; }
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() {
    if (server) Stop();
    Await(transport->Stop());
  }

  void Start() {
    const int beats = metadata.beats;
    server = Must(Await(StoreServer::Start(options)));
    AwaitCondition([&] { return metadata.beats > beats; });
    device = metadata.last.devices(0).id();
    connection = Must(Await(transport->Connect(server->address(), nullptr)));
  }

  void Stop() {
    Await(server->Stop());
    server.reset();
  }

  void CheckRefused(const std::string& remedy) const {
    const auto before = Fingerprint(directory.path());
    const auto refused = Await(StoreServer::Start(options));
    if (refused.ok()) Await((*refused)->Stop());
    CHECK_THAT(refused.status().ToString(), Catch::Contains(remedy));
    CHECK(Fingerprint(directory.path()) == before);
  }

  Task<absl::Status> Append(uint64_t serial, uint64_t begin, uint64_t end,
                            uint64_t writer = 1) const {
    wire::AppendRequest call;
    call.set_device(device);
    call.set_shard_origin(kOrigin);
    call.set_shard_serial(serial);
    call.set_offset(begin);
    call.set_writer(writer);
    for (const uint32_t sum : ChecksumsOf({kOrigin, serial}, contents.view(), begin, end)) {
      call.add_checksums(sum);
    }
    Transfer transfer{{contents.Slice(begin, end - begin)}};
    const auto reply =
        co_await connection->Call(wire::STORE_APPEND, call.SerializeAsString(), &transfer);
    co_return reply.status();
  }

  // Returns how many bytes came, or DataLoss if they or their checksums are wrong.
  Task<absl::StatusOr<size_t>> Read(uint64_t serial, uint64_t offset, uint32_t length) {
    wire::ReadRequest call;
    call.set_device(device);
    call.set_shard_origin(kOrigin);
    call.set_shard_serial(serial);
    call.set_offset(offset);
    call.set_length(length);
    std::string bytes(std::min<size_t>(length, kMaxPayloadBytes), '\0');
    Transfer transfer{.receive = {bytes}};
    CO_ASSIGN_OR_RETURN(
        const std::string message,
        co_await connection->Call(wire::STORE_READ, call.SerializeAsString(), &transfer));
    CO_ASSIGN_OR_RETURN(const auto reply, ParseMessage<wire::ReadReply>(message));
    bytes.resize(transfer.received_bytes);
    const auto sums =
        ChecksumsOf({kOrigin, serial}, contents.view(), offset, offset + bytes.size());
    if (!contents.view().substr(offset).starts_with(bytes) ||
        !std::ranges::equal(sums, reply.checksums())) {
      co_return absl::DataLossError("wrong bytes");
    }
    co_return bytes.size();
  }

  fs::path IndexDirectory() const {
    return fmt::format("{}/index-{:016x}", options.state_directory, device);
  }

  Loop& loop = testing::TestLoop();
  testing::TempDirectory directory;
  StoreOptions options{.cluster = ClusterId{42},
                       .name = "node1",
                       .failure_domain = "rack1",
                       .state_directory = directory.path() + "/state",
                       .devices = {{directory.path() + "/device", 4 * kMiB}},
                       .listen = {"127.0.0.1", 0},
                       .transport = {ClusterKey::Generate()},
                       .memory_bytes = 128 * kMiB};
  Buffer contents = Buffer::CopyOf(testing::RandomBytes(4 * kMiB, 1));
  HeartbeatRecorder metadata;
  std::unique_ptr<Transport> transport = Transport::Tcp(options.transport, nullptr);
  std::unique_ptr<StoreServer> server;
  std::shared_ptr<Connection> connection;
  uint64_t device = 0;
};

Task<absl::Status> ReadStatus(Node& node, uint64_t serial, uint32_t length) {
  co_return (co_await node.Read(serial, 0, length)).status();
}

TEST_CASE_METHOD(Node, "a device's shards are listed in order, a page at a time") {
  Start();
  for (const uint64_t serial : {300, 2, 1}) Must(Await(Append(serial, 0, 10 * serial, serial)));
  ShardLister lister(DeviceId{device});
  CHECK(Must(Await(lister.Next(*connection, 2))).size() == 2);
  const std::vector<ListedShard> last = Must(Await(lister.Next(*connection, 2)));
  REQUIRE(last.size() == 1);
  CHECK(last[0].id == ShardId{kOrigin, 300});
  CHECK(last[0].writer == MountId{300});
  CHECK(last[0].length == 3000);
  CHECK(Must(Await(lister.Next(*connection))).empty());
  ShardLister stranger(DeviceId{device + 1});
  CHECK(absl::IsNotFound(Await(stranger.Next(*connection)).status()));
}

TEST_CASE_METHOD(Node, "a node serves its devices, in any order, across a restart") {
  options.devices.push_back({directory.path() + "/second", 8 * kMiB});
  Start();
  CHECK(metadata.last.cluster() == 42);
  CHECK(metadata.last.node() == "node1");
  CHECK(metadata.last.failure_domain() == "rack1");
  CHECK(metadata.last.address() == server->address().ToString());
  CHECK(metadata.last.devices_size() == 2);
  std::vector<Task<absl::Status>> appends;
  appends.push_back(Append(1, 0, kMiB));
  appends.push_back(Append(1, kMiB, kMiB + 10));
  appends.push_back(Append(1, kMiB + 10, 2 * kMiB + 1));
  Must(Await(AllOf(std::move(appends))));
  Stop();

  std::swap(options.devices[0], options.devices[1]);
  Start();
  CHECK(metadata.last.devices(0).used_bytes() == 2 * kMiB + kPageBytes);
  CHECK(metadata.last.devices(0).shards() == 1);
  CHECK(Must(Await(Read(1, 0, 4 * kMiB))) == 2 * kMiB + 1);
  CHECK(Must(Await(Read(1, kMiB, kPageBytes))) == kPageBytes);
  CHECK(Must(Await(Read(1, 3 * kMiB, kPageBytes))) == 0);
  device = metadata.last.devices(1).id();
  CHECK(absl::IsNotFound(Await(Read(1, 0, kPageBytes)).status()));
}

TEST_CASE_METHOD(Node, "bad calls get errors") {
  Start();
  Must(Await(Append(1, 0, 100)));
  CHECK(absl::IsOutOfRange(Await(Append(1, 101, 200))));
  CHECK(absl::IsInvalidArgument(Await(Append(1, 100, 100))));
  CHECK(ErrnoOf(Await(Append(2, 0, 4 * kMiB))) == ENOSPC);
  CHECK(absl::IsInvalidArgument(Await(Read(1, 1, kPageBytes)).status()));
  for (const uint32_t length : {0, 100, 8 << 20}) {
    CHECK(absl::IsInvalidArgument(Await(Read(1, 0, length)).status()));
  }
  CHECK(absl::IsUnimplemented(Await(connection->Call(999, "", nullptr)).status()));
  CHECK(absl::IsInvalidArgument(Await(connection->Call(wire::STORE_READ, "x", nullptr)).status()));
  ++device;
  CHECK(absl::IsNotFound(Await(Append(1, 100, 200))));
}

TEST_CASE_METHOD(Node, "more calls than the node has memory for all complete") {
  options.devices[0].capacity_bytes = kGiB;
  Start();
  Must(Await(Append(0, 0, kMiB)));
  std::vector<Task<absl::Status>> calls;
  for (uint64_t serial = 1; serial <= 30; ++serial) {
    calls.push_back(Append(serial, 0, 2 * kMiB + 1));  // Each takes 4 MiB of the pool.
    calls.push_back(ReadStatus(*this, 0, 2 * kMiB));
  }
  Must(Await(AllOf(std::move(calls))));
  CHECK(Must(Await(Read(30, 0, 4 * kMiB))) == 2 * kMiB + 1);
  CHECK(fs::file_size(options.devices[0].path) < kGiB / 2);
}

TEST_CASE_METHOD(Node, "a node obeys orders to delete and to fence") {
  Start();
  Must(Await(Append(1, 0, 28 * kKiB)));
  Must(Await(Append(2, 0, 16 * kKiB)));
  metadata.orders.add_fenced_mounts(9);
  for (const uint64_t serial : {1, 77}) {
    wire::ShardOnDevice& order = *metadata.orders.add_delete_shards();
    order.set_device(device);
    order.set_shard_origin(kOrigin);
    order.set_shard_serial(serial);
  }
  AwaitCondition([&] { return metadata.deletions == 2; });
  CHECK(metadata.last.devices(0).used_bytes() == 16 * kKiB);
  CHECK(absl::IsNotFound(Await(Read(1, 0, kPageBytes)).status()));
  CHECK(absl::IsPermissionDenied(Await(Append(3, 0, 10, /*writer=*/9))));
  Must(Await(Append(3, 0, 10, /*writer=*/8)));
}

TEST_CASE_METHOD(Node, "a node goes on to the next metadata server when one refuses it") {
  StoreOptions wrong_key = options;
  wrong_key.transport.key = ClusterKey::Generate();
  const std::unique_ptr<Transport> stranger = Transport::Tcp(wrong_key.transport, nullptr);
  HeartbeatRecorder unheard;
  options.metadata_servers.insert(options.metadata_servers.begin(),
                                  Must(stranger->Listen({"127.0.0.1", 0}, unheard)));
  Start();
  Await(stranger->Stop());
  CHECK(metadata.beats > 0);
  CHECK(unheard.beats == 0);
}

TEST_CASE_METHOD(Node, "a device that came back blank starts afresh under a new id") {
  Start();
  Must(Await(Append(1, 0, 100)));
  Stop();
  const uint64_t old_device = device;
  fs::remove(options.devices[0].path);
  Start();
  CHECK(device != old_device);
  CHECK(metadata.last.devices_size() == 1);
  CHECK(metadata.last.devices(0).shards() == 0);
}

TEST_CASE_METHOD(Node, "what is not this node's is refused untouched") {
  constexpr int kVersionOffset = 11;
  Start();
  Must(Await(Append(1, 0, 2 * kMiB)));
  Stop();
  const std::string path = options.devices[0].path;
  // It comes first, and must stay blank when the other one is refused.
  options.devices.insert(options.devices.begin(), {directory.path() + "/blank", 4 * kMiB});

  SECTION("another cluster's index") {
    options.cluster = ClusterId{43};
    options.devices.pop_back();
    CheckRefused("belongs to cluster 000000000000002a");
  }
  SECTION("another cluster's device") {
    options.cluster = ClusterId{43};
    options.state_directory += "2";
    CheckRefused("belongs to cluster 000000000000002a");
  }
  SECTION("a newer device") {
    Overwrite(path, kVersionOffset, "\2");
    CheckRefused("upgrade RedFS");
  }
  SECTION("a newer index") {
    Overwrite(IndexDirectory() / "LABEL", kVersionOffset, "\2");
    CheckRefused("upgrade RedFS");
  }
  SECTION("a device whose index is missing") {
    fs::remove_all(IndexDirectory());
    CheckRefused("its index is missing");
  }
  SECTION("a file with other data, even after many zeros") {
    fs::remove(path);
    Overwrite(path, GENERATE(0, 3 << 20), "precious");
    CheckRefused("name another device");
  }
  SECTION("a device that is open") {
    options.devices.erase(options.devices.begin());
    Start();
    CheckRefused("is in use");
  }
  SECTION("a directory") {
    options.devices[1].path = directory.path();
    CheckRefused("must be a block device or a regular file");
  }
  SECTION("too little memory") {
    options.memory_bytes = kMiB;
    CheckRefused("at least 128 MiB");
  }
}

TEST_CASE_METHOD(Node, "every thread serves every device, in order") {
  options.threading = GENERATE(Threading::kRunToCompletion, Threading::kSplit);
  options.threads = 2;
  options.memory_bytes = 256 * kMiB;
  for (const char* name : {"/b", "/c"}) options.devices.push_back({directory.path() + name, kGiB});
  Start();
  const auto devices = metadata.last.devices();
  std::set<std::string> addresses;
  for (const wire::DeviceReport& report : devices) {
    addresses.insert(report.has_lane() ? report.lane().address() : metadata.last.address());
  }
  REQUIRE(addresses.size() == 2);
  uint64_t serial = 0;
  for (const std::string& address : addresses) {
    connection = Must(Await(transport->Connect(Must(Address::Parse(address)), nullptr)));
    for (const wire::DeviceReport& report : devices) {
      device = report.id();
      ++serial;
      std::vector<Task<absl::Status>> appends;
      for (uint64_t end = 9000; end <= 900'000; end += 9000) {
        appends.push_back(Append(serial, end - 9000, end));
      }
      Must(Await(AllOf(std::move(appends))));
      CHECK(Must(Await(Read(serial, 0, kMiB))) == 900'000);
      wire::ShardOnDevice& order = *metadata.orders.add_delete_shards();
      order.set_device(device);
      order.set_shard_origin(kOrigin);
      order.set_shard_serial(serial);
    }
  }
  // The stand-in forgets its orders once some are reported, so they are given again.
  const wire::HeartbeatReply orders = metadata.orders;
  AwaitCondition([&] {
    metadata.orders = orders;
    return metadata.deletions > 0 &&
           std::ranges::all_of(metadata.last.devices(),
                               [](const auto& report) { return report.shards() == 0; });
  });
}

TEST_CASE_METHOD(Node, "a device that has failed is reported, and the others serve") {
  const fs::path bay = directory.path() + "/bay";
  fs::create_directory(bay);
  options.devices.push_back({bay / "device", 4 * kMiB, "qlc"});
  const auto report_of = [&](std::string_view device_class) {
    return *std::ranges::find(metadata.last.devices(), device_class,
                              &wire::DeviceReport::device_class);
  };
  Start();
  device = report_of("").id();
  Must(Await(Append(1, 0, 100)));
  device = report_of("qlc").id();
  Stop();

  SECTION("it is gone") { fs::remove_all(bay); }
  SECTION("its label is damaged") { Overwrite(bay / "device", 20, "damage"); }
  SECTION("its index is gone") { fs::remove_all(IndexDirectory()); }
  SECTION("its index is damaged") { Overwrite(IndexDirectory() / "CURRENT", 0, "damage"); }
  SECTION("its index's label is damaged") { Overwrite(IndexDirectory() / "LABEL", 20, "damage"); }
  const uint64_t failed = device;
  Start();
  CHECK(metadata.last.devices_size() == 2);
  CHECK(report_of("qlc").id() == failed);
  CHECK_THAT(report_of("qlc").failure(), Catch::Contains(bay));
  device = failed;
  CHECK(ErrnoOf(Await(Append(2, 0, 100))) == EIO);
  CHECK(report_of("").failure().empty());
  device = report_of("").id();
  CHECK(Must(Await(Read(1, 0, kPageBytes))) == 100);
  Stop();

  options.devices.erase(options.devices.begin());
  CHECK_THAT(Await(StoreServer::Start(options)).status().ToString(), Catch::Contains(bay));
}

TEST_CASE_METHOD(Node, "a drive that is missing from /dev is not replaced by a file") {
  options.devices[0].path = "/dev/redfs-test-absent/drive";
  CHECK(ErrnoOf(Await(StoreServer::Start(options)).status()) == ENODEV);
}

TEST_CASE_METHOD(Node, "a device can be given more capacity, but not less than it uses") {
  Start();
  Must(Await(Append(1, 0, 2 * kMiB)));
  Stop();
  options.devices[0].capacity_bytes = 2 * kMiB;
  CHECK_THAT(Await(StoreServer::Start(options)).status().ToString(),
             Catch::Contains("old capacity"));
  options.devices[0].capacity_bytes = 8 * kMiB;
  Start();
  Must(Await(Append(2, 0, 4 * kMiB)));
  CHECK(Must(Await(Read(1, 0, 2 * kMiB))) == 2 * kMiB);
}

}  // namespace
}  // namespace redfs::store
