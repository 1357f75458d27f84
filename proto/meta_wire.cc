#include "proto/meta_wire.h"

#include <map>

namespace redfs {
namespace {

constexpr int kNumbersPerExtent = 4;

template <typename Messages>
absl::StatusOr<std::vector<Group>> GroupsFromWire(const Messages& messages) {
  std::vector<Group> groups;
  for (const wire::Group& message : messages) {
    ASSIGN_OR_RETURN(groups.emplace_back(), FromWire(message));
  }
  return groups;
}

}  // namespace

absl::Status DelegationLostError() {
  return absl::FailedPreconditionError("this mount has lost the file's write delegation");
}

wire::Time ToWire(Timestamp time) {
  wire::Time message;
  message.set_seconds(time.seconds);
  message.set_nanoseconds(time.nanoseconds);
  return message;
}

Timestamp FromWire(const wire::Time& message) { return {message.seconds(), message.nanoseconds()}; }

wire::ShardOnDevice ToWire(const ShardLocation& location) {
  wire::ShardOnDevice message;
  message.set_device(Raw(location.device));
  message.set_shard_origin(location.shard.origin);
  message.set_shard_serial(location.shard.serial);
  return message;
}

ShardLocation FromWire(const wire::ShardOnDevice& message) {
  return {DeviceId{message.device()}, {message.shard_origin(), message.shard_serial()}};
}

wire::Geometry ToWire(const Geometry& geometry) {
  wire::Geometry message;
  message.set_k(geometry.k);
  message.set_m(geometry.m);
  message.set_unit(geometry.unit);
  return message;
}

Geometry FromWire(const wire::Geometry& message) {
  return {message.k(), message.m(), message.unit()};
}

wire::Group ToWire(const Group& group) {
  wire::Group message;
  *message.mutable_id() = ToWire(group.id);
  *message.mutable_geometry() = ToWire(group.geometry);
  for (const DeviceId device : group.devices) message.add_devices(Raw(device));
  message.set_striped_length(group.striped_length);
  message.set_length(group.length);
  if (group.redo) {
    wire::Redo& redo = *message.mutable_redo();
    *redo.mutable_shard() = ToWire(group.redo->shard);
    for (const DeviceId device : group.redo->replicas) redo.add_replicas(Raw(device));
  }
  message.set_closed(group.closed);
  message.set_narrow(group.narrow);
  for (const auto& [column, shard] : group.rebuilt) {
    wire::RebuiltColumn& rebuilt = *message.add_rebuilt();
    rebuilt.set_column(column);
    *rebuilt.mutable_shard() = ToWire(shard);
  }
  return message;
}

absl::StatusOr<Group> FromWire(const wire::Group& message) {
  Group group{.id = IdFromWire<GroupId>(message.id()),
              .geometry = FromWire(message.geometry()),
              .striped_length = message.striped_length(),
              .length = message.length(),
              .closed = message.closed()};
  for (const uint64_t device : message.devices()) group.devices.push_back(DeviceId{device});
  if (message.has_redo()) {
    Redo redo{.shard = IdFromWire<ShardId>(message.redo().shard())};
    for (const uint64_t device : message.redo().replicas()) {
      redo.replicas.push_back(DeviceId{device});
    }
    group.redo = std::move(redo);
  }
  for (const wire::RebuiltColumn& rebuilt : message.rebuilt()) {
    group.rebuilt[rebuilt.column()] = IdFromWire<ShardId>(rebuilt.shard());
  }
  group.narrow = message.narrow();
  RETURN_IF_ERROR(group.Validate());
  return group;
}

wire::Extents ToWire(const std::vector<Extent>& extents) {
  wire::Extents message;
  std::map<GroupId, size_t> indexes;
  uint64_t end = 0;
  for (const Extent& extent : extents) {
    const auto [index, is_new] = indexes.try_emplace(extent.group, indexes.size());
    if (is_new) *message.add_groups() = ToWire(extent.group);
    message.add_numbers(extent.offset - end);
    message.add_numbers(extent.length);
    message.add_numbers(index->second);
    message.add_numbers(extent.position);
    end = extent.end();
  }
  return message;
}

absl::StatusOr<std::vector<Extent>> FromWire(const wire::Extents& message) {
  if (message.numbers_size() % kNumbersPerExtent != 0) {
    return absl::InvalidArgumentError("an extent is cut short");
  }
  std::vector<Extent> extents;
  extents.reserve(message.numbers_size() / kNumbersPerExtent);
  uint64_t end = 0;
  for (int i = 0; i < message.numbers_size(); i += kNumbersPerExtent) {
    const uint64_t gap = message.numbers(i);
    const uint64_t length = message.numbers(i + 1);
    const uint64_t index = message.numbers(i + 2);
    const uint64_t position = message.numbers(i + 3);
    if (gap > kMaxFileBytes - end || length == 0 || length > kMaxFileBytes - end - gap ||
        index >= static_cast<uint64_t>(message.groups_size()) || position > kMaxFileBytes) {
      return absl::InvalidArgumentError("an extent is empty, out of order or out of range");
    }
    const auto group = IdFromWire<GroupId>(message.groups(static_cast<int>(index)));
    extents.push_back({end + gap, length, group, position});
    end += gap + length;
  }
  return extents;
}

wire::CommitRequest ToWire(const FileDelta& delta) {
  wire::CommitRequest message;
  message.set_size(delta.size);
  message.set_inline_data(delta.inline_data);
  if (delta.mtime) *message.mutable_mtime() = ToWire(*delta.mtime);
  *message.mutable_extents() = ToWire(delta.extents);
  for (const Group& group : delta.groups) *message.add_groups() = ToWire(group);
  for (const ShardLocation& shard : delta.garbage) *message.add_garbage() = ToWire(shard);
  return message;
}

absl::StatusOr<FileDelta> FromWire(const wire::CommitRequest& message) {
  FileDelta delta{.size = message.size(), .inline_data = message.inline_data()};
  if (message.has_mtime()) delta.mtime = FromWire(message.mtime());
  ASSIGN_OR_RETURN(delta.extents, FromWire(message.extents()));
  ASSIGN_OR_RETURN(delta.groups, GroupsFromWire(message.groups()));
  for (const auto& shard : message.garbage()) delta.garbage.push_back(FromWire(shard));
  return delta;
}

FileState FromWire(const wire::FileRecord& message) {
  return {DataVersion{message.version()},
          message.size(),
          message.extent_bytes(),
          message.inline_data(),
          message.moves(),
          {message.crowded_blocks().begin(), message.crowded_blocks().end()}};
}

absl::StatusOr<LayoutRange> FromWire(const wire::Content& message) {
  const wire::Layout& layout = message.layout();
  LayoutRange range{
      .state = FromWire(message.file()), .offset = layout.offset(), .end = layout.end()};
  ASSIGN_OR_RETURN(range.extents, FromWire(layout.extents()));
  ASSIGN_OR_RETURN(range.groups, GroupsFromWire(layout.groups()));
  return range;
}

ClusterMap FromWire(const wire::ClusterMap& message) {
  ClusterMap map{.geometry = FromWire(message.geometry()), .reclaiming = message.reclaiming()};
  for (const wire::NodeStatus& status : message.nodes()) {
    const wire::NodeRecord& node = status.node();
    for (const wire::Device& device : node.devices()) {
      const wire::Lane& lane = device.lane();
      map.devices.push_back(
          {.id = DeviceId{device.id()},
           .node = node.name(),
           .lane = lane.number(),
           .address = device.has_lane() ? lane.address() : node.address(),
           .rdma_addresses = {node.rdma_addresses().begin(), node.rdma_addresses().end()},
           .node_disks = {node.disks().begin(), node.disks().end()},
           .failure_domain = node.failure_domain(),
           .device_class = device.device_class(),
           .capacity_bytes = device.capacity_bytes(),
           .used_bytes = device.used_bytes(),
           .shards = device.shards(),
           .up = status.up(),
           .failure = device.failure(),
           .draining = device.draining()});
      const wire::HostDisk& disk = device.host_disk();
      map.devices.back().host_disk = {disk.id(), disk.free_bytes(), disk.spare_bytes()};
    }
  }
  return map;
}

wire::Lock ToWire(InodeId inode, const FileLock& lock) {
  wire::Lock message;
  message.set_inode(Raw(inode));
  message.set_flock(lock.kind == LockKind::kFlock);
  message.set_type(Raw(lock.type));
  message.set_owner(lock.owner);
  message.set_pid(lock.pid);
  message.set_first(lock.first);
  message.set_last(lock.last);
  return message;
}

absl::StatusOr<FileLock> FromWire(const wire::Lock& message) {
  if (message.type() > Raw(LockType::kExclusive) || message.first() > message.last() ||
      message.last() > kMaxFileBytes) {
    return ErrnoError(EINVAL, "a lock's type or range");
  }
  return FileLock{.kind = message.flock() ? LockKind::kFlock : LockKind::kRecord,
                  .type = static_cast<LockType>(message.type()),
                  .owner = message.owner(),
                  .pid = message.pid(),
                  .first = message.first(),
                  .last = message.last()};
}

wire::Delegation ToWire(InodeId inode, Epoch epoch) {
  wire::Delegation message;
  message.set_inode(Raw(inode));
  message.set_epoch(Raw(epoch));
  return message;
}

}  // namespace redfs
