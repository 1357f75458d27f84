// The write delegations that a mount holds, and their return.
#pragma once

#include <functional>

#include "absl/container/flat_hash_map.h"
#include "meta_client/inode_cache.h"
#include "meta_client/lease.h"

namespace redfs::meta_client {

// The public calls are those of MetaClient.
class HeldDelegations {
 public:
  HeldDelegations(Lease& lease, InodeCache& cache) : lease_(lease), cache_(cache) {}

  Task<> Stop();

  Task<absl::StatusOr<Delegation>> Acquire(InodeId inode);
  void Release(InodeId inode);
  void SetRecallHandler(std::function<void(InodeId)> handler) { handler_ = std::move(handler); }
  Task<absl::StatusOr<FileState>> Commit(InodeId inode, Epoch epoch, FileDelta delta);

  // Takes the delegation that came with a new file.
  void AdoptFirst(Ticket ticket, InodeId inode);

  void OnRecall(InodeId inode, Epoch epoch, bool urgent);
  // The server has dropped the file, so there is nothing to return.
  void ForgetIdle(InodeId inode);

  void Reclaim(wire::AttachRequest& request);
  void OnAttachReply(const wire::AttachReply& reply);

 private:
  enum class State : uint8_t { kAcquiring, kInUse, kIdle };

  struct Held {
    State state = State::kAcquiring;
    Delegation delegation;
    Instant since;  // Of the grant, or while idle of the last use.
    // A recall can overtake its grant, so these name the epoch that they are about.
    Epoch wanted_back{};
    Epoch wanted_urgently{};
    bool lost = false;
  };

  void MakeIdle(Held& held);
  void ReturnIdle(Instant idle_since);
  void Return(InodeId inode, Epoch epoch);
  Task<> TellUser(InodeId inode, Epoch epoch, Duration delay);

  Lease& lease_;
  InodeCache& cache_;
  std::function<void(InodeId)> handler_;
  absl::flat_hash_map<InodeId, Held> held_;
  size_t idled_since_return_ = 0;
  size_t recalled_since_return_ = 0;
  uint64_t commits_ = 0;
  Timer return_timer_;
  TaskScope tasks_;
};

}  // namespace redfs::meta_client
