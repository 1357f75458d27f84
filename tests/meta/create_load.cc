// Has many simulated mounts create files for a while, and prints how many they made a second.
// Each has its own lease, connection and cache, and makes one call at a time, as a kernel does.
#include <sys/stat.h>

#include <cstdio>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/random.h"
#include "base/sync.h"
#include "cli/config.h"
#include "meta_client/meta_client.h"

namespace redfs {
namespace {

struct Load {
  std::string cluster;
  uint32_t mounts = 0;
  double seconds = 0;
  bool shared = false;
  bool checked = false;  // Stat the directory and look the name up first, as open(O_CREAT) does.
};

using Mounts = std::vector<std::unique_ptr<MetaClient>>;

std::string UniqueName() { return fmt::format("{:016x}", RandomId()); }

Task<absl::StatusOr<InodeId>> NewDirectory(MetaClient& mount) {
  const NewInode directory{.mode = S_IFDIR | 0755};
  const std::string name = UniqueName();
  CO_ASSIGN_OR_RETURN(const InodeView view, co_await mount.Create(kRootInode, name, directory));
  co_return view.attributes.inode;
}

Task<absl::Status> CreateUntil(MetaClient& mount, InodeId directory, bool checked, Instant end,
                               uint64_t& count) {
  const NewInode file{.mode = S_IFREG | 0644, .delegate = true};
  const std::string prefix = UniqueName();
  while (Clock::now() < end) {
    const std::string name = fmt::format("{}.{}", prefix, count);
    if (checked) {
      CO_RETURN_IF_ERROR((co_await mount.GetAttributes(directory)).status());
      const absl::Status found = (co_await mount.Lookup(directory, name)).status();
      if (ErrnoOf(found) != ENOENT) CO_RETURN_IF_ERROR(found);
    }
    CO_RETURN_IF_ERROR((co_await mount.Create(directory, name, file)).status());
    ++count;
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<double>> Measure(const Load& load, Mounts& mounts) {
  CO_ASSIGN_OR_RETURN(const ClusterConfig config, ResolveCluster(load.cluster, ""));
  CO_ASSIGN_OR_RETURN(const TransportOptions transport, config.LoadTransport());
  const MetaClientOptions options{.servers = config.metadata_servers};
  std::vector<InodeId> directories;
  while (mounts.size() < load.mounts) {
    CO_ASSIGN_OR_RETURN(auto mount, co_await MetaClient::Start(options, transport));
    mounts.push_back(std::move(mount));
    if (load.shared && !directories.empty()) continue;
    CO_ASSIGN_OR_RETURN(const InodeId directory, co_await NewDirectory(*mounts.back()));
    directories.push_back(directory);
  }

  using Seconds = std::chrono::duration<double>;
  const Instant start = Clock::now();
  const Instant end = start + std::chrono::duration_cast<Duration>(Seconds(load.seconds));
  uint64_t count = 0;
  std::vector<Task<absl::Status>> workers;
  workers.reserve(mounts.size());
  for (size_t i = 0; i < mounts.size(); ++i) {
    workers.push_back(
        CreateUntil(*mounts[i], directories[i % directories.size()], load.checked, end, count));
  }
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(workers)));
  co_return static_cast<double>(count) / Seconds(Clock::now() - start).count();
}

absl::Status Run(const Load& load) {
  ASSIGN_OR_RETURN(const auto loop, Loop::Create());
  Mounts mounts;
  const absl::StatusOr<double> rate = loop->Run(Measure(load, mounts));
  for (const auto& mount : mounts) loop->Run(mount->Stop());
  if (rate.ok()) fmt::print("{:.1f}\n", *rate);
  return rate.status();
}

}  // namespace
}  // namespace redfs

int main(int argc, char** argv) {
  redfs::Load load;
  const std::string_view where = argc == 6 ? argv[4] : "";
  const std::string_view calls = argc == 6 ? argv[5] : "";
  if ((where != "shared" && where != "separate") || (calls != "bare" && calls != "checked") ||
      !absl::SimpleAtoi(argv[2], &load.mounts) || !absl::SimpleAtod(argv[3], &load.seconds)) {
    std::fputs("usage: create_load CLUSTER MOUNTS SECONDS shared|separate bare|checked\n", stderr);
    return 2;
  }
  load.cluster = argv[1];
  load.shared = where == "shared";
  load.checked = calls == "checked";
  const absl::Status status = redfs::Run(load);
  if (!status.ok()) std::fprintf(stderr, "create_load: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
