#include "meta_client/held_delegations.h"

#include <algorithm>

namespace redfs::meta_client {
namespace {

// A writer keeps a file for this long, so that rivals each get some work done.
constexpr Duration kMinimumHold = std::chrono::milliseconds(20);

// An unused delegation goes back after one or two of these periods, or sooner if there are many.
constexpr Duration kIdlePeriod = std::chrono::seconds(1);
constexpr size_t kMaxIdle = 2048;
constexpr Duration kCrowdedIdlePeriod = std::chrono::milliseconds(20);

// So many recalls of unused ones in a period mean that another mount is going through these files.
// It can cache nothing of a file that is delegated, so then they all go back.
constexpr size_t kRecallsToReturnAll = 16;

}  // namespace

Task<> HeldDelegations::Stop() {
  return_timer_.Cancel();
  return tasks_.Stop();
}

Task<absl::StatusOr<Delegation>> HeldDelegations::Acquire(InodeId inode) {
  cache_.Pin(inode);
  if (const auto found = held_.find(inode); found != held_.end()) {
    Held& held = found->second;
    REDFS_CHECK(held.state == State::kIdle);
    if (lease_.valid()) {
      held.state = State::kInUse;
      co_return held.delegation;
    }
  }
  held_[inode] = Held();
  wire::InodeRequest request;
  request.set_inode(Raw(inode));
  const Ticket ticket = cache_.recent().Begin();
  const auto reply = co_await lease_.Call<wire::Inode>(wire::META_DELEGATE, request);
  if (!reply.ok()) {
    held_.erase(inode);
    cache_.Unpin(inode);
    co_return reply.status();
  }
  cache_.PutCommit(ticket, *reply);
  const wire::FileRecord& file = reply->content().file();
  const Epoch epoch{file.epoch()};
  Held& held = held_.at(inode);
  held.state = State::kInUse;
  held.delegation = {epoch, lease_.mount(), FromWire(file)};
  held.since = Loop::Current().now();
  if (held.wanted_urgently == epoch) tasks_.Spawn(TellUser(inode, epoch, kMinimumHold));
  co_return held.delegation;
}

void HeldDelegations::Release(InodeId inode) {
  const auto found = held_.find(inode);
  REDFS_CHECK(found != held_.end() && found->second.state == State::kInUse);
  Held& held = found->second;
  if (held.lost || held.wanted_back == held.delegation.epoch) {
    Return(inode, held.delegation.epoch);
    held_.erase(found);
  } else {
    MakeIdle(held);
  }
  cache_.Unpin(inode);
}

Task<absl::StatusOr<FileState>> HeldDelegations::Commit(InodeId inode, Epoch epoch,
                                                        FileDelta delta) {
  wire::CommitRequest request = ToWire(delta);
  request.set_inode(Raw(inode));
  request.set_epoch(Raw(epoch));
  request.set_sequence(++commits_);
  const Ticket ticket = cache_.recent().Begin();
  const CallOptions options{.changes_state = true};
  CO_ASSIGN_OR_RETURN(const wire::Inode reply,
                      co_await lease_.Call<wire::Inode>(wire::META_COMMIT, request, options));
  cache_.PutCommit(ticket, reply);
  FileState state = FromWire(reply.content().file());
  if (const auto held = held_.find(inode); held != held_.end()) {
    held->second.delegation.state = state;
  }
  co_return state;
}

void HeldDelegations::AdoptFirst(Ticket ticket, InodeId inode) {
  cache_.NoteHeld(inode);
  if ((cache_.recent().Since(ticket, inode) & wire::RIGHT_CONTENT) != 0 || held_.contains(inode)) {
    Return(inode, kFirstEpoch);
    return;
  }
  Held& held = held_[inode];
  held.delegation = {.epoch = kFirstEpoch, .mount = lease_.mount()};
  MakeIdle(held);
}

void HeldDelegations::OnRecall(InodeId inode, Epoch epoch, bool urgent) {
  const auto found = held_.find(inode);
  if (found == held_.end()) {
    // Keeps a Create() in flight from adopting it.
    cache_.recent().Note(inode, wire::RIGHT_CONTENT);
    Return(inode, epoch);
    return;
  }
  Held& held = found->second;
  if (held.state != State::kAcquiring && held.delegation.epoch != epoch) return;
  if (held.state == State::kIdle) {
    held_.erase(found);
    Return(inode, epoch);
    if (++recalled_since_return_ == kRecallsToReturnAll) ReturnIdle(Loop::Current().now());
    return;
  }
  held.wanted_back = epoch;
  if (urgent && std::exchange(held.wanted_urgently, epoch) != epoch &&
      held.state == State::kInUse) {
    tasks_.Spawn(TellUser(inode, epoch, held.since + kMinimumHold - Loop::Current().now()));
  }
}

void HeldDelegations::ForgetIdle(InodeId inode) {
  const auto found = held_.find(inode);
  if (found != held_.end() && found->second.state == State::kIdle) held_.erase(found);
}

void HeldDelegations::Reclaim(wire::AttachRequest& request) {
  absl::erase_if(held_, [](const auto& entry) { return entry.second.state == State::kIdle; });
  for (auto& [inode, held] : held_) {
    if (held.state != State::kInUse || held.lost) continue;
    wire::Delegation& claim = *request.add_delegations() = ToWire(inode, held.delegation.epoch);
    claim.set_version(Raw(held.delegation.state.version));
    // Should its use end before the reply comes, it must not stay on as idle.
    held.wanted_back = held.delegation.epoch;
  }
}

void HeldDelegations::OnAttachReply(const wire::AttachReply& reply) {
  const auto& lost = reply.lost_delegations();
  for (auto& [inode, held] : held_) {
    if (held.state != State::kInUse || held.lost) continue;
    held.lost = reply.fenced() || std::count(lost.begin(), lost.end(), Raw(inode)) > 0;
    if (held.lost) tasks_.Spawn(TellUser(inode, held.delegation.epoch, Duration::zero()));
  }
}

void HeldDelegations::MakeIdle(Held& held) {
  held.state = State::kIdle;
  held.since = Loop::Current().now();
  const bool crowded = ++idled_since_return_ == kMaxIdle;
  if (tasks_.stopping() || (return_timer_.is_set() && !crowded)) return;
  const Duration period = crowded ? kCrowdedIdlePeriod : kIdlePeriod;
  return_timer_.Set(period, [this, since = held.since] { ReturnIdle(since); });
}

void HeldDelegations::ReturnIdle(Instant idle_since) {
  wire::ReturnRequest request;
  bool more = false;
  for (auto next = held_.begin(); next != held_.end();) {
    const auto entry = next++;
    const Held& held = entry->second;
    if (held.state != State::kIdle) continue;
    if (held.since > idle_since) {
      more = true;
    } else {
      *request.add_delegations() = ToWire(entry->first, held.delegation.epoch);
      held_.erase(entry);
    }
  }
  idled_since_return_ = 0;
  recalled_since_return_ = 0;
  if (!request.delegations().empty()) lease_.Post(wire::META_RETURN, request);
  if (more)
    return_timer_.Set(kIdlePeriod, [this, now = Loop::Current().now()] { ReturnIdle(now); });
}

void HeldDelegations::Return(InodeId inode, Epoch epoch) {
  wire::ReturnRequest request;
  *request.add_delegations() = ToWire(inode, epoch);
  lease_.Post(wire::META_RETURN, request);
}

// Always suspends, so that the handler never runs inside a call of the user's.
Task<> HeldDelegations::TellUser(InodeId inode, Epoch epoch, Duration delay) {
  if (!co_await tasks_.Sleep(std::max(delay, Duration::zero()))) co_return;
  const auto held = held_.find(inode);
  if (held != held_.end() && held->second.state == State::kInUse &&
      held->second.delegation.epoch == epoch && handler_) {
    handler_(inode);
  }
}

}  // namespace redfs::meta_client
