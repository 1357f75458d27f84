#include "rpc/rdma_queue_pair.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/metrics.h"

namespace redfs {
namespace {

Gauge queue_pairs("rdma_queue_pairs");
Counter posts("rdma_posts_total");
Counter work_requests("rdma_work_requests_total");
Counter send_completions("rdma_send_completions_total");
Counter failed_completions("rdma_failed_completions_total");
Counter read_bytes("rdma_pulled_bytes_total");
Counter written_bytes("rdma_pushed_bytes_total");

constexpr int kSendDepth = 256;
constexpr size_t kCompletionsPerPoll = 64;

// A failed completion has no valid opcode, so the id tells the two queues apart.
constexpr uint64_t kReceiveFlag = uint64_t{1} << 63;

ibv_sge PieceOf(std::span<char> memory, const ibv_mr& registration) {
  return {reinterpret_cast<uintptr_t>(memory.data()), static_cast<uint32_t>(memory.size()),
          registration.lkey};
}

// A mapping of its own keeps pinned pages apart from the heap, and out of child processes.
absl::StatusOr<Buffer> MapMessageMemory(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return RdmaResourceError(errno, "map its messages");
  madvise(memory, bytes, MADV_DONTFORK);
  const auto unmap = [bytes](char* start) { munmap(start, bytes); };
  return Buffer(std::shared_ptr<char>(static_cast<char*>(memory), unmap), bytes);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RdmaQueuePair>> RdmaQueuePair::Create(RdmaId id, const RdmaNic& nic,
                                                                     uint32_t receives,
                                                                     size_t message_bytes) {
  std::unique_ptr<RdmaQueuePair> pair(new RdmaQueuePair(std::move(id), nic));
  RETURN_IF_ERROR(pair->Open(receives, message_bytes));
  return pair;
}

absl::Status RdmaQueuePair::Open(uint32_t receives, size_t message_bytes) {
  const auto receive_depth = static_cast<int>(receives);
  const int send_depth =
      std::min({kSendDepth, nic_.limits.max_qp_wr, nic_.limits.max_cqe - receive_depth});
  if (send_depth < receive_depth || send_depth < static_cast<int>(kSignalPeriod)) {
    return absl::FailedPreconditionError(
        fmt::format("the queues of {} are too short: use the transport tcp", nic_.name));
  }
  send_depth_ = send_depth;
  ASSIGN_OR_RETURN(messages_, MapMessageMemory(message_bytes));
  ASSIGN_OR_RETURN(messages_registration_, nic_.Register(messages_.span()));

  channel_ = ibv_create_comp_channel(nic_.context);
  if (channel_ == nullptr || fcntl(channel_->fd, F_SETFL, O_NONBLOCK) != 0) {
    return RdmaResourceError(errno, "make a completion channel");
  }
  watch_.emplace(channel_->fd);
  // Spreads the connections over the NIC's interrupts.
  const int vector = channel_->fd % std::max(nic_.context->num_comp_vectors, 1);
  completions_ = ibv_create_cq(nic_.context, send_depth + receive_depth, nullptr, channel_, vector);
  if (completions_ == nullptr) return RdmaResourceError(errno, "make a completion queue");

  ibv_qp_init_attr attributes{.send_cq = completions_,
                              .recv_cq = completions_,
                              .cap = {.max_send_wr = send_depth_,
                                      .max_recv_wr = receives,
                                      .max_send_sge = 1,
                                      .max_recv_sge = 1},
                              .qp_type = IBV_QPT_RC};
  if (rdma_create_qp(id_.get(), nic_.domain, &attributes) != 0) {
    return RdmaResourceError(errno, "make a queue pair");
  }
  queue_pairs.Add(1);
  return absl::OkStatus();
}

void RdmaQueuePair::Destroy() {
  if (!id_) return;
  if (id_->qp != nullptr) {
    // Moves the queue pair to the error state. It fails, harmlessly, if it was never connected.
    rdma_disconnect(id_.get());
    // Some NICs refuse to destroy a queue pair while a window is bound through it. EIO means that
    // the NIC has been removed. To go on after any other failure would leave memory open to a peer.
    const auto gone = [](int error) { return error == 0 || error == EIO; };
    for (ibv_mw* window : windows_) REDFS_CHECK(gone(ibv_dealloc_mw(window)));
    REDFS_CHECK(gone(ibv_destroy_qp(std::exchange(id_->qp, nullptr))));
    queue_pairs.Add(-1);
  }
  if (watch_) watch_->Wake();
  watch_.reset();
  if (completions_ != nullptr) ibv_destroy_cq(completions_);
  if (channel_ != nullptr) ibv_destroy_comp_channel(channel_);
  id_.reset();
  work_.clear();
  messages_registration_.reset();
  messages_ = {};
}

void RdmaQueuePair::Receive(uint32_t slot, std::span<char> memory) {
  receives_.push_back({.wr_id = kReceiveFlag | slot, .num_sge = 1});
  receive_pieces_.push_back(PieceOf(memory, *messages_registration_));
}

RdmaQueuePair::Work& RdmaQueuePair::Queue(ibv_wr_opcode opcode) {
  Work& work = work_.emplace_back();
  work.request.wr_id = completed_ + work_.size();
  work.request.opcode = opcode;
  work.request.sg_list = &work.piece;
  return work;
}

uint64_t RdmaQueuePair::Send(std::span<char> memory) {
  Work& work = Queue(IBV_WR_SEND);
  work.piece = PieceOf(memory, *messages_registration_);
  work.request.num_sge = 1;
  return work.request.wr_id;
}

void RdmaQueuePair::Transfer(ibv_wr_opcode opcode, char* local, const ibv_mr& registration,
                             RdmaSegment remote) {
  Work& work = Queue(opcode);
  work.piece = PieceOf({local, remote.length}, registration);
  work.request.num_sge = 1;
  work.request.wr.rdma = {remote.address, remote.key};
}

void RdmaQueuePair::Read(char* local, const ibv_mr& registration, RdmaSegment remote) {
  Transfer(IBV_WR_RDMA_READ, local, registration, remote);
  read_bytes.Add(remote.length);
}

void RdmaQueuePair::Write(char* local, const ibv_mr& registration, RdmaSegment remote) {
  Transfer(IBV_WR_RDMA_WRITE, local, registration, remote);
  written_bytes.Add(remote.length);
}

absl::StatusOr<RdmaQueuePair::Window> RdmaQueuePair::Bind(const RdmaMemory::Piece& piece,
                                                          ibv_access_flags access) {
  REDFS_CHECK(windows_left() > 0);
  if (idle_windows_.empty()) {
    ibv_mw* handle = ibv_alloc_mw(nic_.domain, IBV_MW_TYPE_2);
    if (handle == nullptr) return RdmaResourceError(errno, "make a memory window");
    windows_.push_back(handle);
    idle_windows_.push_back({handle, {.key = handle->rkey}});
  }
  Window window = idle_windows_.back();
  idle_windows_.pop_back();
  window.segment = {reinterpret_cast<uintptr_t>(piece.memory.data()),
                    static_cast<uint32_t>(piece.memory.size()), ibv_inc_rkey(window.segment.key)};
  // The key may be sent at once: a send never overtakes a bind on the same queue pair.
  auto& bind = Queue(IBV_WR_BIND_MW).request.bind_mw;
  bind.mw = window.handle;
  bind.rkey = window.segment.key;
  bind.bind_info = {piece.registration.get(), window.segment.address, window.segment.length,
                    access};
  return window;
}

void RdmaQueuePair::Invalidate(const Window& window) {
  Work& work = Queue(IBV_WR_LOCAL_INV);
  work.request.invalidate_rkey = window.segment.key;
  work.frees = window;
}

void RdmaQueuePair::Then(std::function<void()> done, bool urgent) {
  REDFS_CHECK(posted_ < completed_ + work_.size() && !work_.back().done);
  work_.back().done = std::move(done);
  work_.back().urgent = urgent;
}

absl::Status RdmaQueuePair::PostReceives() {
  if (receives_.empty()) return absl::OkStatus();
  for (size_t i = 0; i < receives_.size(); ++i) {
    receives_[i].sg_list = &receive_pieces_[i];
    if (i > 0) receives_[i - 1].next = &receives_[i];
  }
  ibv_recv_wr* refused = nullptr;
  const int error = ibv_post_recv(id_->qp, receives_.data(), &refused);
  receives_.clear();
  receive_pieces_.clear();
  return error == 0 ? absl::OkStatus() : RdmaResourceError(error, "post a receive");
}

absl::Status RdmaQueuePair::Flush() {
  RETURN_IF_ERROR(PostReceives());
  const size_t first = posted_ - completed_;
  const size_t end = std::min<size_t>(work_.size(), send_depth_);
  if (first >= end) return absl::OkStatus();
  bool awaited = false;  // Whether a callback waits for work since the last signal.
  for (size_t i = first; i < end; ++i) {
    Work& work = work_[i];
    const bool last = i + 1 == end;
    awaited = awaited || work.done;
    if (work.urgent || (last && awaited) || work.request.wr_id - last_signalled_ == kSignalPeriod) {
      work.request.send_flags = IBV_SEND_SIGNALED;
      last_signalled_ = work.request.wr_id;
      awaited = false;
    }
    if (!last) work.request.next = &work_[i + 1].request;
  }
  posted_ = completed_ + end;
  posts.Add();
  work_requests.Add(end - first);
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(id_->qp, &work_[first].request, &refused);
  return error == 0 ? absl::OkStatus() : RdmaResourceError(error, "post its work");
}

absl::StatusOr<bool> RdmaQueuePair::Poll(std::vector<Received>& received,
                                         std::vector<std::function<void()>>& done) {
  std::array<ibv_wc, kCompletionsPerPoll> entries;
  const int count = ibv_poll_cq(completions_, entries.size(), entries.data());
  if (count < 0) return absl::UnavailableError("the RDMA completion queue has failed");
  for (const ibv_wc& entry : std::span(entries).first(count)) {
    if (entry.status != IBV_WC_SUCCESS) {
      failed_completions.Add();
      return absl::UnavailableError(
          fmt::format("RDMA on {} failed: {}", nic_.name, ibv_wc_status_str(entry.status)));
    }
    if ((entry.wr_id & kReceiveFlag) != 0) {
      received.push_back({static_cast<uint32_t>(entry.wr_id), entry.byte_len});
      continue;
    }
    send_completions.Add();
    // A completion stands for all the work before it too.
    for (; completed_ < entry.wr_id; ++completed_, work_.pop_front()) {
      Work& work = work_.front();
      if (work.frees) {
        // The next bind names the window by its latest key, which providers do not keep track of.
        work.frees->handle->rkey = work.frees->segment.key;
        idle_windows_.push_back(*work.frees);
      }
      if (work.done) done.push_back(std::move(work.done));
    }
  }
  return count > 0;
}

absl::Status RdmaQueuePair::Arm() {
  ibv_cq* source = nullptr;
  void* context = nullptr;
  unsigned events = 0;
  while (ibv_get_cq_event(channel_, &source, &context) == 0) ++events;
  int error = errno;
  ibv_ack_cq_events(completions_, events);
  if (error == EAGAIN) error = ibv_req_notify_cq(completions_, /*solicited_only=*/0);
  return error == 0 ? absl::OkStatus() : RdmaResourceError(error, "wait for completions");
}

}  // namespace redfs
