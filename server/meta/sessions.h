// The mounts' leases: who is attached, who has expired, and who is fenced.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/sync.h"
#include "proto/ids.h"
#include "proto/meta.pb.h"
#include "rpc/connection.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

// One mount's lease. It is durable, and outlives the mount's connections.
struct Session {
  enum class State : uint8_t { kLive, kEnding, kEnded };

  MountId id{};
  State state = State::kLive;
  Duration io_timeout{};
  Instant expires_at;
  std::shared_ptr<Connection> connection;  // Null between connections.
  bool stored_as_live = false;
  uint64_t attempt = 0;  // Differs for each connection.
  absl::flat_hash_set<uint32_t> busy_slots;
  Condition changed;  // Also notified when the mount answers a recall or returns a delegation.

  Duration time_left() const { return expires_at - Clock::now(); }
  bool expired() const { return time_left() <= Duration::zero(); }
};

// Where a request came from.
struct Caller {
  std::shared_ptr<Session> session;
  std::shared_ptr<Connection> connection;

  MountId mount() const { return session->id; }

  // Once this fails the mount may be repeating the request elsewhere, so it must have no effect.
  absl::Status CheckCurrent() const;
};

class Sessions {
 public:
  // `on_ended` is called once a mount's leaving or fencing is durable.
  Sessions(KvStore& store, Duration lease, std::function<void(MountId)> on_ended)
      : store_(store), lease_(lease), on_ended_(std::move(on_ended)) {}

  // Reads the leases of the last run, and starts the grace period if there are any.
  Task<absl::Status> Load();
  // Closes the connections and ends every wait.
  Task<> Stop();

  // Moves the mount's lease to `connection`. Empty if the mount has been fenced.
  // It counts as the answer to every recall, so see to the mount's claims before suspending.
  absl::StatusOr<std::optional<Caller>> Attach(const wire::AttachRequest& request,
                                               std::shared_ptr<Connection> connection);
  // Makes the lease durable, which it must be before the mount hears of it.
  Task<absl::Status> Store(Session& session);
  void Detach(const Connection& connection);
  void Renew(Session& session) const { session.expires_at = Clock::now() + lease_; }

  absl::StatusOr<Caller> CallerOn(const std::shared_ptr<Connection>& connection) const;
  // REQUIRES: the mount has not ended.
  const std::shared_ptr<Session>& Get(MountId mount) const { return sessions_.at(mount); }

  // After a restart nobody knows what the mounts cache or hold until each has said so, or its
  // lease has run out. Nothing may be granted or changed meanwhile.
  bool in_grace() const { return !awaited_.empty() && Clock::now() < grace_ends_at_; }
  Task<> AwaitGraceEnd();
  void NoteReclaimed(MountId mount);
  // Whether the mount is from the last run, and may yet come back and claim what it held.
  bool IsAbsent(MountId mount) const { return absent_.contains(mount); }
  // Fences those that missed the grace period, since any of them may hold any lock.
  Task<absl::Status> FenceAbsent();

  // Returns the mount's answer, or nothing once it is certain to trust no cache from before now.
  Task<std::optional<wire::RecallReply>> Recall(std::shared_ptr<Session> session,
                                                wire::RecallRequest request);
  // Sends a recall if the mount is connected, and does not wait.
  void Tell(const std::shared_ptr<Session>& session, const wire::RecallRequest& request);

  // Whether the lease has run out while this server was there to renew it.
  bool MayFence(const Session& session);

  Task<absl::Status> Leave(std::shared_ptr<Session> session);
  Task<absl::Status> Fence(std::shared_ptr<Session> session, std::string reason);
  // Stores expiries, fences the mounts that have been gone for their io_timeout, and forgets old
  // fences.
  Task<absl::Status> Sweep();

  std::vector<MountId> Fenced() const;
  bool Has(MountId mount) const { return sessions_.contains(mount); }
  bool stopping() const { return stopping_; }
  size_t size() const { return sessions_.size(); }
  Duration lease() const { return lease_; }

 private:
  using Answer = std::shared_ptr<std::optional<wire::RecallReply>>;

  struct FencedMount {
    Timestamp at;
    MountId id;
  };

  Task<absl::Status> End(std::shared_ptr<Session> session, bool fence);
  Task<absl::Status> StoreEnd(MountId mount, bool fence);
  void Tick();
  void ExcuseStall();
  void Disconnect(Session& session);
  void Send(const std::shared_ptr<Session>& session, const wire::RecallRequest& request,
            Answer answer);

  KvStore& store_;
  const Duration lease_;
  const std::function<void(MountId)> on_ended_;
  absl::flat_hash_map<MountId, std::shared_ptr<Session>> sessions_;
  absl::flat_hash_map<const Connection*, std::shared_ptr<Session>> by_connection_;
  std::deque<FencedMount> fenced_;        // Oldest first.
  absl::flat_hash_set<MountId> absent_;   // From the last run, and not yet back.
  absl::flat_hash_set<MountId> awaited_;  // Those of them whose leases were live.
  Instant grace_ends_at_;
  Condition grace_changed_;
  Instant awake_at_ = Clock::now();
  Timer tick_;
  bool stopping_ = false;
  TaskScope calls_;
};

}  // namespace redfs::meta
