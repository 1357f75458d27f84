#include "store_client/shard_list.h"

#include "proto/shard_list.pb.h"

namespace redfs {

Task<absl::StatusOr<std::vector<ListedShard>>> ShardLister::Next(Connection& node, uint32_t limit) {
  wire::ListShardsRequest request;
  request.set_device(Raw(device_));
  request.set_from_origin(from_.origin);
  request.set_from_serial(from_.serial);
  request.set_limit(limit);
  auto call = node.Call(wire::STORE_LIST, request.SerializeAsString(), nullptr);
  CO_ASSIGN_OR_RETURN(const std::string answer, co_await call);
  CO_ASSIGN_OR_RETURN(const auto reply, ParseMessage<wire::ListShardsReply>(answer));
  std::vector<ListedShard> page;
  for (const wire::ListedShard& shard : reply.shards()) {
    page.push_back({{shard.origin(), shard.serial()},
                    InodeId{shard.inode()},
                    MountId{shard.writer()},
                    shard.length()});
  }
  if (!page.empty()) from_ = {page.back().id.origin, page.back().id.serial + 1};
  co_return page;
}

}  // namespace redfs
