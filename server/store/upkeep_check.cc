#include "server/store/upkeep_check.h"

#include <algorithm>

#include "base/metrics.h"
#include "proto/meta_wire.h"
#include "store_client/store_client.h"

namespace redfs::store {
namespace {

Counter checked_bytes("upkeep_checked_bytes_total");

constexpr uint64_t kCheckPieceBytes = 1 * kMiB;
constexpr int kLanes = 4;

class Check {
 public:
  Check(UpkeepTools tools, const wire::CheckRequest& request) : tools_(tools), request_(request) {}

  // Takes pieces in order until none is left. Several of these run side by side.
  Task<absl::Status> RunLane() {
    while (range_ < request_.ranges_size()) {
      const int index = range_;
      const wire::ShardRange& range = request_.ranges(index);
      const uint64_t offset = range.offset() + done_;
      const uint64_t size = std::min(kCheckPieceBytes, range.length() - done_);
      done_ += size;
      if (done_ == range.length()) NextRange();
      if (size == 0) continue;

      const Buffer memory = co_await tools_.pool.Acquire(size, MemoryLevel::kRequest);
      ShardRead read;
      read.Add(offset, memory.span());
      const absl::Status status = co_await tools_.store.Read(FromWire(range.shard()), read);
      checked_bytes.Add(size);
      if (status.ok()) continue;
      if (!MeansDamage(status)) co_return status;
      if (std::ranges::count(reply_.damaged(), index) == 0) reply_.add_damaged(index);
      if (range_ == index) NextRange();
    }
    co_return absl::OkStatus();
  }

  const wire::CheckReply& reply() const { return reply_; }

 private:
  void NextRange() {
    ++range_;
    done_ = 0;
  }

  const UpkeepTools tools_;
  const wire::CheckRequest& request_;
  int range_ = 0;
  uint64_t done_ = 0;  // Of that range.
  wire::CheckReply reply_;
};

}  // namespace

Task<absl::StatusOr<wire::CheckReply>> CheckShards(UpkeepTools tools,
                                                   const wire::CheckRequest& request) {
  Check check(tools, request);
  std::vector<Task<absl::Status>> lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes.push_back(check.RunLane());
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(lanes)));
  co_return check.reply();
}

}  // namespace redfs::store
