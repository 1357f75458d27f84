#include "store_client/store_client.h"

#include <algorithm>

#include "base/log.h"
#include "base/metrics.h"
#include "base/random.h"
#include "proto/space.h"
#include "proto/store.pb.h"
#include "store_client/page_summer.h"

namespace redfs {
namespace {

Counter appends("client_shard_appends_total");
Counter appended_bytes("client_shard_appended_bytes_total");
Counter reads("client_shard_reads_total");
Counter read_bytes("client_shard_read_bytes_total");
Counter late_reads("client_late_shard_reads_total");
Counter late_appends("client_late_shard_appends_total");
Counter damaged_reads("client_damaged_shard_reads_total");

constexpr uint64_t kSerialsPerId = 32;
static_assert(kSerialsPerId >= kMaxDataShards + kMaxParityShards);

constexpr Duration kMapLifetime = std::chrono::seconds(5);
// A device that has refused an append is not tried again for these: each try leaves garbage.
constexpr uint64_t kLastBytesOfFullDevice = 1 * kMiB;
constexpr Duration kShunFull = std::chrono::milliseconds(500);
constexpr Duration kShunFaulty = std::chrono::seconds(5);

// How far a device may fall behind the others. Giving up on a read costs a rebuild. Giving up on an
// append ends a group early, and on a small cluster makes the next one narrower.
constexpr Duration kReadAllowance = std::chrono::milliseconds(400);
constexpr Duration kReadPenalty = std::chrono::seconds(2);
constexpr Duration kAppendAllowance = std::chrono::seconds(2);
constexpr Duration kAppendPenalty = std::chrono::seconds(5);
// A handshake is several round trips and some arithmetic.
constexpr Duration kConnectAllowance = std::chrono::seconds(1);

template <typename Message>
void SetLocation(Message& message, const ShardLocation& location) {
  message.set_device(Raw(location.device));
  message.set_shard_origin(location.shard.origin);
  message.set_shard_serial(location.shard.serial);
}

wire::Lifetime ClassOf(std::chrono::seconds lifetime) {
  if (lifetime == std::chrono::seconds::zero() || lifetime > std::chrono::weeks(1))
    return wire::LIFETIME_LONG;
  if (lifetime >= std::chrono::days(1)) return wire::LIFETIME_DAYS;
  return lifetime >= std::chrono::hours(1) ? wire::LIFETIME_HOURS : wire::LIFETIME_MINUTES;
}

std::string Describe(const ShardLocation& location) {
  return fmt::format("shard {} on device {}", ToString(location.shard), ToString(location.device));
}

absl::Status LateRead(const ShardLocation& location) {
  late_reads.Add();
  return absl::DeadlineExceededError(Describe(location) + " is late");
}

// Checks a reply that starts at the page boundary `offset` and must reach `end`.
absl::Status Verify(ShardId shard, uint64_t offset, uint64_t end, const Transfer& transfer,
                    const std::string& message) {
  ASSIGN_OR_RETURN(const auto reply, ParseMessage<wire::ReadReply>(message));
  if (offset + transfer.received_bytes < end) return absl::DataLossError("it is too short");
  PageSummer summer(shard, offset);
  size_t left = transfer.received_bytes;
  for (const std::span<char> piece : transfer.receive) {
    const size_t size = std::min(left, piece.size());
    summer.Add({piece.data(), size});
    left -= size;
  }
  if (!std::ranges::equal(summer.checksums(), reply.checksums())) {
    return absl::DataLossError("a page fails its checksum");
  }
  return absl::OkStatus();
}

}  // namespace

StoreClient::StoreClient(const TransportOptions& options, NodeDirectory::MapSource source)
    : nodes_(options, std::move(source)),
      last_id_{RandomId(), 0},
      random_(RandomId()),
      late_reads_(kReadAllowance, kReadPenalty),
      late_appends_(kAppendAllowance, kAppendPenalty) {}

Task<> StoreClient::Stop() {
  co_await nodes_.Stop();
  late_reads_.Stop();
  late_appends_.Stop();
}

GroupId StoreClient::NewId() {
  last_id_.serial += kSerialsPerId;
  return last_id_;
}

// A slow device is better than none.
absl::StatusOr<Placement> StoreClient::Choose(const Policy& policy) {
  absl::StatusOr<Placement> placement =
      ChooseWithout(policy, [this](DeviceId device) { return late_appends_.IsSlow(device); });
  if (placement.ok()) return placement;
  return ChooseWithout(policy, [](DeviceId /*device*/) { return false; });
}

absl::StatusOr<Placement> StoreClient::ChooseWithout(
    const Policy& policy, const std::function<bool(DeviceId)>& excluded) {
  const auto state_of = [&](DeviceId device) {
    if (nodes_.IsSuspect(device) || excluded(device)) return DeviceState::kUnreachable;
    const auto found = shunned_.find(device);
    const bool shunned = found != shunned_.end() && Clock::now() < found->second.until;
    return shunned ? found->second.state : DeviceState::kUsable;
  };
  // A probe that `state_of` starts may replace the map.
  ClusterMap map = nodes_.map();
  LimitCapacities(map, /*may_use_reserve=*/background_);
  for (const auto& [id, shunned] : shunned_) {
    const auto device = std::ranges::find(map.devices, id, &DeviceInfo::id);
    if (shunned.state != DeviceState::kFull || device == map.devices.end()) continue;
    device->used_bytes += kLastBytesOfFullDevice;
  }
  return ChoosePlacement(map, policy, state_of, random_);
}

bool StoreClient::IsFullWidth(const absl::StatusOr<Placement>& placement,
                              const Policy& policy) const {
  return placement.ok() && placement->geometry == policy.GeometryOr(nodes_.map().geometry);
}

// A narrow group is narrow for good, so it is worth a short wait to avoid one.
Task<> StoreClient::LookForMoreDevices() {
  co_await nodes_.Refresh();
  const std::vector<DeviceInfo> devices = nodes_.map().devices;
  for (const DeviceInfo& device : devices) {
    if (device.up && !late_appends_.IsSlow(device.id)) co_await nodes_.AwaitProbe(device.id);
  }
}

Task<absl::Status> StoreClient::ConnectTo(DeviceId device) {
  const absl::StatusOr<std::shared_ptr<Connection>> connection = co_await nodes_.Connect(device);
  co_return connection.status();
}

Task<absl::StatusOr<Placement>> StoreClient::Place(Policy policy) {
  nodes_.RefreshIfOlder(kMapLifetime);
  absl::StatusOr<Placement> placement = Choose(policy);
  if (!IsFullWidth(placement, policy)) {
    co_await LookForMoreDevices();
    placement = Choose(policy);
  }
  CO_RETURN_IF_ERROR(placement.status());
  std::vector<Task<absl::Status>> connects;
  for (const DeviceId device : placement->devices) {
    if (!nodes_.Connected(device)) connects.push_back(ConnectTo(device));
  }
  const absl::Status connected = co_await AllOf(std::move(connects));
  if (!connected.ok()) co_return absl::UnavailableError(connected.message());
  co_return placement;
}

Task<absl::Status> StoreClient::Append(WriterTag writer, ShardAppend append) {
  const DeviceId device = append.location.device;
  const std::shared_ptr<Connection> connection = nodes_.Connected(device);
  if (!connection) co_return absl::UnavailableError("the connection to a data node has ended");

  wire::AppendRequest request;
  SetLocation(request, append.location);
  request.set_offset(append.offset);
  request.mutable_checksums()->Add(append.checksums.begin(), append.checksums.end());
  request.set_inode(Raw(writer.inode));
  request.set_writer(Raw(writer.mount));
  request.set_patient(append.patient);
  request.set_background(background_);
  request.set_lifetime(append.redo ? wire::LIFETIME_MINUTES : ClassOf(writer.policy.lifetime));
  appends.Add();
  appended_bytes.Add(TotalSize(append.bytes));
  Transfer transfer{.send = std::move(append.bytes)};
  // Only ending the connection frees the bytes that wait in it, which may be a program's own.
  const auto give_up = [&] {
    const auto excluded = [&](DeviceId id) { return id == device || late_appends_.IsSlow(id); };
    if (!append.movable || !ChooseWithout(writer.policy, excluded).ok()) return false;
    if (!connection->closed()) late_appends.Add();
    nodes_.ReportUnavailable(device, *connection,
                             absl::UnavailableError("it is far slower than the others"));
    return true;
  };
  const Stragglers::Watch watch(late_appends_, device, std::cref(give_up));
  const absl::StatusOr<std::string> reply =
      co_await connection->Call(wire::STORE_APPEND, request.SerializeAsString(), &transfer);
  const absl::Status& status = reply.status();
  if (status.ok()) co_return status;

  if (absl::IsUnavailable(status)) {
    nodes_.ReportUnavailable(device, *connection, status);
  } else if (ErrnoOf(status) == ENOSPC) {
    shunned_[device] = {DeviceState::kFull, Clock::now() + kShunFull};
    nodes_.RefreshIfOlder(kShunFull);
  } else if (!absl::IsPermissionDenied(status) && !absl::IsOutOfRange(status)) {
    // OutOfRange only echoes the failure of the append before.
    LogWarning("cannot append to {}: {}", Describe(append.location), status);
    shunned_[device] = {DeviceState::kUnreachable, Clock::now() + kShunFaulty};
  }
  co_return Annotate(status, Describe(append.location));
}

Task<absl::Status> StoreClient::Read(ShardLocation location, const ShardRead& read,
                                     std::function<bool()> has_alternative) {
  std::shared_ptr<Connection> connection = nodes_.Connected(location.device);
  if (!connection && has_alternative) {
    const bool decided = co_await nodes_.AwaitDial(location.device, kConnectAllowance);
    if (!decided && has_alternative()) {
      late_reads_.MarkSlow(location.device);
      co_return LateRead(location);
    }
  }
  if (!connection) {
    CO_ASSIGN_OR_RETURN(connection, co_await nodes_.Connect(location.device));
  }

  // The unwanted ends of the first and the last page are needed for their checksums.
  const uint64_t head = read.offset % kPageBytes;
  const uint64_t tail = RoundUp(read.end(), kPageBytes) - read.end();
  std::string margins(head + tail, '\0');
  Transfer transfer;
  transfer.receive.reserve(read.destinations.size() + 2);
  transfer.receive.push_back(std::span(margins).first(head));
  transfer.receive.insert(transfer.receive.end(), read.destinations.begin(),
                          read.destinations.end());
  transfer.receive.push_back(std::span(margins).last(tail));

  wire::ReadRequest request;
  SetLocation(request, location);
  request.set_offset(read.offset - head);
  request.set_length(head + read.length + tail);
  request.set_background(background_);
  const auto give_up = [&] {
    if (!has_alternative || !has_alternative()) return false;
    connection->Abandon(transfer);
    return true;
  };
  const Stragglers::Watch watch(late_reads_, location.device, std::cref(give_up));
  const absl::StatusOr<std::string> reply =
      co_await connection->Call(wire::STORE_READ, request.SerializeAsString(), &transfer);
  reads.Add();
  if (watch.given_up() && absl::IsCancelled(reply.status())) co_return LateRead(location);
  read_bytes.Add(transfer.received_bytes);
  if (absl::IsUnavailable(reply.status())) {
    nodes_.ReportUnavailable(location.device, *connection, reply.status());
    co_return reply.status();
  }
  // The node's device hangs. It may recover, and nothing shows that the shard is damaged.
  if (absl::IsDeadlineExceeded(reply.status())) {
    co_return absl::UnavailableError(fmt::format("{}: {}", Describe(location), reply.status()));
  }
  const absl::Status status =
      reply.ok() ? Verify(location.shard, request.offset(), read.end(), transfer, *reply)
                 : reply.status();
  if (status.ok()) co_return status;

  bad_reads_.Note(location, read.offset, read.length);
  // A shard that is not found has most often been deleted, and the reader's layout is old. If its
  // device has gone instead, the map will say so, and later reads will not ask.
  if (absl::IsNotFound(status)) {
    nodes_.RefreshIfOlder(kMapLifetime);
  } else {
    damaged_reads.Add();
    if (damage_log_.Allow()) {
      LogWarning("cannot read {} at {}: {}", Describe(location), read.offset, status);
    }
  }
  co_return Annotate(status, Describe(location));
}

}  // namespace redfs
