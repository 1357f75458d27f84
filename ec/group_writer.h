// Writes one group: full stripes as they fill, the tail to a redo on demand, and at the end one
// short stripe.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "base/sync.h"
#include "ec/byte_queue.h"
#include "ec/code.h"
#include "store_client/store_client.h"

namespace redfs {

// Every byte stays in memory until a stripe that holds it is durable. If an append fails, the group
// ends at its durable prefix and the owner takes the remaining bytes elsewhere.
class GroupWriter {
 public:
  // `on_progress` is called whenever durable() changes.
  GroupWriter(StoreClient& store, BufferPool& pool, WriterTag tag,
              std::function<void()> on_progress);

  // Adds bytes, which must not change while they are held.
  void Append(Buffer bytes);

  // Says that nobody is likely to wait for the next stripes, so they can go in larger appends.
  void SetStreaming(bool streaming);

  // Asks for the first `length` bytes to become durable, even if they do not fill a stripe.
  void RequestSync(uint64_t length);

  // Promises that nothing more will be appended, so the tail can become a short stripe.
  void Finish();

  // Sends nothing more.
  void Abort(const absl::Status& cause);

  // Writes until the group is finished or an append fails, and until nothing is in flight.
  Task<absl::Status> Run(Placement placement);

  // Removes and returns the bytes from `position` on. REQUIRES: none of them has been sent, or
  // Run() has ended and none of them is durable.
  BufferList TakeFrom(uint64_t position) { return held_.TakeFrom(position); }

  // Marks the group closed and lets go of its bytes. REQUIRES: all that are left are durable.
  void Close();

  // The group as far as all its shards have acknowledged it.
  const Group& durable() const { return durable_; }

  // The bytes from durable().striped_length on, until the group is closed.
  const ByteQueue& held() const { return held_; }
  uint64_t length() const { return held_.end(); }
  bool finishing() const { return finishing_; }

  // Whether it holds a tail and nothing else.
  bool is_at_rest() const {
    const uint64_t unstriped = length() - durable_.striped_length;
    return unstriped > 0 && unstriped < durable_.geometry.stripe_bytes();
  }

  // Redo replicas that the group no longer names.
  std::vector<ShardLocation> TakeGarbage() { return std::exchange(garbage_, {}); }

 private:
  // Appends that leave together.
  struct Step {
    Group outcome;  // The group once this step and all before it are durable.
    size_t unanswered = 0;
    absl::Status result;
  };

  bool is_awaited() const { return finishing_ || sync_length_ > planned_.length; }
  bool is_patient() const { return streaming_ && !is_awaited(); }
  uint64_t StripesToSend() const;
  Task<> LetWritesIn() const;
  Task<std::vector<ShardAppend>> EncodeStripes(uint64_t bytes, uint32_t unit, Buffer parity) const;
  size_t ParityBytes(uint64_t column_bytes) const;
  Task<> SendStripes(uint64_t bytes);
  Task<> SendShortStripe();
  Task<> SendRedo();
  Task<> Launch(std::vector<ShardAppend> appends);
  Task<> Send(Step& step, ShardAppend append);
  void Retire(const Step& step);
  void Discard(const std::optional<Redo>& redo);

  StoreClient& store_;
  BufferPool& pool_;
  const WriterTag tag_;
  const std::function<void()> on_progress_;

  ByteQueue held_;
  uint64_t sync_length_ = 0;
  bool finishing_ = false;
  bool streaming_ = false;

  std::optional<ColumnCoder> encoder_;
  Group durable_;
  Group planned_;  // The outcome of the last step sent.
  std::list<Step> steps_;
  absl::Status failure_;
  bool broken_ = false;  // A step has failed, so the later ones count for nothing.
  std::vector<ShardLocation> garbage_;

  Condition changed_;
  TaskScope sending_;
};

}  // namespace redfs
