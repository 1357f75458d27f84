// The parts of a file's committed layout that this mount knows, all with one stamp.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "proto/file.h"

namespace redfs {

class CommittedLayout {
 public:
  // Keeps `total` up to date with the number of records that it holds.
  explicit CommittedLayout(size_t& total) : total_(total) {}

  // Whether state() means anything yet.
  bool has_state() const { return has_state_; }
  const FileState& state() const { return state_; }

  // Moves to `state`, forgetting all extents if its stamp is another, and returns whether the
  // file's bytes may differ. Ignores a state that only lacks some moves.
  bool SetState(FileState state);

  // REQUIRES: `range` has the stamp of state().
  void Add(LayoutRange range);

  // Moves to `state`, which committing `delta` led to.
  void Apply(const FileDelta& delta, FileState state);

  // Forgets the extents and keeps the state.
  void Forget();

  // The first offset at or after `offset` whose layout is not known; kMaxFileBytes if all is.
  uint64_t KnownUpTo(uint64_t offset) const;

  // Holes are absent.
  const ExtentMap& extents() const { return extents_; }

  // Null if the server named the group in an extent and did not describe it.
  std::shared_ptr<const Group> FindGroup(GroupId id) const;

 private:
  void Store(Group group);
  void Recount();

  size_t& total_;
  size_t counted_ = 0;
  bool has_state_ = false;
  FileState state_;
  ExtentMap known_;  // The ranges that have been fetched, as holes, which merge.
  ExtentMap extents_;
  absl::flat_hash_map<GroupId, std::shared_ptr<const Group>> groups_;
};

}  // namespace redfs
