#include "tests/meta/rig.h"

#include "base/log.h"
#include "base/metrics.h"
#include "base/random.h"
#include "tests/meta/databases.h"

namespace redfs::testing {

wire::AttachReply RawPeer::Attach(MountId mount, uint64_t attempt, wire::AttachRequest claims) {
  claims.set_mount(Raw(mount));
  claims.set_attempt(attempt);
  claims.set_is_new(attempt == 1);
  if (claims.io_timeout_ms() == 0) claims.set_io_timeout_ms(600'000);
  return Must(Call<wire::AttachReply>(wire::META_ATTACH, claims));
}

Rig::Rig(Duration lease)
    : options_{.cluster = kCluster,
               .state_directory = directory_.path(),
               .listen = {"127.0.0.1", 0},
               .transport = {.key = ClusterKey::Generate()},
               .lease = lease,
               .memory_bytes = 64 * kMiB} {
  TestLoop();
  if (HasPostgres()) {
    options_.database = NewDatabase();
    options_.file_databases = {NewDatabase(), NewDatabase()};
  }
  transport_ = Transport::Tcp(options_.transport, nullptr);
  StartServer();
}

Rig::~Rig() {
  for (const auto& client : clients_) Await(client->Stop());
  Await(transport_->Stop());
  StopServer();
}

void Rig::StartServer() {
  server_ = Must(Await(MetaServer::Start(options_)));
  options_.listen = server_->address();
}

void Rig::StopServer() {
  if (server_ != nullptr) Await(server_->Stop());
  server_ = nullptr;
}

void Rig::Restart() {
  StopServer();
  StartServer();
}

MetaClient& Rig::Mount(MetaClientOptions options) {
  if (options.servers.empty()) options.servers = {options_.listen};
  return *clients_.emplace_back(Must(Await(MetaClient::Start(options, options_.transport))));
}

RawPeer Rig::Connect(Service* recalls, const std::optional<Address>& server) {
  return RawPeer(Must(Await(transport_->Connect(server.value_or(options_.listen), recalls))));
}

ClusterStatus Rig::Status() {
  return Must(Await(FetchClusterStatus(*transport_, {options_.listen})));
}

uint64_t RoundTrips::Take() {
  const uint64_t before = std::exchange(seen_, Counter::ValueOf("meta_client_calls_total"));
  return seen_ - before;
}

int Errno(Task<absl::Status> call) { return ErrnoOf(Await(std::move(call))); }

InodeId MakeFile(MetaClient& client, InodeId directory, const std::string& name) {
  const NewInode file{.mode = S_IFREG | 0644, .delegate = true};
  return Must(Await(client.Create(directory, name, file))).attributes.inode;
}

InodeId MakeDirectory(MetaClient& client, InodeId directory, const std::string& name) {
  return Must(Await(client.Create(directory, name, {.mode = S_IFDIR | 0755}))).attributes.inode;
}

Attributes Stat(MetaClient& client, InodeId inode) {
  return Must(Await(client.GetAttributes(inode))).attributes;
}

std::vector<DirectoryEntry> ListAll(MetaClient& client, InodeId directory) {
  std::vector<DirectoryEntry> entries;
  while (true) {
    const uint64_t cookie = entries.empty() ? 0 : entries.back().cookie;
    const DirectoryPage page = Must(Await(client.ReadDirectory(directory, cookie)));
    entries.insert(entries.end(), page.entries.begin(), page.entries.end());
    if (page.last) return entries;
  }
}

Group MakeGroup(uint64_t id, uint64_t length, bool closed) {
  const Geometry geometry{.k = 2, .m = 1};
  return {.id = {id, 0},
          .geometry = geometry,
          .devices = {DeviceId{1}, DeviceId{2}, DeviceId{3}},
          .striped_length = RoundDown(length, geometry.stripe_bytes()),
          .length = length,
          .closed = closed};
}

FileDelta WholeFile(uint64_t group_id, uint64_t size) {
  const Group group = MakeGroup(group_id, size, /*closed=*/true);
  return {.size = size,
          .mtime = Timestamp::Now(),
          .extents = {{0, size, group.id, 0}},
          .groups = {group}};
}

FileState Write(MetaClient& client, InodeId inode, FileDelta delta) {
  const Epoch epoch = Must(Await(client.AcquireDelegation(inode))).epoch;
  const auto state = Await(client.Commit(inode, epoch, std::move(delta)));
  client.ReleaseDelegation(inode);
  return Must(state);
}

uint64_t PickSeed() {
  const uint64_t seed = Catch::rngSeed() != 0 ? Catch::rngSeed() : RandomId() % 1'000'000'000;
  LogInfo("--rng-seed {}", seed);
  return seed;
}

}  // namespace redfs::testing
