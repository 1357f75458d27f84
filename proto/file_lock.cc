#include "proto/file_lock.h"

#include <algorithm>

namespace redfs {
namespace {

bool IsOwnedBy(const LockSet::Held& held, MountId mount, LockKind kind, uint64_t owner) {
  return held.mount == mount && held.lock.kind == kind && held.lock.owner == owner;
}

bool Overlap(const FileLock& a, const FileLock& b) {
  return a.first <= b.last && b.first <= a.last;
}

bool OverlapOrAdjoin(const FileLock& a, const FileLock& b) {
  return a.first <= b.last + 1 && b.first <= a.last + 1;
}

}  // namespace

std::vector<LockSet::Held> LockSet::Conflicts(MountId mount, const FileLock& lock) const {
  std::vector<Held> conflicts;
  if (lock.type == LockType::kUnlock) return conflicts;
  for (const Held& held : held_) {
    if (held.lock.kind == lock.kind && !IsOwnedBy(held, mount, lock.kind, lock.owner) &&
        Overlap(held.lock, lock) &&
        (lock.type == LockType::kExclusive || held.lock.type == LockType::kExclusive)) {
      conflicts.push_back(held);
    }
  }
  return conflicts;
}

void LockSet::Apply(MountId mount, FileLock lock) {
  std::vector<Held> kept;
  for (const Held& held : held_) {
    if (!IsOwnedBy(held, mount, lock.kind, lock.owner) || !OverlapOrAdjoin(held.lock, lock)) {
      kept.push_back(held);
    } else if (held.lock.type == lock.type) {
      lock.first = std::min(lock.first, held.lock.first);
      lock.last = std::max(lock.last, held.lock.last);
    } else {
      if (held.lock.first < lock.first) kept.emplace_back(held).lock.last = lock.first - 1;
      if (held.lock.last > lock.last) kept.emplace_back(held).lock.first = lock.last + 1;
    }
  }
  if (lock.type != LockType::kUnlock) kept.push_back({mount, lock});
  held_ = std::move(kept);
}

void LockSet::DropMount(MountId mount) {
  std::erase_if(held_, [mount](const Held& held) { return held.mount == mount; });
}

bool LockSet::Holds(MountId mount, LockKind kind, uint64_t owner) const {
  return std::any_of(held_.begin(), held_.end(),
                     [&](const Held& held) { return IsOwnedBy(held, mount, kind, owner); });
}

}  // namespace redfs
