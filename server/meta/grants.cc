#include "server/meta/grants.h"

#include <algorithm>

namespace redfs::meta {
namespace {

// An inode's record is not granted while mounts keep taking it from each other: this many times
// running, each within the window of the one before.
constexpr uint32_t kContentionsToWithhold = 3;
constexpr Duration kContentionWindow = std::chrono::milliseconds(500);

constexpr uint32_t Bit(size_t kind) { return 1U << kind; }

}  // namespace

Grants::Change::~Change() {
  for (const auto& [inode, rights] : touched_) {
    Activity& activity = grants_.activity_.at(inode);
    for (size_t kind = 0; kind < kKindsOfRight; ++kind) {
      if ((rights & Bit(kind)) == 0) continue;
      --activity.changers[kind];
      activity.changed_at[kind] = ++grants_.clock_;
    }
  }
}

void Grants::Change::Touch(InodeId inode, uint32_t rights) {
  uint32_t& touched = touched_[inode];
  rights &= ~touched;
  touched |= rights;
  const Instant now = Loop::Current().now();
  Activity& activity = grants_.activity_[inode];
  activity.touched_at = now;
  for (size_t kind = 0; kind < kKindsOfRight; ++kind) {
    if ((rights & Bit(kind)) != 0) ++activity.changers[kind];
  }

  bool contended = activity.last_changer != MountId{} && activity.last_changer != mount_;
  if (const auto held = grants_.holders_.find(inode); held != grants_.holders_.end()) {
    for (Holder& holder : held->second) {
      const uint32_t revoked = holder.rights & rights & ~uint32_t{wire::RIGHT_NAMES};
      if (holder.mount == mount_ || revoked == 0) continue;
      holder.rights &= ~revoked;
      wire::Revocation& revocation = *unsent_[holder.mount].add_revoked();
      revocation.set_inode(Raw(inode));
      revocation.set_rights(revoked);
      contended = true;
    }
  }
  if ((rights & wire::RIGHT_RECORD) == 0) return;
  activity.last_changer = mount_;
  if (contended) {
    if (now - activity.contended_at > kContentionWindow) activity.contentions = 0;
    activity.contentions = std::min(activity.contentions + 1, kContentionsToWithhold);
    activity.contended_at = now;
  }
}

void Grants::Change::RemoveName(const wire::Name& name) {
  const InodeId inode{name.inode()};
  Touch(inode, wire::RIGHT_NAMES);
  const auto held = grants_.holders_.find(inode);
  if (held == grants_.holders_.end()) return;
  for (const Holder& holder : held->second) {
    if (holder.mount != mount_ && (holder.rights & wire::RIGHT_NAMES) != 0) {
      *unsent_[holder.mount].add_removed() = name;
    }
  }
}

void Grants::Change::SendRecalls() {
  if (unsent_.empty()) return;
  std::vector<InodeId> inodes;
  inodes.reserve(touched_.size());
  for (const auto& [inode, rights] : touched_) inodes.push_back(inode);
  for (auto& [mount, request] : unsent_) {
    grants_.recalls_.Spawn(grants_.Deliver(mount, std::move(request), inodes));
  }
  unsent_.clear();
}

Task<> Grants::Change::AwaitRecalls() {
  for (const auto& touched : touched_) {
    while (grants_.activity_.at(touched.first).recalls > 0) co_await grants_.answered_.Wait();
  }
}

Task<> Grants::Deliver(MountId mount, wire::RecallRequest request, std::vector<InodeId> inodes) {
  for (const InodeId inode : inodes) ++activity_.at(inode).recalls;
  co_await sessions_.Recall(sessions_.Get(mount), std::move(request));
  bool last = false;
  for (const InodeId inode : inodes) last |= --activity_.at(inode).recalls == 0;
  if (last) answered_.NotifyAll();
}

uint32_t Grants::Grant(const Caller& caller, InodeId inode, uint32_t rights, Moment since,
                       const Change* own) {
  if (count_ >= capacity_ || !caller.CheckCurrent().ok() || sessions_.in_grace()) return 0;
  rights = Settled(inode, rights, since, own);
  if (rights != 0) Hold(caller.mount(), inode).rights |= rights;
  return rights;
}

uint32_t Grants::Settled(InodeId inode, uint32_t rights, Moment since, const Change* own) const {
  if (since < forgotten_) return 0;
  const auto found = activity_.find(inode);
  if (found == activity_.end()) return rights;
  const Activity& activity = found->second;
  const uint32_t touched =
      own != nullptr && own->touched_.contains(inode) ? own->touched_.at(inode) : 0;
  for (size_t kind = 0; kind < kKindsOfRight; ++kind) {
    const uint32_t own_changes = (touched & Bit(kind)) != 0 ? 1 : 0;
    if (activity.changers[kind] > own_changes || activity.changed_at[kind] > since) {
      rights &= ~Bit(kind);
    }
  }
  if (activity.contentions == kContentionsToWithhold &&
      Loop::Current().now() - activity.contended_at < kContentionWindow) {
    rights &= ~uint32_t{wire::RIGHT_RECORD};
  }
  return rights;
}

Grants::Holder& Grants::Hold(MountId mount, InodeId inode) {
  Holders& holders = holders_[inode];
  auto* holder = std::ranges::find(holders, mount, &Holder::mount);
  if (holder == holders.end()) {
    holder = &holders.emplace_back(Holder{.mount = mount});
    ++count_;
  }
  holder->asked = false;
  return *holder;
}

void Grants::TellMoved(InodeId inode) {
  const auto held = holders_.find(inode);
  if (held == holders_.end()) return;
  wire::RecallRequest request;
  request.set_moved(Raw(inode));
  for (const Holder& holder : held->second) sessions_.Tell(sessions_.Get(holder.mount), request);
}

bool Grants::Pin(MountId mount, InodeId inode) {
  if (doomed_.contains(inode)) return false;
  Hold(mount, inode);
  return true;
}

void Grants::Return(MountId mount, InodeId inode) {
  const auto held = holders_.find(inode);
  if (held == holders_.end()) return;
  Holders& holders = held->second;
  const auto* holder = std::ranges::find(holders, mount, &Holder::mount);
  if (holder == holders.end()) return;
  holders.erase(holder);
  --count_;
  if (holders.empty()) holders_.erase(held);
}

void Grants::ReturnAll(MountId mount) {
  // Erasing from this map moves no other element.
  for (auto held = holders_.begin(); held != holders_.end();) Return(mount, (held++)->first);
}

Task<> Grants::AskAboutPins(std::vector<InodeId> inodes) {
  absl::flat_hash_map<MountId, wire::RecallRequest> requests;
  for (const InodeId inode : inodes) {
    const auto held = holders_.find(inode);
    if (held == holders_.end()) continue;
    for (Holder& holder : held->second) {
      if (!std::exchange(holder.asked, true)) requests[holder.mount].add_unlinked(Raw(inode));
    }
  }
  std::vector<Task<absl::Status>> questions;
  questions.reserve(requests.size());
  for (auto& [mount, request] : requests) {
    questions.push_back(AskMount(sessions_.Get(mount), std::move(request)));
  }
  (co_await AllOf(std::move(questions))).IgnoreError();
}

Task<absl::Status> Grants::AskMount(std::shared_ptr<Session> session, wire::RecallRequest request) {
  const auto answer = co_await sessions_.Recall(session, request);
  absl::flat_hash_set<uint64_t> open;
  if (answer) open.insert(answer->still_open().begin(), answer->still_open().end());
  for (const uint64_t id : request.unlinked()) {
    const auto held = holders_.find(InodeId{id});
    if (held == holders_.end()) continue;
    auto* holder = std::ranges::find(held->second, session->id, &Holder::mount);
    if (holder == held->second.end()) continue;
    if (answer) holder->open = open.contains(id);
    if (holder->asked && !holder->open) Return(session->id, InodeId{id});
  }
  co_return absl::OkStatus();
}

Grants::PinState Grants::StateOfPins(InodeId inode) const {
  const auto held = holders_.find(inode);
  if (held == holders_.end()) return PinState::kFree;
  return std::ranges::all_of(held->second, &Holder::asked) ? PinState::kOpen : PinState::kUnknown;
}

void Grants::SetDoomed(InodeId inode, bool doomed) {
  if (doomed) {
    doomed_.insert(inode);
  } else {
    doomed_.erase(inode);
  }
}

void Grants::Sweep() {
  const Instant now = Loop::Current().now();
  for (auto next = activity_.begin(); next != activity_.end();) {
    const auto entry = next++;
    const Activity& activity = entry->second;
    if (activity.recalls > 0 || std::ranges::max(activity.changers) > 0 ||
        now - activity.touched_at < kContentionWindow) {
      continue;
    }
    forgotten_ = std::max(forgotten_, std::ranges::max(activity.changed_at));
    activity_.erase(entry);
  }
}

}  // namespace redfs::meta
