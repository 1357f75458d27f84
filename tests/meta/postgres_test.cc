// The PostgreSQL back end by itself: transactions, lost answers, terms and identities.
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <map>
#include <random>
#include <thread>

#include "base/metrics.h"
#include "proto/recovery.pb.h"
#include "server/meta/keys.h"
#include "server/meta/postgres/target.h"
#include "tests/meta/databases.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

using namespace std::chrono_literals;
using meta::KeyValue;
using meta::KvStore;
using meta::Transaction;
using meta::postgres::Target;

// Stands between a server and PostgreSQL, and fails as a network does.
class Relay {
 public:
  enum class Fault : uint8_t { kNone, kLoseAnswers, kLoseRequests };

  explicit Relay(const std::string& database)
      : upstream_(Must(Target::Parse(database)).hosts().front().at("host")),
        url_(database + "&host=" + directory_.path()),
        listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const sockaddr_un address = AddressIn(directory_.path());
    REQUIRE(bind(listener_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ==
            0);
    REQUIRE(listen(listener_.get(), 16) == 0);
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) Turn();
    });
  }

  const std::string& url() const { return url_; }

  // Until this is undone, what is lost also ends its connection.
  void Set(Fault fault) { fault_ = fault; }
  int losses() const { return losses_; }

  void RefuseNewSessions() { refusing_ = true; }

 private:
  static sockaddr_un AddressIn(const std::string& directory) {
    sockaddr_un address = {.sun_family = AF_UNIX};
    (directory + "/.s.PGSQL.5432").copy(address.sun_path, sizeof address.sun_path - 1);
    return address;
  }

  void Turn() {
    std::vector<pollfd> polls;
    for (const Fd& end : ends_) polls.push_back({.fd = end.get(), .events = POLLIN});
    polls.push_back({.fd = listener_.get(), .events = POLLIN});
    poll(polls.data(), polls.size(), 10);
    for (size_t i = 0; i < ends_.size(); ++i) {
      if (polls[i].revents == 0 || !ends_[i].valid()) continue;
      std::array<char, 4096> bytes{};
      const ssize_t size = read(ends_[i].get(), bytes.data(), bytes.size());
      const bool lost =
          size > 0 && fault_ == (i % 2 == 0 ? Fault::kLoseRequests : Fault::kLoseAnswers);
      losses_ += lost ? 1 : 0;
      if (size <= 0 || lost || send(ends_[i ^ 1].get(), bytes.data(), size, MSG_NOSIGNAL) != size) {
        ends_[i] = Fd();
        ends_[i ^ 1] = Fd();
      }
    }
    if (polls.back().revents == 0) return;
    Fd client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (refusing_) return;
    Fd server(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_un address = AddressIn(upstream_);
    if (connect(server.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
      ends_.push_back(std::move(client));
      ends_.push_back(std::move(server));
    }
  }

  const TempDirectory directory_;
  const std::string upstream_;
  const std::string url_;
  const Fd listener_;
  std::vector<Fd> ends_;  // In pairs: a client's, and then the server's.
  std::atomic<Fault> fault_ = Fault::kNone;
  std::atomic<int> losses_ = 0;
  std::atomic<bool> refusing_ = false;
  std::jthread thread_;
};

// The stores of some databases, with no server.
class Opened {
 public:
  explicit Opened(std::string database, std::vector<std::string> file_databases = {},
                  uint64_t memory_bytes = 32 * kMiB)
      : stores_(MetaOptions{.cluster = kCluster,
                            .state_directory = directory_.path(),
                            .memory_bytes = memory_bytes,
                            .database = std::move(database),
                            .file_databases = std::move(file_databases),
                            .term_lease = 1min}) {}

  meta::Stores& all() { return *stores_; }
  KvStore& names() { return stores_->names(); }

 private:
  const TempDirectory directory_;
  OpenedStores stores_;
};

// Another server of a rig's cluster.
class Standby {
 public:
  explicit Standby(MetaOptions options) {
    options.state_directory = directory_.path();
    options.listen.port = 0;
    server_ = Must(Await(MetaServer::Start(options)));
  }
  ~Standby() { Await(server_->Stop()); }

  MetaServer* operator->() { return server_.get(); }

 private:
  const TempDirectory directory_;
  std::unique_ptr<MetaServer> server_;
};

using Model = std::map<std::string, std::string>;

Model ContentsOf(KvStore& store) {
  Model contents;
  for (KeyValue& pair : Must(Await(meta::ScanOnce(store, {"", "\xff"}, SIZE_MAX)))) {
    contents[pair.key] = pair.value;
  }
  return contents;
}

std::string KeyOf(std::mt19937_64& random) {
  return std::string("k\0'\xfe", 4) + char(random() % 40);
}

// Reads and writes at random. Whenever it runs, all that it has read must match the model.
Task<absl::Status> RandomBody(Transaction& transaction, uint64_t seed, Model& model, int& wrong) {
  std::mt19937_64 random(seed);
  std::vector<std::function<bool()>> checks;
  for (uint64_t reads = random() % 4; reads > 0; --reads) {
    const std::string key = KeyOf(random);
    if (random() % 2 == 0) {
      const std::vector<std::string> others = {KeyOf(random), KeyOf(random)};
      transaction.Prefetch(others);
      CO_ASSIGN_OR_RETURN(const auto value, co_await transaction.Get(key));
      checks.emplace_back([&model, key, value] {
        return model.contains(key) ? value == model.at(key) : !value.has_value();
      });
    } else {
      const meta::KeyRange range{key, KeyOf(random)};
      const size_t limit = 1 + random() % 6;
      CO_ASSIGN_OR_RETURN(const auto pairs, co_await transaction.Scan(range, limit));
      checks.emplace_back([&model, range, limit, pairs] {
        auto next = model.lower_bound(range.from);
        for (const KeyValue& pair : pairs) {
          if (next == model.end() || next->first != pair.key || next->second != pair.value ||
              pair.key >= range.to) {
            return false;
          }
          ++next;
        }
        return pairs.size() == limit || next == model.end() || next->first >= range.to;
      });
    }
    for (const auto& check : checks) wrong += check() ? 0 : 1;
  }
  for (uint64_t writes = random() % 3; writes > 0; --writes) {
    const std::string key = KeyOf(random);
    if (random() % 2 == 0) {
      transaction.Put(key, model[key] = RandomBytes(random() % 20, random()));
    } else {
      transaction.Delete(key);
      model.erase(key);
    }
  }
  co_return absl::OkStatus();
}

Task<absl::Status> RandomTransactions(KvStore& store, uint64_t seed, uint64_t count, Model& model,
                                      int& wrong) {
  for (uint64_t i = 0; i < count; ++i) {
    CO_RETURN_IF_ERROR(co_await meta::Transact(store, RandomBody, seed + i, model, wrong));
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<int>> Increment(Transaction& transaction) {
  const std::string key = "count";
  CO_ASSIGN_OR_RETURN(const auto value, co_await transaction.Get(key));
  const int count = std::stoi(value.value_or("0")) + 1;
  transaction.Put(key, std::to_string(count));
  co_return count;
}

// Keeps the count in `second` equal to that in `first`, or one behind it.
Task<absl::Status> CountInTurn(KvStore& first, KvStore& second, const bool& stop) {
  while (!stop) {
    CO_RETURN_IF_ERROR((co_await meta::Transact(first, Increment)).status());
    CO_RETURN_IF_ERROR((co_await meta::Transact(second, Increment)).status());
  }
  co_return absl::OkStatus();
}

std::string Refusal(const MetaOptions& options) {
  const auto server = Await(MetaServer::Start(options));
  if (server.ok()) Await((*server)->Stop());
  return std::string(server.status().message());
}

TEST_CASE("connection strings name their hosts, and never their passwords") {
  const Target target = Must(Target::Parse("postgresql://me:s%40cret@a:5433,[::1],b/fs"));
  CHECK(target.name() == "a:5433,[::1],b/fs");
  REQUIRE(target.hosts().size() == 3);
  CHECK(target.hosts()[2].at("password") == "s@cret");
  CHECK(target.hosts()[0].at("sslmode") == "require");
  CHECK_FALSE(target.hosts()[1].contains("sslmode"));
  CHECK(Must(Target::Parse("host=a sslmode=disable")).hosts()[0].at("sslmode") == "disable");
  for (const char* text : {"postgresql://me:s@cret@a/fs", "postgresql://me:12/cret@a/fs",
                           "postgresql://me:cret%zz@a/fs", "mysql://me:cret@a/fs", "cret", ""}) {
    const absl::Status status = Target::Parse(text).status();
    CHECK(absl::IsInvalidArgument(status));
    CHECK_THAT(status.ToString(), !Catch::Contains("cret"));
  }
}

TEST_CASE("concurrent transactions match a model, through broken connections") {
  // A crowd with no cache reads on all its connections at once.
  const auto [memory_bytes, crowd] =
      GENERATE(table<uint64_t, uint64_t>({{0, 20}, {32 * kMiB, 20}, {0, 150}}));
  const uint64_t seed = PickSeed();
  const std::string database = NewDatabase();
  Relay relay(database);
  Model model;
  int wrong = 0;
  const uint64_t conflicts = Counter::ValueOf("meta_conflicts_total");
  {
    Opened opened(relay.url(), {}, memory_bytes);
    std::vector<Task<absl::Status>> workers;
    for (uint64_t i = 0; i < crowd; ++i) {
      workers.push_back(
          RandomTransactions(opened.names(), seed + 1000 * i, 2000 / crowd, model, wrong));
    }
    Pending all(AllOf(std::move(workers)));
    for (int i = 0; i < 6; ++i) {
      Await(Sleep(60ms));
      relay.Set(i % 2 == 0 ? Relay::Fault::kLoseAnswers : Relay::Fault::kLoseRequests);
      AwaitCondition([&, before = relay.losses()] { return relay.losses() > before; });
      relay.Set(Relay::Fault::kNone);
    }
    Must(all.Get());
    CHECK(ContentsOf(opened.names()) == model);
  }
  CHECK(wrong == 0);
  CHECK(Counter::ValueOf("meta_conflicts_total") > conflicts);
  CHECK(ContentsOf(Opened(database).names()) == model);
}

TEST_CASE("a commit whose outcome is unknown takes effect once, and is not answered before") {
  const auto fault = GENERATE(Relay::Fault::kLoseAnswers, Relay::Fault::kLoseRequests);
  const std::string database = NewDatabase();
  Relay relay(database);
  Opened opened(relay.url());
  const auto stored = [&] {
    return Sql(database, "SELECT encode(value, 'escape') FROM redfs_records");
  };
  CHECK(Must(Await(meta::Transact(opened.names(), Increment))) == 1);

  relay.Set(fault);
  Pending second(meta::Transact(opened.names(), Increment));
  AwaitCondition([&] { return relay.losses() >= 3; });
  Pending third(meta::Transact(opened.names(), Increment));
  if (fault == Relay::Fault::kLoseRequests) CHECK(stored() == "1");
  CHECK_FALSE(second.done());
  relay.Set(Relay::Fault::kNone);
  CHECK(Must(second.Get()) == 2);
  CHECK(Must(third.Get()) == 3);
  CHECK(stored() == "3");
}

TEST_CASE("changes to one key share commits, and large values arrive whole") {
  Opened opened(NewDatabase(), {}, 0);
  const uint64_t commits = Counter::ValueOf("meta_syncs_total");
  std::vector<Pending<absl::StatusOr<int>>> increments;
  increments.reserve(1000);
  for (int i = 0; i < 1000; ++i) increments.emplace_back(meta::Transact(opened.names(), Increment));
  for (auto& increment : increments) Must(increment.Get());
  CHECK(Counter::ValueOf("meta_syncs_total") - commits <= 8);  // About one for each reader.

  const std::string large = RandomBytes(8 * kMiB, 1);
  Must(Await(meta::PutOnce(opened.names(), "large", large)));
  CHECK((ContentsOf(*opened.names().Snapshot()) == Model{{"count", "1000"}, {"large", large}}));
  CHECK(Errno(meta::PutOnce(opened.names(), RandomBytes(3000, 1), "")) == ENAMETOOLONG);
  CHECK(Must(Await(meta::Transact(opened.names(), Increment))) == 1001);
}

// Of a store whose only key is "k".
void ScanAtOnce(KvStore& store, int count) {
  std::vector<Pending<absl::StatusOr<std::vector<KeyValue>>>> scans;
  scans.reserve(count);
  for (int i = 0; i < count; ++i) scans.emplace_back(meta::ScanOnce(store, {"k", "l"}, 1));
  for (auto& scan : scans) CHECK(Must(scan.Get()).size() == 1);
}

TEST_CASE("a crowd of reads is spread over several sessions, and a few share one") {
  const std::string database = NewDatabase();
  Opened opened(database + "&application_name=crowd", {}, 0);
  const auto sessions_after = [&](int count) {
    ScanAtOnce(opened.names(), count);
    return std::stoi(
        Sql(database, "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'crowd'"));
  };
  Must(Await(meta::PutOnce(opened.names(), "k", "v")));
  const int before = sessions_after(1);
  CHECK(sessions_after(20) == before);
  CHECK(sessions_after(1000) == before + 3);
}

TEST_CASE("a crowd of reads makes do with one session if the database gives no more") {
  Relay relay(NewDatabase());
  Opened opened(relay.url(), {}, 0);
  Must(Await(meta::PutOnce(opened.names(), "k", "v")));
  relay.RefuseNewSessions();
  ScanAtOnce(opened.names(), 10'000);
}

TEST_CASE("a snapshot of several databases is of one moment, and stays") {
  Opened opened(NewDatabase(), {NewDatabase()});
  KvStore& files = *opened.all().files().front();
  Must(Await(meta::PutOnce(opened.names(), "count", "0")));
  Must(Await(meta::PutOnce(files, "count", "0")));
  bool stop = false;
  Pending counting(CountInTurn(opened.names(), files, stop));
  const auto count = [](KvStore& store) { return std::stoi(ContentsOf(store).at("count")); };
  for (int i = 0; i < 10; ++i) {
    const meta::Stores frozen = opened.all().Snapshot();
    const int first = count(frozen.names());
    AwaitCondition([&] { return count(files) > first + 2; });
    const int second = count(*frozen.files().front());
    CHECK((second == first || second == first - 1));
    CHECK(count(frozen.names()) == first);
  }
  stop = true;
  Must(counting.Get());
}

TEST_CASE("commits are synchronous whatever the connection string says") {
  const std::string database = NewDatabase();
  Opened opened(database + "%20-csynchronous_commit%3Doff");
  Sql(database,
      "ALTER TABLE redfs_records ADD how text DEFAULT current_setting('synchronous_commit')");
  Must(Await(meta::PutOnce(opened.names(), "k", "v")));
  CHECK(Sql(database, "SELECT how FROM redfs_records") == "on");
}

TEST_CASE("a write from a term that has been overtaken does nothing") {
  const std::string database = NewDatabase();
  Opened opened(NewDatabase(), {database});
  Sql(database, "UPDATE redfs_head SET term = term + 1");
  CHECK(absl::IsUnavailable(Await(meta::PutOnce(*opened.all().files().front(), "K", "v"))));
  CHECK(Sql(database, "SELECT count(*) FROM redfs_records") == "0");
  CHECK(absl::IsUnavailable(Await(meta::PutOnce(opened.names(), "k", "v"))));
}

TEST_CASE("files are spread over the databases, and a wrong one is refused untouched") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  for (uint64_t i = 1; i <= meta::keys::kInodesPerRun + 1; ++i) {
    const InodeId file = MakeFile(mount, kRootInode, std::to_string(i));
    if (i % meta::keys::kInodesPerRun == 1) Write(mount, file, WholeFile(i, 100));
  }
  Await(mount.Stop());
  rig.StopServer();
  const MetaOptions right = rig.options();
  for (const std::string& database : right.file_databases) {
    CHECK(Sql(database, "SELECT count(*) FROM redfs_records") == "7");  // With the run's mark.
  }
  const std::string old_copy = CopyDatabase(right.file_databases[0]);
  rig.StartServer();
  rig.StopServer();
  const std::string term = Sql(right.database, "SELECT term FROM redfs_head");
  const std::string empty = NewDatabase();
  const std::string& first = right.file_databases[0];
  const std::string& second = right.file_databases[1];
  const auto refusal = [&](const std::string& names, std::vector<std::string> files) {
    MetaOptions options = right;
    options.database = names;
    options.file_databases = std::move(files);
    return Refusal(options);
  };
  using Catch::Contains;
  CHECK_THAT(refusal(right.database, {second, first}), Contains("belongs in place 2"));
  CHECK_THAT(refusal(right.database, {first}), Contains("goes with 2 file databases"));
  CHECK_THAT(refusal(right.database, {first, first}), Contains("named twice"));
  CHECK_THAT(refusal(right.database, {first, empty}), Contains("is empty"));
  CHECK_THAT(refusal(right.database, {old_copy, second}), Contains("is an old copy"));
  CHECK_THAT(refusal(empty, {first, second}), Contains("holds files"));
  CHECK_THAT(refusal(empty, {}), Contains("has used one that was not"));
  CHECK_THAT(refusal(first, {}), Contains("is a file database"));
  CHECK_THAT(refusal("", {}), Contains("is in PostgreSQL"));
  const std::string foreign = CopyDatabase(second);
  Sql(foreign, "UPDATE redfs_head SET identity = 1");
  CHECK_THAT(refusal(right.database, {first, foreign}), Contains("is not one that"));
  Sql(foreign, "UPDATE redfs_head SET cluster = 1");
  CHECK_THAT(refusal(foreign, {}), Contains("belongs to cluster 0000000000000001"));
  Sql(foreign, "UPDATE redfs_head SET format = 2");
  CHECK_THAT(refusal(foreign, {}), Contains("run a newer RedFS"));

  CHECK(Sql(empty, "SELECT to_regclass('redfs_head') IS NULL") == "t");
  CHECK(Sql(right.database, "SELECT term FROM redfs_head") == term);
  rig.StartServer();
  CHECK(rig.Status().inodes == meta::keys::kInodesPerRun + 2);
}

TEST_CASE("a file database that has gone back within its term holds deletions") {
  Rig rig;
  wire::Heartbeat heartbeat;
  heartbeat.set_cluster(Raw(kCluster));
  heartbeat.set_node("node");
  heartbeat.set_address("127.0.0.1:1");
  heartbeat.set_witness("");
  const auto beat = [&] {
    RawPeer peer = rig.Connect();
    const auto reply = Must(peer.Call<wire::HeartbeatReply>(wire::NODE_HEARTBEAT, heartbeat));
    peer.Close();
    heartbeat.set_witness(reply.witness());
    return reply.witness();
  };
  const std::string at_copy = beat();
  const std::string files = rig.options().file_databases[0];
  const std::string old_copy = CopyDatabase(files);
  MetaClient& mount = rig.Mount();
  Write(mount, MakeFile(mount, kRootInode, "f"), WholeFile(1, 100));
  Await(mount.Stop());
  AwaitCondition([&] { return beat() != at_copy; });
  rig.StopServer();

  const bool gone_back = GENERATE(false, true);
  if (gone_back) OverwriteDatabase(files, old_copy);
  rig.StartServer();
  beat();
  const auto status =
      Must(rig.Connect().Call<wire::RecoveryStatus>(wire::META_RECOVERY_STATUS, wire::Empty()));
  CHECK(status.has_hold() == gone_back);
}

TEST_CASE("a change that waits for the database is not made once its caller has gone") {
  Rig rig;
  rig.options().term_lease = 1min;
  rig.Restart();
  const std::string& database = rig.options().database;
  MetaClient& mount = rig.Mount({.io_timeout = 2s});
  MakeFile(mount, kRootInode, "first");
  Sql(database, "ALTER TABLE redfs_records RENAME TO away");
  CHECK(Errno(mount.Create(kRootInode, "late", {.mode = S_IFREG, .delegate = true})) == EIO);
  Sql(database, "ALTER TABLE away RENAME TO redfs_records");
  // This takes the same slot, and so waits for the one before.
  AwaitCondition([&] { return Errno(mount.Create(kRootInode, "next", {.mode = S_IFREG})) != EIO; });
  CHECK(Errno(rig.Mount().Lookup(kRootInode, "late")) == ENOENT);
}

TEST_CASE("a standby answers layout fetches, and takes over when the active server stops") {
  Rig rig;
  Standby standby(rig.options());
  CHECK_FALSE(standby->active());
  MetaClient& mount = rig.Mount({.servers = {standby->address(), rig.options().listen}});
  const InodeId file = MakeFile(mount, kRootInode, "f");

  RawPeer peer = rig.Connect(nullptr, standby->address());
  CHECK(
      absl::IsUnavailable(peer.Call<wire::StatusReply>(wire::META_STATUS, wire::Empty()).status()));
  wire::LayoutRequest request;
  request.set_inode(Raw(file));
  for (uint64_t size = 1; size <= 20; ++size) {
    Write(mount, file, WholeFile(size, size));
    const auto content = Must(peer.Call<wire::Content>(wire::META_LAYOUT, request));
    CHECK(content.file().size() == size);
    CHECK(content.layout().groups(0).id().origin() == size);
  }
  request.set_inode(999);
  CHECK(ErrnoOf(peer.Call<wire::Content>(wire::META_LAYOUT, request).status()) == ESTALE);

  rig.StopServer();
  CHECK(Write(mount, file, WholeFile(30, 30)).size == 30);
  CHECK(standby->active());
  Await(mount.Stop());
}

TEST_CASE("some mounts fetch layouts from a standby, and go on without it") {
  Rig rig;
  std::optional<Standby> standby(rig.options());
  MetaClient& writer = rig.Mount();
  const InodeId file = MakeFile(writer, kRootInode, "f");
  Write(writer, file, WholeFile(1, 2 * kBlockBytes));
  const uint64_t before = Counter::ValueOf("meta_standby_layouts_total");
  std::vector<MetaClient*> readers;
  const auto fetch_all = [&](uint64_t group) {
    for (MetaClient* const reader : readers) {
      Stat(*reader, file);
      CHECK(Must(Await(reader->FetchLayout(file, 0, false))).extents.at(0).group.origin == group);
    }
  };
  AwaitCondition([&] {
    if (readers.size() < 40) {
      readers.push_back(&rig.Mount({.servers = {rig.options().listen, (*standby)->address()}}));
    }
    fetch_all(1);
    return Counter::ValueOf("meta_standby_layouts_total") > before;
  });
  Write(writer, file, WholeFile(2, 2 * kBlockBytes));
  fetch_all(2);
  standby.reset();
  fetch_all(2);
}

TEST_CASE("a server that is cut off from the database stops before a standby starts") {
  Rig rig;
  rig.StopServer();
  rig.options().term_lease = 1s;
  const MetaOptions direct = rig.options();
  Relay relay(direct.database);
  rig.options().database = relay.url();
  rig.StartServer();
  Standby standby(direct);
  MetaClient& mount = rig.Mount({.servers = {rig.options().listen, standby->address()}});
  const InodeId file = MakeFile(mount, kRootInode, "f");

  relay.Set(Relay::Fault::kLoseAnswers);
  Pending create(mount.Create(kRootInode, "g", {.mode = S_IFREG}));
  AwaitCondition([&] {
    const bool taken_over = standby->active();
    REQUIRE_FALSE((taken_over && rig.server().active()));
    return taken_over;
  });
  Must(create.Get());
  CHECK(Write(mount, file, WholeFile(1, 100)).size == 100);
  CHECK(ListAll(mount, kRootInode).size() == 2);
  Await(mount.Stop());
  rig.StopServer();
}

TEST_CASE("a server that no call reaches makes way for a standby that calls do reach") {
  Rig rig;
  rig.options().term_lease = 2s;
  rig.Restart();
  Standby standby(rig.options());
  MetaClient& mount = rig.Mount({.servers = {standby->address()}});
  CHECK_FALSE(rig.server().active());
  MakeFile(mount, kRootInode, "f");
  Await(mount.Stop());
}

TEST_CASE("when the database loses acknowledged commits, mounts get errors and not old bytes") {
  Rig rig;
  MetaClient& mount = rig.Mount({.io_timeout = 2s});
  const std::string old_copy = CopyDatabase(rig.options().database);
  MakeFile(mount, kRootInode, "lost");
  const uint64_t terms = Counter::ValueOf("meta_terms_total");
  OverwriteDatabase(rig.options().database, old_copy);
  AwaitCondition([&] { return Counter::ValueOf("meta_terms_total") > terms; });
  const absl::Status status = Await(mount.Create(kRootInode, "f", {.mode = S_IFREG})).status();
  CHECK_THAT(status.ToString(), Catch::Contains("has been replaced"));
  CHECK(rig.Status().inodes == 1);
}

}  // namespace
}  // namespace redfs::testing
