#include "recovery/fsck.h"

#include <set>

#include "recovery/group_check.h"
#include "recovery/layout_check.h"
#include "recovery/meta_link.h"
#include "recovery/moved_shards.h"
#include "recovery/name_check.h"
#include "recovery/shard_census.h"
#include "server/meta/guard.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"

namespace redfs::recovery {
namespace {

namespace keys = meta::keys;

constexpr int kWorkers = 16;
constexpr Duration kMapWait = std::chrono::seconds(30);
constexpr size_t kStraysPerBatch = 4096;  // Of one file, whose groups are read once for them.

// A group that changes under this many checks in a row is being written or repaired.
constexpr int kAttempts = 4;

// A shard that the snapshot neither named nor had queued for deletion.
struct Stray {
  InodeId inode{};
  MountId writer{};
  ShardLocation location;
  uint64_t length = 0;

  friend auto operator<=>(const Stray&, const Stray&) = default;
};

class Checker {
 public:
  Checker(const FsckOptions& options, Transport& transport, MetaLink link)
      : options_(options),
        transport_(transport),
        link_(std::move(link)),
        store_(options.transport, [this] { return link_.Map(); }) {
    store_.MarkAsBackground();
  }

  Task<absl::StatusOr<FsckSummary>> Run(const std::function<void(const Problem&)>& report) {
    CO_RETURN_IF_ERROR(co_await ReadMetadata());
    CO_RETURN_IF_ERROR(co_await ListDevices());
    CO_RETURN_IF_ERROR(CompareShards());
    CO_RETURN_IF_ERROR(co_await InParallel(&Checker::CheckSuspects));
    CO_RETURN_IF_ERROR(co_await InParallel(&Checker::CheckStrays));
    CO_ASSIGN_OR_RETURN(const wire::RecoveryStatus status, co_await link_.Status());
    if (status.has_hold()) {
      findings_.Add(kNoInode, ProblemKind::kDeletionsHeld, meta::Describe(status.hold()));
    }
    CO_RETURN_IF_ERROR(layouts_.Check());
    CO_RETURN_IF_ERROR(names_.Check());
    CO_RETURN_IF_ERROR(Report(report));
    summary_.inodes = names_.inodes();
    co_return summary_;
  }

  Task<> Stop() { return store_.Stop(); }

 private:
  // The snapshot has a connection of its own, so that the server can drop it early.
  Task<absl::Status> ReadMetadata() {
    CO_ASSIGN_OR_RETURN(map_, co_await link_.Map());
    CO_ASSIGN_OR_RETURN(const MetaLink link,
                        co_await MetaLink::Connect(transport_, options_.metadata_servers));
    CO_ASSIGN_OR_RETURN(const meta::Stores snapshot, co_await link.OpenSnapshot());
    current_ = link_.Current(snapshot);
    CO_RETURN_IF_ERROR(co_await names_.Read(snapshot.names()));
    const std::function<void(const meta::KeyValue&)> add_queued = [this](const auto& pair) {
      if (pair.key.size() == keys::DeadShard({}).size()) {
        census_.AddQueued(keys::LocationOfDeadShard(pair.key));
      } else {
        findings_.Add(kNoInode, ProblemKind::kDamagedRecord, "a queued deletion is malformed");
      }
    };
    const meta::KeyRange queue = keys::AllDeadShards();
    for (meta::KvStore* store : snapshot.files()) {
      CO_RETURN_IF_ERROR(co_await layouts_.Read(*store));
      CO_RETURN_IF_ERROR(co_await ForEachPair(*store, queue, add_queued));
    }
    link.Close();
    co_return absl::OkStatus();
  }

  void AddGroup(InodeId inode, const Group& group, uint64_t live_bytes) {
    ++summary_.groups;
    summary_.dead_bytes += group.length - std::min(live_bytes, group.length);
    census_.AddGroup(inode, group);
    if (options_.read_data || SharedDomain(group, map_)) suspects_.Add({inode, group.id});
  }

  Task<absl::Status> ListDevices() {
    CO_ASSIGN_OR_RETURN(map_, co_await link_.Map());
    Backoff backoff(kMapWait);
    while (!co_await store_.nodes().Refresh()) {
      if (!co_await backoff.Pause()) co_return absl::UnavailableError("the cluster map is late");
    }
    std::set<std::string> nodes_down;
    std::vector<Task<absl::Status>> listings;
    for (const DeviceInfo& device : map_.devices) listings.push_back(List(device, nodes_down));
    co_return co_await AllOf(std::move(listings));
  }

