#include "server/store/upkeep_worker.h"

#include "proto/meta_wire.h"
#include "proto/upkeep.pb.h"
#include "server/store/upkeep_check.h"
#include "server/store/upkeep_copy.h"
#include "server/store/upkeep_rebuild.h"
#include "store_client/store_client.h"

namespace redfs::store {
namespace {

Task<absl::StatusOr<ClusterMap>> FetchMap(std::shared_ptr<Connection> metadata) {
  if (!metadata) co_return absl::UnavailableError("the metadata server is out of reach");
  auto call = metadata->Call(wire::META_CLUSTER_MAP, std::string(), nullptr);
  CO_ASSIGN_OR_RETURN(const std::string answer, co_await call);
  CO_ASSIGN_OR_RETURN(const auto map, ParseMessage<wire::ClusterMap>(answer));
  co_return FromWire(map);
}

template <typename Answer, typename Message>
Task<absl::StatusOr<Reply>> RunJob(Task<absl::StatusOr<Answer>> (*job)(UpkeepTools, const Message&),
                                   UpkeepTools tools, std::string bytes) {
  CO_ASSIGN_OR_RETURN(const Message request, ParseMessage<Message>(bytes));
  CO_ASSIGN_OR_RETURN(const Answer answer, co_await job(tools, request));
  co_return Reply{answer.SerializeAsString()};
}

Task<absl::StatusOr<Reply>> Refuse(MethodId method) {
  co_return absl::UnimplementedError(
      fmt::format("this data node has no upkeep method {}; check the versions", method));
}

Task<absl::StatusOr<Reply>> Run(UpkeepTools tools, Request request) {
  switch (request.method) {
    case wire::UPKEEP_REBUILD:
      return RunJob(RebuildShards, tools, std::move(request.message));
    case wire::UPKEEP_CHECK:
      return RunJob(CheckShards, tools, std::move(request.message));
    case wire::UPKEEP_COPY:
      return RunJob(CopyExtents, tools, std::move(request.message));
    default:
      return Refuse(request.method);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<UpkeepWorker>> UpkeepWorker::Create(
    const TransportOptions& options) {
  ASSIGN_OR_RETURN(auto pool, BufferPool::Create(kUpkeepMemoryBytes));
  return std::unique_ptr<UpkeepWorker>(new UpkeepWorker(options, std::move(pool)));
}

UpkeepWorker::UpkeepWorker(const TransportOptions& options, std::unique_ptr<BufferPool> pool)
    : pool_(std::move(pool)),
      store_(std::make_unique<StoreClient>(options, [this] { return FetchMap(metadata_); })) {
  store_->MarkAsBackground();
}

UpkeepWorker::~UpkeepWorker() = default;

Task<absl::StatusOr<Reply>> UpkeepWorker::Handle(Request request) {
  metadata_ = request.connection;
  return Run({*store_, *pool_}, std::move(request));
}

Task<> UpkeepWorker::Stop() {
  co_await store_->Stop();
  metadata_.reset();
}

}  // namespace redfs::store
