// A byte stream each way over a queue pair's messages. It carries frames; payloads go beside it.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "rpc/rdma_credits.h"
#include "rpc/rdma_queue_pair.h"

namespace redfs {

class RdmaStream {
 public:
  // Makes the queue pair of `id`, which is not yet connected, and posts its receives.
  static absl::StatusOr<std::unique_ptr<RdmaStream>> Create(RdmaId id, const RdmaNic& nic);

  RdmaQueuePair& queue_pair() const { return *pair_; }

  void Write(std::string_view bytes);
  // Has the Flush() that sends the last byte written so far count one more mark.
  void Mark() { ++unsent_.back().marks; }
  // Has the next Flush() send a message, if it can, even with nothing to say.
  void KeepAlive() { keep_alive_ = true; }
  bool has_unsent() const { return !unsent_.empty(); }

  struct Flushed {
    bool sent = false;
    size_t marks = 0;
  };
  // Sends as much as the peer has room for, after all the work that is queued on the queue pair.
  absl::StatusOr<Flushed> Flush();

  // Takes a message that the queue pair has received. Returns false if it breaks the rules.
  bool Accept(RdmaQueuePair::Received message);

  // Appends to `bytes` until it is `size` long or no more has come. The peer learns of the room
  // that this makes at the next Flush().
  void Read(std::string& bytes, size_t size);

 private:
  static constexpr uint32_t kSlots = RdmaCredits::kDataMessages + RdmaCredits::kBareMessages;
  static constexpr size_t kSlotBytes = 2 * kKiB;
  // Or the sends could all be waiting for a completion that none of them has asked for.
  static_assert(kSlots > RdmaQueuePair::kSignalPeriod);

  struct Unsent {
    std::string bytes;  // One message's worth, at most.
    size_t marks = 0;
  };

  struct Unread {
    uint32_t slot = 0;
    std::string_view bytes;
  };

  explicit RdmaStream(std::unique_ptr<RdmaQueuePair> pair) : pair_(std::move(pair)) {}

  // Slots from 0 receive, and those from kSlots send.
  std::span<char> Slot(uint32_t slot) const;
  bool has_send_slot() const { return send_work_[next_send_slot_] <= pair_->completed(); }
  void Send(RdmaCredits::Grant grant, std::string_view bytes);
  void Repost(uint32_t slot, bool data);

  const std::unique_ptr<RdmaQueuePair> pair_;
  RdmaCredits credits_;
  std::deque<Unsent> unsent_;
  std::deque<Unread> unread_;
  std::array<uint64_t, kSlots> send_work_{};  // The last work that used each send slot.
  uint32_t next_send_slot_ = 0;
  bool keep_alive_ = false;
};

}  // namespace redfs
