// What has been recalled or changed lately, so that a reply that is older is not taken for current.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "absl/container/flat_hash_map.h"
#include "proto/ids.h"
#include "proto/meta_wire.h"

namespace redfs::meta_client {

// Taken before a call is sent, and shown with its reply.
enum class Ticket : uint64_t {};

class RecentChanges {
 public:
  Ticket Begin() {
    if (newer_.size() >= kInodesPerGeneration) {
      older_ = std::exchange(newer_, {});
      forgotten_ = std::exchange(newer_since_, clock_);
    }
    return Ticket{clock_};
  }

  void Note(InodeId inode, uint32_t rights) {
    Changes& changes = newer_[inode];
    ++clock_;
    for (size_t kind = 0; kind < changes.at.size(); ++kind) {
      if ((rights >> kind & 1) != 0) changes.at[kind] = clock_;
    }
  }
  void NoteEverything() { everything_at_ = ++clock_; }

  void NoteCommit(InodeId inode, DataVersion version) {
    Changes& changes = newer_[inode];
    changes.committed = version;
    changes.committed_at = ++clock_;
  }

  // The rights that a reply can no longer give.
  uint32_t Since(Ticket ticket, InodeId inode) const {
    if (Raw(ticket) < std::max(forgotten_, everything_at_)) return kAllRights;
    uint32_t rights = 0;
    for (const Generation* generation : {&older_, &newer_}) {
      const auto found = generation->find(inode);
      if (found == generation->end()) continue;
      for (size_t kind = 0; kind < found->second.at.size(); ++kind) {
        if (found->second.at[kind] > Raw(ticket)) rights |= 1U << kind;
      }
    }
    return rights;
  }

  // Whether a commit of this mount's may have overtaken a reply that shows `version`.
  bool Overtaken(Ticket ticket, InodeId inode, DataVersion version) const {
    const auto has_later = [&](const Generation& generation) {
      const auto found = generation.find(inode);
      return found != generation.end() && found->second.committed_at > Raw(ticket) &&
             found->second.committed > version;
    };
    return Raw(ticket) < forgotten_ || has_later(newer_) || has_later(older_);
  }

 private:
  static constexpr size_t kInodesPerGeneration = 4096;

  struct Changes {
    std::array<uint64_t, 3> at{};  // For each kind of right.
    DataVersion committed{};
    uint64_t committed_at = 0;
  };
  using Generation = absl::flat_hash_map<InodeId, Changes>;

  Generation newer_;
  Generation older_;
  uint64_t clock_ = 0;
  uint64_t newer_since_ = 0;
  uint64_t forgotten_ = 0;  // Nothing is known of what happened up to here.
  uint64_t everything_at_ = 0;
};

}  // namespace redfs::meta_client
