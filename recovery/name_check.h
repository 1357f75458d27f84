// Checks the hierarchical namespace against itself, and then gives the paths of inodes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "proto/records.pb.h"
#include "recovery/findings.h"
#include "server/meta/kv_store.h"

namespace redfs::recovery {

// Every record becomes a few facts about inodes. Sorting brings each inode's facts together.
class NameCheck {
 public:
  explicit NameCheck(Findings& findings) : findings_(findings) {}

  Task<absl::Status> Read(meta::KvStore& snapshot);

  // Says that the flat namespace has records of the inode.
  void NoteLayout(InodeId inode) { facts_.Add({inode, Fact::kLayout}); }

  // REQUIRES: all has been read and noted.
  absl::Status Check();

  // One of its paths, or nothing if it has no name. One that does not reach the root starts with
  // "<inode N>". REQUIRES: Check() has run.
  absl::StatusOr<std::string> PathOf(InodeId inode);

  uint64_t inodes() const { return inodes_; }

 private:
  struct Fact {
    enum Kind : uint8_t {
      kName,          // In the directory `other`; `amount` bytes at `detail` in `names_`.
      kRecord,        // `other` is its parent, `amount` its links, `detail` its mode.
      kDamaged,       // Its record cannot be parsed.
      kEntryCount,    // Its record says `amount`.
      kEntry,         // It holds one more.
      kSubdirectory,  // One more has it as parent.
      kXattrs,        // Their `amount`s add up to 0 if the names that it lists are those stored.
      kUnlinked,
      kLayout,
    };

    InodeId inode{};
    Kind kind = kName;
    uint64_t amount = 0;
    uint64_t other = 0;
    uint64_t detail = 0;

    friend auto operator<=>(const Fact&, const Fact&) = default;
  };
  struct Tally;

  void AddEntry(const meta::KeyValue& pair);
  void AddInode(const meta::KeyValue& pair);
  void AddKeyOnly(const meta::KeyValue& pair, Fact::Kind kind);
  void CheckAbsent(InodeId inode, const Tally& tally);
  void CheckPresent(InodeId inode, const Tally& tally);
  void CheckDirectory(InodeId inode, const Tally& tally);
  std::optional<Fact> NameOf(InodeId inode);
  bool ReachesRoot(InodeId directory);

  Findings& findings_;
  SortedList<Fact> facts_;
  ScratchFile names_;
  std::optional<wire::TotalsRecord> totals_;
  uint64_t inodes_ = 0;
  InodeId highest_inode_{};
  bool has_root_ = false;
  absl::flat_hash_map<InodeId, bool> reaches_root_;  // A bounded cache.
};

}  // namespace redfs::recovery
