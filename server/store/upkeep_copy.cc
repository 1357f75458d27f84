#include "server/store/upkeep_copy.h"

#include <algorithm>
#include <map>

#include "ec/group_reader.h"
#include "ec/stream_writer.h"
#include "proto/meta_wire.h"

namespace redfs::store {
namespace {

constexpr uint64_t kCopyPieceBytes = 1 * kMiB;
constexpr size_t kMaxReadsInFlight = 256;

// Reading runs this far ahead of what is durable. It is more than any stripe, so no redo is made.
constexpr uint64_t kWindowBytes = 4 * kMiB;

// Nobody waits for a move, so it is better tried again later.
constexpr Duration kStallLimit = std::chrono::seconds(10);

class Copier {
 public:
  Copier(UpkeepTools tools, WriterTag tag, std::vector<redfs::Extent> sources,
         std::map<GroupId, Group> groups)
      : tools_(tools),
        sources_(std::move(sources)),
        groups_(std::move(groups)),
        stream_(tools.store, tools.pool, std::move(tag), kStallLimit) {}

  Task<wire::CopyReply> Run() {
    wire::CopyReply reply;
    const absl::Status status = co_await CopyAll();
    if (status.ok()) {
      *reply.mutable_extents() = ToWire(Targets());
    } else {
      reply.set_failure(status.ToString());
    }
    co_await stream_.Stop();
    const StreamWriter::Changes changes = stream_.TakeChanges(UINT64_MAX);
    for (const Group& group : changes.groups) *reply.add_groups() = ToWire(group);
    for (const ShardLocation& shard : changes.garbage) *reply.add_garbage() = ToWire(shard);
    co_return reply;
  }

 private:
  Task<absl::Status> CopyAll() {
    uint64_t total = 0;
    for (const redfs::Extent& source : sources_) total += source.length;
    while (stream_.length() < total) {
      const uint64_t size = std::min(kCopyPieceBytes, total - stream_.length());
      Buffer piece = co_await tools_.pool.Acquire(size, MemoryLevel::kRequest);
      CO_RETURN_IF_ERROR(co_await ReadNext(piece.span()));
      stream_.Append(std::move(piece));
      const uint64_t awaited = stream_.length() - std::min(stream_.length(), kWindowBytes);
      CO_RETURN_IF_ERROR(co_await stream_.Sync(awaited));
    }
    stream_.Finish();
    co_return co_await stream_.Sync(total);
  }

  Task<absl::Status> ReadNext(std::span<char> memory) {
    while (!memory.empty()) {
      std::vector<Task<absl::Status>> reads;
      while (!memory.empty() && reads.size() < kMaxReadsInFlight) {
        const redfs::Extent& source = sources_[next_];
        const uint64_t size = std::min<uint64_t>(memory.size(), source.length - done_);
        reads.push_back(ReadGroup(tools_.store, tools_.pool, groups_.at(source.group),
                                  source.position + done_, memory.first(size)));
        memory = memory.subspan(size);
        done_ = (done_ + size) % source.length;
        if (done_ == 0) ++next_;
      }
      CO_RETURN_IF_ERROR(co_await AllOf(std::move(reads)));
    }
    co_return absl::OkStatus();
  }

  std::vector<redfs::Extent> Targets() const {
    std::vector<redfs::Extent> in_groups;
    uint64_t position = 0;
    for (const redfs::Extent& source : sources_) {
      stream_.Resolve({source.offset, source.length, {}, position}, in_groups);
      position += source.length;
    }
    ExtentMap merged;
    for (const redfs::Extent& extent : in_groups) merged.Insert(extent);
    return merged.All();
  }

  const UpkeepTools tools_;
  const std::vector<redfs::Extent> sources_;
  const std::map<GroupId, Group> groups_;
  size_t next_ = 0;    // The source that is being read.
  uint64_t done_ = 0;  // Of that one.
  StreamWriter stream_;
};

}  // namespace

Task<absl::StatusOr<wire::CopyReply>> CopyExtents(UpkeepTools tools,
                                                  const wire::CopyRequest& request) {
  CO_ASSIGN_OR_RETURN(std::vector<redfs::Extent> sources, FromWire(request.extents()));
  std::map<GroupId, Group> groups;
  for (const wire::Group& message : request.groups()) {
    CO_ASSIGN_OR_RETURN(const Group group, FromWire(message));
    groups.emplace(group.id, group);
  }
  for (const redfs::Extent& source : sources) {
    if (!groups.contains(source.group)) {
      co_return absl::InvalidArgumentError("an extent to copy names a group that is not described");
    }
  }
  WriterTag tag{InodeId{request.inode()}, MountId{request.writer()}, FromWire(request.policy())};
  CO_RETURN_IF_ERROR(tag.policy.Validate());
  Copier copier(tools, std::move(tag), std::move(sources), std::move(groups));
  co_return co_await copier.Run();
}

}  // namespace redfs::store
