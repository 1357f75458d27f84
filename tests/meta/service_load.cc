// Many simulated mounts that call a metadata server whose store bulk_fill has filled. Each has its
// own connection and lease, caches nothing, and makes one call at a time.
//
// For each line "lookup|layout|create SECONDS" of its input, it prints how many calls were answered
// and in how many seconds. Every answer is checked.
#include <sys/stat.h>

#include <cstdio>
#include <iostream>
#include <random>

#include "absl/strings/numbers.h"
#include "base/random.h"
#include "base/sync.h"
#include "base/threads.h"
#include "cli/config.h"
#include "cli/process.h"
#include "proto/meta_wire.h"
#include "tests/meta/made_up_files.h"

namespace redfs::testing {
namespace {

constexpr size_t kAttachingAtOnce = 50;
constexpr int kRightsPerReturn = 64;
constexpr Duration kRenewalPeriod = std::chrono::milliseconds(2500);

absl::Status Expect(bool right) {
  return right ? absl::OkStatus() : absl::InternalError("the server gave a wrong answer");
}

class SimulatedMount final : public Service {
 public:
  SimulatedMount(const MadeUpFiles& tree, uint64_t directory)
      : tree_(tree), directory_(MadeUpFiles::Directory(directory)) {}

  Task<absl::Status> Attach(Transport& transport, Address server, TaskScope& renewals) {
    CO_ASSIGN_OR_RETURN(connection_, co_await transport.Connect(server, this));
    wire::AttachRequest request;
    request.set_mount(id_);
    request.set_is_new(true);
    request.set_attempt(1);
    request.set_io_timeout_ms(600'000);
    CO_RETURN_IF_ERROR((co_await Call<wire::AttachReply>(wire::META_ATTACH, request)).status());
    renewals.Spawn(Renew(renewals));
    co_return absl::OkStatus();
  }

  Task<> Renew(TaskScope& scope) {
    const wire::Empty nothing;
    // A failure shows in the calls that are measured.
    while (co_await scope.Sleep(kRenewalPeriod)) {
      (co_await Call<wire::RenewReply>(wire::META_RENEW, nothing)).IgnoreError();
    }
  }

  Task<absl::Status> Work(std::string kind, Instant end, uint64_t& calls) {
    while (Clock::now() < end) {
      Task<absl::Status> call = kind == "lookup"   ? Lookup()
                                : kind == "layout" ? Layout()
                                                   : Create();
      CO_RETURN_IF_ERROR(co_await call);
      ++calls;
      if (held_.inodes_size() < kRightsPerReturn) continue;
      const wire::ReturnRequest request = std::exchange(held_, {});
      CO_RETURN_IF_ERROR((co_await Call<wire::Empty>(wire::META_RETURN, request)).status());
    }
    co_return absl::OkStatus();
  }

 private:
  Task<absl::StatusOr<Reply>> Handle(Request /*recall*/) override { co_return Reply(); }

  template <typename Response>
  Task<absl::StatusOr<Response>> Call(MethodId method,
                                      const google::protobuf::MessageLite& request) {
    CO_ASSIGN_OR_RETURN(const std::string reply,
                        co_await connection_->Call(method, request.SerializeAsString(), nullptr));
    co_return ParseMessage<Response>(reply);
  }

  Task<absl::Status> Lookup() {
    const uint64_t file = random_() % tree_.files();
    wire::LookupRequest request;
    request.set_directory(Raw(MadeUpFiles::Directory(file / MadeUpFiles::kFilesPerDirectory)));
    request.set_name(MadeUpFiles::NameOf(file));
    CO_ASSIGN_OR_RETURN(const auto reply,
                        co_await Call<wire::LookupReply>(wire::META_LOOKUP, request));
    held_.add_inodes(reply.found().id());
    co_return Expect(reply.found().id() == Raw(tree_.File(file)) &&
                     reply.found().content().file().version() == 1);
  }

  Task<absl::Status> Layout() {
    wire::LayoutRequest request;
    request.set_inode(Raw(tree_.File(RoundDown(random_() % tree_.files(), tree_.layout_period))));
    CO_ASSIGN_OR_RETURN(const auto reply, co_await Call<wire::Content>(wire::META_LAYOUT, request));
    co_return Expect(reply.layout().groups_size() == 1);
  }

  Task<absl::Status> Create() {
    wire::ChangeRequest request;
    request.set_sequence(++changes_);
    wire::Create& create = *request.mutable_create();
    create.set_directory(Raw(directory_));
    create.set_name(fmt::format("{:x}.{}", id_, changes_));
    create.set_mode(S_IFREG | 0644);
    create.set_delegate(true);
    CO_ASSIGN_OR_RETURN(const auto reply,
                        co_await Call<wire::ChangeReply>(wire::META_CHANGE, request));
    held_.add_inodes(reply.subject());
    wire::Delegation& delegation = *held_.add_delegations();
    delegation.set_inode(reply.subject());
    delegation.set_epoch(Raw(kFirstEpoch));
    co_return Expect(reply.subject() >= Raw(tree_.File(tree_.files())));
  }

  const MadeUpFiles& tree_;
  const InodeId directory_;
  const uint64_t id_ = RandomId();
  std::mt19937_64 random_{id_};
  std::shared_ptr<Connection> connection_;
  wire::ReturnRequest held_;
  uint64_t changes_ = 0;
};

Task<absl::Status> Obey(std::deque<SimulatedMount>& mounts) {
  using Seconds = std::chrono::duration<double>;
  WorkerPool input("input", 1);
  std::string kind;
  double seconds = 0;
  const std::function<void()> read = [&] { std::cin >> kind >> seconds; };
  while (true) {
    co_await input.Run(read);
    if (!std::cin) co_return absl::OkStatus();
    const Instant start = Clock::now();
    const Instant end = start + std::chrono::duration_cast<Duration>(Seconds(seconds));
    uint64_t calls = 0;
    std::vector<Task<absl::Status>> work;
    work.reserve(mounts.size());
    for (SimulatedMount& mount : mounts) work.push_back(mount.Work(kind, end, calls));
    CO_RETURN_IF_ERROR(co_await AllOf(std::move(work)));
    std::cout << calls << ' ' << Seconds(Clock::now() - start).count() << '\n' << std::flush;
  }
}

Task<absl::Status> Run(std::string cluster, MadeUpFiles tree, uint64_t count) {
  CO_ASSIGN_OR_RETURN(const ClusterConfig config, ResolveCluster(cluster, ""));
  CO_ASSIGN_OR_RETURN(const TransportOptions options, config.LoadTransport());
  const std::unique_ptr<Transport> transport = Transport::Tcp(options, nullptr);
  std::deque<SimulatedMount> mounts;
  TaskScope renewals;
  absl::Status status;
  while (mounts.size() < count && status.ok()) {
    std::vector<Task<absl::Status>> attaching;
    while (mounts.size() < count && attaching.size() < kAttachingAtOnce) {
      SimulatedMount& mount = mounts.emplace_back(tree, mounts.size() * tree.directories / count);
      attaching.push_back(mount.Attach(*transport, config.metadata_servers.front(), renewals));
    }
    status = co_await AllOf(std::move(attaching));
  }
  if (status.ok()) status = co_await Obey(mounts);
  co_await renewals.Stop();
  co_await transport->Stop();
  co_return status;
}

}  // namespace
}  // namespace redfs::testing

int main(int argc, char** argv) {
  redfs::testing::MadeUpFiles tree;
  uint64_t mounts = 0;
  if (argc != 5 || !absl::SimpleAtoi(argv[2], &tree.directories) ||
      !absl::SimpleAtoi(argv[3], &tree.layout_period) || !absl::SimpleAtoi(argv[4], &mounts)) {
    std::fputs("usage: service_load CLUSTER DIRECTORIES LAYOUT_PERIOD MOUNTS\n", stderr);
    return 2;
  }
  redfs::PrepareToServe();
  const auto loop = redfs::Loop::Create();
  const absl::Status status =
      loop.ok() ? (*loop)->Run(redfs::testing::Run(argv[1], tree, mounts)) : loop.status();
  if (!status.ok()) std::fprintf(stderr, "service_load: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
