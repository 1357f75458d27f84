#include "layout/committed_layout.h"

#include "base/check.h"

namespace redfs {

bool CommittedLayout::SetState(FileState state) {
  const bool same_bytes = has_state_ && state.version == state_.version;
  if (same_bytes && state.moves <= state_.moves) return false;
  Forget();
  has_state_ = true;
  state_ = std::move(state);
  return !same_bytes;
}

void CommittedLayout::Add(LayoutRange range) {
  REDFS_CHECK(has_state_ && range.state.stamp() == state_.stamp());
  known_.Insert(Extent::Hole(range.offset, range.end));
  for (const Extent& extent : range.extents) extents_.Insert(extent);
  for (Group& group : range.groups) Store(std::move(group));
  Recount();
}

void CommittedLayout::Apply(const FileDelta& delta, FileState state) {
  // Any further step means that somebody else changed the layout too.
  if (Raw(state.version) != Raw(state_.version) + 1 || state.moves != state_.moves ||
      state.extent_bytes == 0) {
    SetState(std::move(state));
    return;
  }
  if (state_.extent_bytes == 0) known_.Insert(Extent::Hole(0, kMaxFileBytes));
  state_ = std::move(state);
  for (const Group& group : delta.groups) Store(group);
  for (const Extent& extent : delta.extents) {
    if (extent.is_hole()) {
      extents_.Erase(extent.offset, extent.end());
    } else if (groups_.contains(extent.group)) {
      extents_.Insert(extent);
    } else {
      Forget();  // Its group was in an earlier delta, and has been forgotten since.
      return;
    }
  }
  Recount();
}

void CommittedLayout::Forget() {
  known_ = {};
  extents_ = {};
  groups_ = {};
  Recount();
}

uint64_t CommittedLayout::KnownUpTo(uint64_t offset) const {
  if (!has_state_) return offset;
  if (state_.extent_bytes == 0 || offset >= state_.size) return kMaxFileBytes;
  const std::vector<Extent> known = known_.Find(offset, kMaxFileBytes, 1);
  if (known.empty() || known.front().offset > offset) return offset;
  return known.front().end() >= state_.size ? kMaxFileBytes : known.front().end();
}

std::shared_ptr<const Group> CommittedLayout::FindGroup(GroupId id) const {
  const auto found = groups_.find(id);
  return found != groups_.end() ? found->second : nullptr;
}

void CommittedLayout::Store(Group group) {
  const GroupId id = group.id;
  groups_[id] = std::make_shared<const Group>(std::move(group));
}

void CommittedLayout::Recount() {
  constexpr size_t kExtentsPerGroup = 3;  // By their sizes in memory.
  const size_t count = extents_.size() + known_.size() + (kExtentsPerGroup * groups_.size());
  if (count != counted_) total_ = total_ - std::exchange(counted_, count) + count;
}

}  // namespace redfs
