// Which mounts may cache what, and the recalls that a change must wait for.
//
// A read notes the moment before it starts, and asks for rights just before it replies. It gets
// those that no change has overlapped. A change bars new grants and sends its recalls before it is
// applied, so that they travel while the store syncs.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/inlined_vector.h"
#include "server/meta/sessions.h"

namespace redfs::meta {

class Grants {
 public:
  using Moment = uint64_t;

  // A change in progress. Grants of what it touched are barred until it is destroyed.
  class Change {
   public:
    // `mount`, which is making the change, keeps its own cache in step and is not recalled.
    Change(Grants& grants, MountId mount) : grants_(grants), mount_(mount) {}
    Change(const Change&) = delete;
    Change& operator=(const Change&) = delete;
    ~Change();

    // Takes `rights` away from other mounts. They keep RIGHT_NAMES, which is only barred.
    void Touch(InodeId inode, uint32_t rights);
    void RemoveName(const wire::Name& name);

    void SendRecalls();
    // Also waits for the recalls that earlier changes sent about the same inodes.
    Task<> AwaitRecalls();

   private:
    friend class Grants;

    Grants& grants_;
    const MountId mount_;
    absl::flat_hash_map<InodeId, uint32_t> touched_;
    absl::flat_hash_map<MountId, wire::RecallRequest> unsent_;
  };

  enum class PinState : uint8_t {
    kFree,     // No mount can have the inode open.
    kOpen,     // Those that have it open will say when they close it.
    kUnknown,  // Some mount has yet to be asked.
  };

  Grants(Sessions& sessions, size_t capacity) : sessions_(sessions), capacity_(capacity) {}

  // REQUIRES: the sessions have stopped.
  Task<> Stop() { return recalls_.Join(); }

  Moment Now() const { return clock_; }

  // Returns those of `rights` that the caller now has, over what it began to read at `since`.
  // `own` is the caller's change, if the reply reports one.
  uint32_t Grant(const Caller& caller, InodeId inode, uint32_t rights, Moment since,
                 const Change* own);

  // Tells the mounts that cache the file that its bytes have moved, and does not wait.
  void TellMoved(InodeId inode);

  // Keeps the inode in being for the mount, or returns false if it is too late for that.
  bool Pin(MountId mount, InodeId inode);

  void Return(MountId mount, InodeId inode);
  void ReturnAll(MountId mount);

  // Has the mounts give up these unlinked inodes, unless they have them open. A mount that lets
  // its lease run out keeps only those that it has earlier said are open.
  Task<> AskAboutPins(std::vector<InodeId> inodes);
  PinState StateOfPins(InodeId inode) const;
  // Makes Pin() fail while an inode is being erased.
  void SetDoomed(InodeId inode, bool doomed);

  // Whether mounts should give some grants back.
  bool crowded() const { return count_ >= capacity_ - capacity_ / 8; }

  // Forgets changes that are no longer recent.
  void Sweep();

 private:
  static constexpr size_t kKindsOfRight = 3;

  struct Holder {
    MountId mount{};
    uint8_t rights = 0;
    bool asked = false;  // Whether it has the inode open, with nothing granted since.
    bool open = false;   // It has said so, and will say when it closes the inode.
  };
  using Holders = absl::InlinedVector<Holder, 1>;

  // An inode's recent changes. The arrays have an element for each kind of right.
  struct Activity {
    std::array<uint32_t, kKindsOfRight> changers{};
    std::array<Moment, kKindsOfRight> changed_at{};
    uint32_t recalls = 0;
    Instant touched_at;
    MountId last_changer{};
    uint32_t contentions = 0;
    Instant contended_at;
  };

  Holder& Hold(MountId mount, InodeId inode);
  uint32_t Settled(InodeId inode, uint32_t rights, Moment since, const Change* own) const;
  Task<> Deliver(MountId mount, wire::RecallRequest request, std::vector<InodeId> inodes);
  Task<absl::Status> AskMount(std::shared_ptr<Session> session, wire::RecallRequest request);

  Sessions& sessions_;
  const size_t capacity_;
  size_t count_ = 0;
  absl::flat_hash_map<InodeId, Holders> holders_;
  absl::flat_hash_map<InodeId, Activity> activity_;
  absl::flat_hash_set<InodeId> doomed_;
  Moment clock_ = 0;
  Moment forgotten_ = 0;  // Changes up to here may be missing from `activity_`.
  Condition answered_;
  TaskScope recalls_;
};

}  // namespace redfs::meta
