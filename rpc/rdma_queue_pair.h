// One reliable connection on a NIC: its work, its completions and its memory windows.
#pragma once

#include <rdma/rdma_cma.h>

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/fd_watch.h"
#include "rpc/rdma_memory.h"

namespace redfs {

// Keeps its event channel alive.
using RdmaId = std::shared_ptr<rdma_cm_id>;

// Memory that a peer has lent, as it goes over the wire.
struct RdmaSegment {
  uint64_t address = 0;
  uint32_t length = 0;
  uint32_t key = 0;
};

// Work is done in the order in which it is queued here, and any amount may be: Flush() posts no
// more than the send queue holds. The completion queue has room for all that can be posted, so it
// cannot overrun. Every request names one piece of local memory, which is within any NIC's scatter
// limits.
class RdmaQueuePair {
 public:
  static constexpr size_t kMaxWindows = 512;
  // One request in this many, at least, asks for a completion.
  static constexpr uint32_t kSignalPeriod = 16;

  struct Window {
    ibv_mw* handle = nullptr;
    RdmaSegment segment;
  };

  struct Received {
    uint32_t slot = 0;
    uint32_t bytes = 0;
  };

  // `id` is bound to `nic`, and not yet connected. Messages go out of and into `message_bytes` of
  // memory that the queue pair owns, with at most `receives` posted.
  static absl::StatusOr<std::unique_ptr<RdmaQueuePair>> Create(RdmaId id, const RdmaNic& nic,
                                                               uint32_t receives,
                                                               size_t message_bytes);
  RdmaQueuePair(const RdmaQueuePair&) = delete;
  RdmaQueuePair& operator=(const RdmaQueuePair&) = delete;
  ~RdmaQueuePair() { Destroy(); }

  // Once this returns, neither NIC touches any memory through this queue pair. Pending callbacks
  // are dropped, AwaitEvent() ends, and no further call is allowed.
  void Destroy();

  const RdmaNic& nic() const { return nic_; }
  std::span<char> message_memory() const { return messages_.span(); }

  // These two take parts of message_memory(). Send() returns its number among all work, from 1.
  void Receive(uint32_t slot, std::span<char> memory);
  uint64_t Send(std::span<char> memory);
  uint64_t completed() const { return completed_; }

  // The local memory starts at `local`, and is as long as `remote`.
  void Read(char* local, const ibv_mr& registration, RdmaSegment remote);
  void Write(char* local, const ibv_mr& registration, RdmaSegment remote);

  // Opens `piece` to the peer, and to no other queue pair. REQUIRES: windows_left() > 0.
  absl::StatusOr<Window> Bind(const RdmaMemory::Piece& piece, ibv_access_flags access);
  // The peer has lost its access, and the window counts as left, once this work has completed.
  void Invalidate(const Window& window);
  size_t windows_left() const { return kMaxWindows - windows_.size() + idle_windows_.size(); }

  // Has Poll() hand over `done` once the work just queued has completed. Unless it is `urgent`, it
  // shares a completion with the rest of its batch.
  void Then(std::function<void()> done, bool urgent);

  // Posts the receives with one call, and then the other work with one.
  absl::Status Flush();
  // Whether a completion is bound to come, unless the connection fails.
  bool busy() const { return completed_ < last_signalled_; }

  // Appends what has completed, and returns whether there was any. An error is final.
  absl::StatusOr<bool> Poll(std::vector<Received>& received,
                            std::vector<std::function<void()>>& done);

  // To sleep: Arm(), then Poll(), and if that found nothing, await this at once.
  absl::Status Arm();
  Condition::Awaiter AwaitEvent() { return watch_->Readable(); }

 private:
  struct Work {
    ibv_send_wr request{};
    ibv_sge piece{};
    std::function<void()> done;
    bool urgent = false;
    std::optional<Window> frees;
  };

  RdmaQueuePair(RdmaId id, const RdmaNic& nic) : id_(std::move(id)), nic_(nic) {}

  absl::Status Open(uint32_t receives, size_t message_bytes);
  Work& Queue(ibv_wr_opcode opcode);
  void Transfer(ibv_wr_opcode opcode, char* local, const ibv_mr& registration, RdmaSegment remote);
  absl::Status PostReceives();

  RdmaId id_;
  const RdmaNic& nic_;
  Buffer messages_;
  std::shared_ptr<ibv_mr> messages_registration_;
  ibv_comp_channel* channel_ = nullptr;
  ibv_cq* completions_ = nullptr;
  std::optional<FdWatch> watch_;
  uint32_t send_depth_ = 0;

  std::vector<ibv_mw*> windows_;
  std::vector<Window> idle_windows_;

  std::vector<ibv_recv_wr> receives_;  // Not yet posted.
  std::vector<ibv_sge> receive_pieces_;
  std::deque<Work> work_;  // Numbered from `completed_` + 1.
  uint64_t completed_ = 0;
  uint64_t posted_ = 0;
  uint64_t last_signalled_ = 0;
};

}  // namespace redfs