  Task<absl::Status> List(const DeviceInfo& device, std::set<std::string>& nodes_down) {
    absl::Status status = absl::UnavailableError("it does not report to the metadata server");
    if (device.up) status = co_await census_.AddDevice(store_.nodes(), device.id);
    if (absl::IsUnavailable(status)) {
      if (!nodes_down.insert(device.node).second) co_return absl::OkStatus();
      findings_.Add(kNoInode, ProblemKind::kNodeDown,
                    fmt::format("{} at {}: {}", device.node, device.address, status));
    } else if (!device.failure.empty() || (!status.ok() && !absl::IsNotFound(status))) {
      findings_.Add(kNoInode, ProblemKind::kDeviceFailed,
                    fmt::format("device {} of {}: {}", ToString(device.id), device.node,
                                status.ok() ? device.failure : std::string(status.message())));
    }
    co_return absl::OkStatus();
  }

  absl::Status CompareShards() {
    RETURN_IF_ERROR(census_.Sort());
    RETURN_IF_ERROR(census_.ForEach([this](const CountedShard& shard) { Count(shard); }));
    RETURN_IF_ERROR(suspects_.Sort());
    return strays_.Sort();
  }

  void Count(const CountedShard& shard) {
    if (shard.lacking()) suspects_.Add(*shard.named_by);
    if (shard.queued && shard.needed_bytes > 0) {
      findings_.Add(shard.named_by->inode, ProblemKind::kDoomedShard,
                    fmt::format("shard {} is in use, but queued for deletion",
                                ToString(shard.location.shard)));
    }
    if (!shard.held) return;
    if (shard.named_by) {
      summary_.named.Add(shard.held->length);
    } else if (shard.queued) {
      summary_.deleting.Add(shard.held->length);
    } else if (shard.location.shard.origin == kBackupOrigin) {
      summary_.backups.Add(shard.held->length);
    } else {
      strays_.Add({shard.held->inode, shard.held->writer, shard.location, shard.held->length});
    }
  }

  // The workers share `next_`, an index into their list.
  Task<absl::Status> InParallel(Task<absl::Status> (Checker::*work)()) {
    next_ = 0;
    std::vector<Task<absl::Status>> workers;
    for (int i = 0; i < kWorkers; ++i) workers.push_back((this->*work)());
    return AllOf(std::move(workers));
  }

  Task<absl::Status> CheckSuspects() {
    while (next_ < suspects_.size()) {
      const FileGroup suspect = suspects_[next_];
      while (next_ < suspects_.size() && suspects_[next_] == suspect) ++next_;
      CO_RETURN_IF_ERROR(co_await CheckSuspect(suspect));
    }
    co_return suspects_.status();
  }

  Task<absl::Status> CheckSuspect(FileGroup suspect) {
    CO_ASSIGN_OR_RETURN(std::optional<Group> group, co_await ReadGroup(suspect));
    for (int attempt = 0; group && attempt < kAttempts; ++attempt) {
      const GroupVerdict verdict = co_await CheckGroup(store_, *group, options_.read_data);
      if (attempt == 0) summary_.verified_bytes += verdict.verified_bytes;
      if (verdict.faults.empty()) break;
      const std::vector<ShardLocation> checked = group->Shards();
      CO_ASSIGN_OR_RETURN(group, co_await ReadGroup(suspect));
      if (!group || group->Shards() != checked) continue;
      for (const GroupFault& fault : verdict.faults) {
        findings_.Add(suspect.inode, fault.kind, fault.detail);
      }
      CO_ASSIGN_OR_RETURN(const uint64_t moved, PointAtMovedShards(census_, suspect.inode, *group));
      summary_.moved_shards += moved;
      break;
    }
    co_return absl::OkStatus();
  }

  // Nothing if it has gone, or holds nothing that could be lost.
  Task<absl::StatusOr<std::optional<Group>>> ReadGroup(FileGroup wanted) {
    const meta::KeyRange range = keys::Only(keys::Group(wanted.inode, wanted.group));
    CO_ASSIGN_OR_RETURN(const auto found,
                        co_await ScanOnce(current_->FilesOf(wanted.inode), range, 1));
    std::optional<Group> group;
    const auto stored = found.empty() ? std::nullopt : ParseGroup(found.front().value);
    if (stored && stored->live_bytes > 0) group = stored->group;
    co_return group;
  }

