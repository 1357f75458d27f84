// The stream of all the bytes that one writer gives one file, in the order in which they came.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "base/sync.h"
#include "ec/group_writer.h"
#include "proto/extent_map.h"

namespace redfs {

// Spreads the stream over groups, starting a new one when a group is full or loses a node. Its user
// deals in stream positions, which never move, and learns which group holds them once they are
// durable.
class StreamWriter {
 public:
  // Part of the stream: either still in memory, or at `position` in `group`.
  struct Run {
    uint64_t length = 0;
    Buffer memory;
    std::shared_ptr<const Group> group;
    uint64_t position = 0;
  };

  // What a commit has to record about the groups.
  struct Changes {
    std::vector<Group> groups;
    std::vector<ShardLocation> garbage;
  };

  // Fails for good once it has made no progress for `io_timeout`.
  StreamWriter(StoreClient& store, BufferPool& pool, WriterTag tag, Duration io_timeout);

  // Sends nothing more, and waits for what is in flight. Must be awaited before destruction.
  Task<> Stop();

  uint64_t length() const { return length_; }
  bool has_open_group() const { return !parts_.empty() && !parts_.back().writer.finishing(); }

  // Waits while too much is unacknowledged, and returns `bytes` in memory that is fit to be held:
  // as they are if they would fill a stripe, and else copied, together with their neighbours.
  Task<absl::StatusOr<Buffer>> Admit(Buffer bytes);

  // Adds bytes at length(). They must not change while they are held.
  void Append(Buffer bytes);

  // Has the open group end in a short stripe.
  void Finish();

  // Memory is short. Stripes in flight free theirs anyway; a tail that only waits is finished.
  void Reclaim();

  // Waits until the first `length` bytes are durable, and the groups finished before then closed.
  Task<absl::Status> Sync(uint64_t length);

  // Where to read [position, position + length) now.
  std::vector<Run> Locate(uint64_t position, uint64_t length) const;

  // Adds to `resolved` the extents that place `extent`, whose position is the stream's, in groups.
  // REQUIRES: those bytes are durable.
  void Resolve(const Extent& extent, std::vector<Extent>& resolved) const;

  // The changes since the last call, for a commit that has the extents of the first `length` bytes.
  Changes TakeChanges(uint64_t length);

  // Forgets the groups that TakeChanges() reported as closed.
  void ForgetClosed();

 private:
  struct Part {
    Part(StreamWriter& stream, uint64_t first_position);
    uint64_t end() const { return start + writer.length(); }

    const uint64_t start;
    GroupWriter writer;
    uint64_t limit = UINT64_MAX;  // The most that the group takes, once its shape is known.
    Group reported;
  };
  using Parts = std::list<Part>;

  void StartPart(Parts::iterator before, uint64_t start, BufferList bytes, bool finished);
  void CutAt(Parts::iterator part, uint64_t length);
  Task<> Write(Parts::iterator part);
  Task<absl::StatusOr<Placement>> Place();
  Task<absl::Status> PauseAfter(absl::Status failure);
  void Fail(const absl::Status& cause);
  uint64_t UnstripedBytes() const;

  StoreClient& store_;
  BufferPool& pool_;
  const WriterTag tag_;
  const Duration io_timeout_;

  Parts parts_;
  uint64_t length_ = 0;
  uint64_t sync_length_ = 0;
  Buffer staging_;  // The unused end of the buffer that small writes are copied to.
  uint64_t staged_bytes_ = 0;

  absl::Status failure_;
  std::optional<Instant> failing_since_;
  Condition progressed_;
  TaskScope scope_;
};

}  // namespace redfs
