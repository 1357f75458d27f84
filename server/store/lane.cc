#include "server/store/lane.h"

#include <algorithm>

#include "base/metrics.h"
#include "proto/shard_list.pb.h"
#include "proto/store.pb.h"

namespace redfs::store {
namespace {

Histogram append_latency("store_append_seconds");
Histogram read_latency("store_read_seconds");

Task<absl::StatusOr<Reply>> RefuseMethod(MethodId method) {
  co_return absl::UnimplementedError(fmt::format(
      "this is a data node, which has no method {}; check the address and the versions", method));
}

}  // namespace

absl::Status Lane::Listen(const Address& address) {
  transport_ = Transport::Create(node_.options.transport, pool_.get());
  ASSIGN_OR_RETURN(address_, transport_->Listen(address, *this));
  return absl::OkStatus();
}

Task<> Lane::Stop() {
  if (transport_) co_await transport_->Stop();
  transport_.reset();
}

Task<absl::StatusOr<Reply>> Lane::Handle(Request request) {
  if (request.method == wire::STORE_APPEND) return Append(std::move(request));
  if (request.method == wire::STORE_READ) return Read(std::move(request.message));
  if (request.method == wire::STORE_LIST) return List(std::move(request.message));
  return RefuseMethod(request.method);
}

Task<absl::StatusOr<Reply>> Lane::Append(Request request) {
  const Histogram::Timer timer(append_latency);
  CO_ASSIGN_OR_RETURN(const auto call, ParseMessage<wire::AppendRequest>(request.message));
  CO_ASSIGN_OR_RETURN(const HostedDevice* const device, Find(DeviceId{call.device()}));
  if (node_.fenced.Contains(MountId{call.writer()})) {
    co_return absl::PermissionDeniedError("this mount has lost its lease, and may not write");
  }
  if (!call.background()) node_.foreground.Add(request.payload.size());
  Task<absl::Status> append = device->store->Append({
      .shard = {call.shard_origin(), call.shard_serial()},
      .offset = call.offset(),
      .payload = std::move(request.payload),
      .checksums = {call.checksums().data(), static_cast<size_t>(call.checksums_size())},
      .inode = InodeId{call.inode()},
      .writer = MountId{call.writer()},
      .patient = call.patient(),
      .lifetime = wire::Lifetime_IsValid(call.lifetime()) ? static_cast<Lifetime>(call.lifetime())
                                                          : Lifetime::kLong,
      .background = call.background(),
  });
  CO_RETURN_IF_ERROR(co_await device->Run(std::move(append)));
  co_return Reply{};
}

Task<absl::StatusOr<Reply>> Lane::Read(std::string message) {
  const Histogram::Timer timer(read_latency);
  CO_ASSIGN_OR_RETURN(const auto call, ParseMessage<wire::ReadRequest>(message));
  CO_ASSIGN_OR_RETURN(const HostedDevice* const device, Find(DeviceId{call.device()}));
  if (call.offset() % kPageBytes != 0 || call.length() % kPageBytes != 0 || call.length() == 0 ||
      call.length() > kMaxPayloadBytes) {
    co_return absl::InvalidArgumentError(
        fmt::format("a read must be of whole pages, and at most {} bytes", kMaxPayloadBytes));
  }
  if (!call.background()) node_.foreground.Add(call.length());
  // No request waits for memory while it holds some, or a shard, so a full pool cannot deadlock.
  Buffer buffer = co_await pool_->Acquire(call.length(), MemoryLevel::kRequest);
  auto read = device->store->Read({call.shard_origin(), call.shard_serial()}, call.offset(),
                                  std::move(buffer));
  CO_ASSIGN_OR_RETURN(ShardBytes found, co_await device->Run(std::move(read)));

  wire::ReadReply answer;
  answer.mutable_checksums()->Add(found.checksums.begin(), found.checksums.end());
  Reply reply{answer.SerializeAsString()};
  if (!found.bytes.empty()) reply.payload.push_back(std::move(found.bytes));
  co_return reply;
}

Task<absl::StatusOr<Reply>> Lane::List(std::string message) {
  constexpr uint32_t kMaxListedShards = 16 * 1024;
  CO_ASSIGN_OR_RETURN(const auto call, ParseMessage<wire::ListShardsRequest>(message));
  CO_ASSIGN_OR_RETURN(const HostedDevice* const device, Find(DeviceId{call.device()}));
  auto list = device->store->List({call.from_origin(), call.from_serial()},
                                  std::clamp(call.limit(), 1U, kMaxListedShards));
  CO_ASSIGN_OR_RETURN(const ShardStore::Listing listing, co_await device->Run(std::move(list)));
  wire::ListShardsReply answer;
  for (const auto& [id, record] : listing) {
    wire::ListedShard& shard = *answer.add_shards();
    shard.set_origin(id.origin);
    shard.set_serial(id.serial);
    shard.set_inode(Raw(record.inode));
    shard.set_writer(Raw(record.writer));
    shard.set_length(record.length);
  }
  co_return Reply{answer.SerializeAsString()};
}

absl::StatusOr<const HostedDevice*> Lane::Find(DeviceId id) const {
  const auto found = node_.devices.find(id);
  if (found == node_.devices.end()) {
    return absl::NotFoundError(
        fmt::format("node {} has no device {}", node_.options.name, ToString(id)));
  }
  if (found->second.store) return &found->second;
  return WithErrno(absl::InternalError(found->second.failure.message()), EIO);
}

}  // namespace redfs::store