  Task<absl::Status> CheckStrays() {
    while (next_ < strays_.size()) {
      const Stray first = strays_[next_];
      std::map<ShardLocation, uint64_t> batch;
      for (; next_ < strays_.size() && batch.size() < kStraysPerBatch; ++next_) {
        const Stray stray = strays_[next_];
        if (stray.inode != first.inode || stray.writer != first.writer) break;
        batch[stray.location] = stray.length;
      }
      CO_RETURN_IF_ERROR(co_await CheckStraysOf(first.inode, first.writer, batch));
    }
    co_return strays_.status();
  }

  // A shard is uncommitted, then named, then queued and then gone. Asking in that order misses
  // none.
  Task<absl::Status> CheckStraysOf(InodeId inode, MountId writer,
                                   std::map<ShardLocation, uint64_t>& lengths) {
    CO_ASSIGN_OR_RETURN(const bool live, co_await link_.IsLiveWriter(writer));
    const std::function<void(const meta::KeyValue&)> strike_off = [&](const auto& pair) {
      const std::optional<StoredGroup> stored = ParseGroup(pair.value);
      if (!stored) return;
      for (const ShardLocation& location : stored->group.Shards()) {
        if (const auto named = lengths.extract(location)) summary_.named.Add(named.mapped());
      }
    };
    const meta::KeyRange groups = keys::GroupsOf(inode);
    CO_RETURN_IF_ERROR(co_await ForEachPair(current_->FilesOf(inode), groups, strike_off));
    for (const auto& stray : lengths) {
      CO_ASSIGN_OR_RETURN(const bool queued, co_await IsQueued(stray.first));
      const auto length = co_await LengthOf(store_.nodes(), stray.first);
      if (length.ok() && !*length) continue;
      ShardCount& count = queued ? summary_.deleting
                          : live ? summary_.uncommitted
                                 : summary_.orphans;
      count.Add(stray.second);
    }
    co_return absl::OkStatus();
  }

  Task<absl::StatusOr<bool>> IsQueued(ShardLocation location) {
    const meta::KeyRange range = keys::Only(keys::DeadShard(location));
    for (meta::KvStore* store : current_->files()) {
      CO_ASSIGN_OR_RETURN(const auto found, co_await ScanOnce(*store, range, 1));
      if (!found.empty()) co_return true;
    }
    co_return false;
  }

  // An inode's problems come together, and damage comes first.
  absl::Status Report(const std::function<void(const Problem&)>& report) {
    InodeId inode = kNoInode;
    std::string path;
    return findings_.Drain([&](Problem problem) -> absl::Status {
      if (std::exchange(inode, problem.inode) != problem.inode) {
        ASSIGN_OR_RETURN(path, names_.PathOf(inode));
        ++(OnlyDegrades(problem.kind) ? summary_.degraded_files : summary_.damaged_files);
      }
      problem.path = path;
      ++summary_.problems[problem.kind];
      report(problem);
      return absl::OkStatus();
    });
  }

  const FsckOptions& options_;
  Transport& transport_;
  const MetaLink link_;
  StoreClient store_;
  std::optional<meta::Stores> current_;
  ClusterMap map_;

  Findings findings_;
  NameCheck names_{findings_};
  LayoutCheck layouts_{findings_,
                       {.on_file = [this](InodeId inode) { names_.NoteLayout(inode); },
                        .on_group = std::bind_front(&Checker::AddGroup, this)}};
  ShardCensus census_;
  SortedList<FileGroup> suspects_;
  SortedList<Stray> strays_;
  uint64_t next_ = 0;
  FsckSummary summary_;
};

Task<absl::StatusOr<FsckSummary>> ConnectAndCheck(
    const FsckOptions& options, Transport& transport,
    const std::function<void(const Problem&)>& report) {
  CO_ASSIGN_OR_RETURN(MetaLink link,
                      co_await MetaLink::Connect(transport, options.metadata_servers));
  Checker checker(options, transport, std::move(link));
  absl::StatusOr<FsckSummary> summary = co_await checker.Run(report);
  co_await checker.Stop();
  co_return summary;
}

}  // namespace

Task<absl::StatusOr<FsckSummary>> Fsck(FsckOptions options,
                                       std::function<void(const Problem&)> report) {
  const std::unique_ptr<Transport> transport = Transport::Tcp(options.transport, nullptr);
  absl::StatusOr<FsckSummary> summary = co_await ConnectAndCheck(options, *transport, report);
  co_await transport->Stop();
  co_return summary;
}

}  // namespace redfs::recovery
