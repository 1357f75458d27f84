// Calls to data nodes, with their checksums, and where new shards may go.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/buffer.h"
#include "base/log.h"
#include "proto/group.h"
#include "store_client/bad_reads.h"
#include "store_client/node_directory.h"
#include "store_client/placement.h"
#include "store_client/stragglers.h"

namespace redfs {

// Who appends, and for which file.
struct WriterTag {
  InodeId inode{};
  MountId mount{};
  Policy policy;
};

struct ShardAppend {
  ShardLocation location;
  uint64_t offset = 0;
  BufferList bytes;
  std::vector<uint32_t> checksums;  // Of each page touched, from the page's start.
  bool patient = false;             // No program waits for it.
  bool redo = false;
  bool movable = false;  // Its bytes can go to a new group, so it is failed if it is late.
};

// A run of a shard's bytes, and the memory that it is to be scattered over.
struct ShardRead {
  uint64_t offset = 0;
  uint64_t length = 0;
  std::vector<std::span<char>> destinations;

  // REQUIRES: `shard_offset` is where the run ends so far, unless it is empty.
  void Add(uint64_t shard_offset, std::span<char> destination) {
    if (length == 0) offset = shard_offset;
    REDFS_CHECK(shard_offset == end());
    length += destination.size();
    destinations.push_back(destination);
  }
  uint64_t end() const { return offset + length; }
};

// Belongs to one loop. Each call is one attempt: Unavailable means that another may succeed.
class StoreClient {
 public:
  StoreClient(const TransportOptions& options, NodeDirectory::MapSource source);

  // REQUIRES: the map source has been made to fail, if it could wait for long.
  Task<> Stop();
  bool stopping() const { return nodes_.stopping(); }

  // Tells the nodes that no program waits for this client's calls.
  void MarkAsBackground() { background_ = true; }

  // The id of a new group, or of a redo. The serials that follow it are left for its columns.
  GroupId NewId();

  // Chooses the devices of a new group, and connects to them.
  Task<absl::StatusOr<Placement>> Place(Policy policy);

  // Returns once the bytes are durable. Never connects, so appends leave in the order of the calls.
  Task<absl::Status> Append(WriterTag writer, ShardAppend append);

  // Fetches only the pages that the run touches, and checks them. On an error the destinations hold
  // rubbish. NotFound or DataLoss: the shard is missing, short or corrupt.
  // If the answer is late, and `has_alternative` then returns true, the result is DeadlineExceeded.
  // Whatever the result, nothing is written to the destinations afterwards.
  Task<absl::Status> Read(ShardLocation location, const ShardRead& read,
                          std::function<bool()> has_alternative = nullptr);

  // Makes ready for appends to a device that Place() did not choose.
  Task<absl::Status> ConnectTo(DeviceId device);

  // For other calls to data nodes.
  NodeDirectory& nodes() { return nodes_; }

  // Whether ENOSPC is worth waiting out, because compaction is freeing space.
  bool SpaceIsComing() const { return !background_ && nodes_.map().reclaiming; }

  // Whether a call to the device is expected to fail.
  bool IsSuspect(DeviceId device) { return nodes_.IsSuspect(device); }

  // Whether reads from the device have lately been late.
  bool IsSlow(DeviceId device) const { return late_reads_.IsSlow(device); }

  BadReads& bad_reads() { return bad_reads_; }

 private:
  // Keeps new groups off a device that refused an append, for a while.
  struct Shunned {
    DeviceState state = DeviceState::kUsable;
    Instant until;
  };

  absl::StatusOr<Placement> Choose(const Policy& policy);
  absl::StatusOr<Placement> ChooseWithout(const Policy& policy,
                                          const std::function<bool(DeviceId)>& excluded);
  bool IsFullWidth(const absl::StatusOr<Placement>& placement, const Policy& policy) const;
  Task<> LookForMoreDevices();

  NodeDirectory nodes_;
  GroupId last_id_;
  std::mt19937_64 random_;
  absl::flat_hash_map<DeviceId, Shunned> shunned_;
  Stragglers late_reads_;
  Stragglers late_appends_;
  BadReads bad_reads_;
  LogLimiter damage_log_;
  bool background_ = false;
};

}  // namespace redfs
