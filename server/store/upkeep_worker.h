// Does the work that the metadata server orders over a node's heartbeat connection.
#pragma once

#include <memory>

#include "base/buffer.h"
#include "rpc/transport.h"

namespace redfs {
class StoreClient;
}

namespace redfs::store {

inline constexpr uint64_t kUpkeepMemoryBytes = BufferPool::kMinBudgetBytes;

// What a job works with. It reaches every shard through `store`, the node's own too, whose calls
// are marked as background IO. From `pool` it takes its buffers at kRequest, all in one step, and
// leaves the levels above to ec/.
struct UpkeepTools {
  StoreClient& store;
  BufferPool& pool;
};

// Belongs to the heartbeat's loop. To add a job, write a function like those in Run().
class UpkeepWorker final : public Service {
 public:
  static absl::StatusOr<std::unique_ptr<UpkeepWorker>> Create(const TransportOptions& options);
  ~UpkeepWorker() override;

  Task<absl::StatusOr<Reply>> Handle(Request request) override;

  // Makes the jobs fail. Await it once the heartbeat's connection is closed, and before the
  // transport that made that connection is stopped.
  Task<> Stop();

 private:
  UpkeepWorker(const TransportOptions& options, std::unique_ptr<BufferPool> pool);

  const std::unique_ptr<BufferPool> pool_;
  std::shared_ptr<Connection> metadata_;  // That of the latest order; it brings the cluster map.
  const std::unique_ptr<StoreClient> store_;
};

}  // namespace redfs::store
