#include "recovery/moved_shards.h"

#include <algorithm>
#include <map>

#include "server/meta/file_change.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"

namespace redfs::recovery {
namespace {

namespace keys = meta::keys;

constexpr int kRepointers = 64;  // They share syncs.

// The shards of `length` or more bytes that were born as `home`, or that replace it.
absl::StatusOr<std::vector<ShardLocation>> Descendants(ShardCensus& census, InodeId inode,
                                                       ShardId home, uint64_t length) {
  ASSIGN_OR_RETURN(auto shards, census.Find(inode, home.serial, home.origin));
  ASSIGN_OR_RETURN(const auto rebuilt, census.Find(inode, RebuiltId(home).serial, std::nullopt));
  shards.insert(shards.end(), rebuilt.begin(), rebuilt.end());
  std::vector<ShardLocation> usable;
  for (const CountedShard& shard : shards) {
    if (!shard.queued && shard.held->length >= length) usable.push_back(shard.location);
  }
  return usable;
}

absl::StatusOr<uint64_t> FindColumns(ShardCensus& census, InodeId inode, Group& group) {
  uint64_t found = 0;
  for (uint32_t column = 0; column < group.geometry.width(); ++column) {
    if (group.ColumnBytes(column) == 0) continue;
    const ShardId home{group.id.origin, group.id.serial + column};
    ASSIGN_OR_RETURN(const auto usable,
                     Descendants(census, inode, home, group.ColumnBytes(column)));
    if (usable.empty() || std::ranges::count(usable, group.Column(column)) > 0) continue;
    group.devices[column] = usable.front().device;
    group.rebuilt[column] = usable.front().shard;
    ++found;
  }
  return found;
}

// Replicas share an id and are replaced together, so the id with the most of them is taken.
absl::StatusOr<uint64_t> FindRedo(ShardCensus& census, InodeId inode, Group& group) {
  if (!group.redo) return 0;
  Redo& redo = *group.redo;
  const bool is_first = redo.shard.origin == group.id.origin;
  const ShardId home = is_first ? redo.shard : ShardId{0, redo.shard.serial};
  ASSIGN_OR_RETURN(const auto usable, Descendants(census, inode, home, group.tail_bytes()));
  std::map<ShardId, std::vector<DeviceId>> holders;
  for (const ShardLocation& replica : usable) holders[replica.shard].push_back(replica.device);
  Redo best{redo.shard, holders[redo.shard]};
  for (const auto& [id, devices] : holders) {
    if (devices.size() > best.replicas.size()) best = {id, devices};
  }
  if (best.shard == redo.shard) return 0;
  const uint64_t found = best.replicas.size();
  for (const DeviceId device : redo.replicas) {  // These count as lost, and repair replaces them.
    if (std::ranges::count(best.replicas, device) == 0) best.replicas.push_back(device);
  }
  best.replicas.resize(redo.replicas.size());
  redo = std::move(best);
  return found;
}

class Finder {
 public:
  explicit Finder(meta::Stores& stores) : stores_(stores) {}

  Task<absl::StatusOr<uint64_t>> Run(NodeDirectory& nodes) {
    CO_RETURN_IF_ERROR(co_await TakeCensus(nodes));
    CO_RETURN_IF_ERROR(census_.Sort());
    CO_RETURN_IF_ERROR(census_.ForEach([this](const CountedShard& shard) {
      if (shard.lacking()) lacking_.Add(*shard.named_by);
    }));
    CO_RETURN_IF_ERROR(lacking_.Sort());
    std::vector<Task<absl::Status>> workers;
    for (int i = 0; i < kRepointers; ++i) workers.push_back(Work());
    CO_RETURN_IF_ERROR(co_await AllOf(std::move(workers)));
    co_return found_;
  }

 private:
  Task<absl::Status> TakeCensus(NodeDirectory& nodes) {
    const std::function<void(const meta::KeyValue&)> add_group = [this](const auto& pair) {
      const std::optional<InodeId> inode = keys::InodeOf(pair.key);
      if (!inode || !Contains(keys::GroupsOf(*inode), pair.key)) return;
      if (const auto stored = ParseGroup(pair.value)) census_.AddGroup(*inode, stored->group);
    };
    const std::function<void(const meta::KeyValue&)> add_queued = [this](const auto& pair) {
      census_.AddQueued(keys::LocationOfDeadShard(pair.key));
    };
    const meta::KeyRange files = keys::AllFiles();
    const meta::KeyRange queue = keys::AllDeadShards();
    for (meta::KvStore* store : stores_.files()) {
      CO_RETURN_IF_ERROR(co_await ForEachPair(*store, files, add_group));
      CO_RETURN_IF_ERROR(co_await ForEachPair(*store, queue, add_queued));
    }
    co_await nodes.Refresh();
    const std::vector<DeviceInfo> devices = nodes.map().devices;
    for (const DeviceInfo& device : devices) {
      // A node that has died since is like one that was never heard.
      (co_await census_.AddDevice(nodes, device.id)).IgnoreError();
    }
    co_return absl::OkStatus();
  }

  Task<absl::Status> Work() {
    while (next_ < lacking_.size()) {
      const FileGroup wanted = lacking_[next_];
      while (next_ < lacking_.size() && lacking_[next_] == wanted) ++next_;
      meta::KvStore& store = stores_.FilesOf(wanted.inode);
      CO_ASSIGN_OR_RETURN(const uint64_t found, co_await Transact(store, Repoint, *this, wanted));
      found_ += found;
    }
    co_return lacking_.status();
  }

  static Task<absl::StatusOr<uint64_t>> Repoint(meta::Transaction& transaction, Finder& finder,
                                                const FileGroup& wanted) {
    auto file = co_await ReadFile(transaction, wanted.inode);
    if (ErrnoOf(file.status()) == ESTALE) co_return 0;  // It was being deleted.
    CO_RETURN_IF_ERROR(file.status());
    meta::DeviceSet freed;
    meta::FileChange change(transaction, wanted.inode, *std::move(file), freed);
    CO_ASSIGN_OR_RETURN(auto* const opened, co_await change.OpenGroup(wanted.group));
    if (!opened->group) co_return 0;
    CO_ASSIGN_OR_RETURN(const uint64_t found,
                        PointAtMovedShards(finder.census_, wanted.inode, *opened->group));
    if (found > 0) CO_RETURN_IF_ERROR((co_await change.Finish()).status());
    co_return found;
  }

  meta::Stores& stores_;
  ShardCensus census_;
  SortedList<FileGroup> lacking_;
  uint64_t next_ = 0;
  uint64_t found_ = 0;
};

}  // namespace

absl::StatusOr<uint64_t> PointAtMovedShards(ShardCensus& census, InodeId inode, Group& group) {
  ASSIGN_OR_RETURN(const uint64_t columns, FindColumns(census, inode, group));
  ASSIGN_OR_RETURN(const uint64_t replicas, FindRedo(census, inode, group));
  return columns + replicas;
}

Task<absl::StatusOr<uint64_t>> FindMovedShards(meta::Stores& stores, NodeDirectory& nodes) {
  Finder finder(stores);
  co_return co_await finder.Run(nodes);
}

}  // namespace redfs::recovery
