// Conversions between the plain structs and the metadata service's messages and records.
// Those that can fail check what they are given, since it came over the wire or from a disk.
#pragma once

#include <cstdint>
#include <vector>

#include "base/status.h"
#include "proto/cluster_map.h"
#include "proto/file.h"
#include "proto/file_lock.h"
#include "proto/meta.pb.h"

namespace redfs {

// The epoch of a file that has no FileRecord yet, and so of the delegation that comes with Create.
inline constexpr Epoch kFirstEpoch{1};

// The most changes that a mount may have in flight.
inline constexpr uint32_t kMaxChangeSlots = 1024;

inline constexpr uint32_t kAllRights = wire::RIGHT_NAMES | wire::RIGHT_RECORD | wire::RIGHT_CONTENT;

// What a commit gets when its epoch is no longer the file's.
absl::Status DelegationLostError();

template <typename Tag>
wire::WideId ToWire(WideId<Tag> id) {
  wire::WideId message;
  message.set_origin(id.origin);
  message.set_serial(id.serial);
  return message;
}

template <typename Id>
Id IdFromWire(const wire::WideId& message) {
  return {message.origin(), message.serial()};
}

wire::Time ToWire(Timestamp time);
Timestamp FromWire(const wire::Time& message);

wire::ShardOnDevice ToWire(const ShardLocation& location);
ShardLocation FromWire(const wire::ShardOnDevice& message);

wire::Geometry ToWire(const Geometry& geometry);
Geometry FromWire(const wire::Geometry& message);

wire::Group ToWire(const Group& group);
absl::StatusOr<Group> FromWire(const wire::Group& message);

// What comes back is in order, disjoint, not empty and below kMaxFileBytes.
wire::Extents ToWire(const std::vector<Extent>& extents);
absl::StatusOr<std::vector<Extent>> FromWire(const wire::Extents& message);

// Leaves out the inode, the epoch and the sequence number.
wire::CommitRequest ToWire(const FileDelta& delta);
absl::StatusOr<FileDelta> FromWire(const wire::CommitRequest& message);

FileState FromWire(const wire::FileRecord& message);
absl::StatusOr<LayoutRange> FromWire(const wire::Content& message);

ClusterMap FromWire(const wire::ClusterMap& message);

wire::Lock ToWire(InodeId inode, const FileLock& lock);
absl::StatusOr<FileLock> FromWire(const wire::Lock& message);

wire::Delegation ToWire(InodeId inode, Epoch epoch);

}  // namespace redfs
