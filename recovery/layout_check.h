// Checks the flat namespace against itself: extents, groups, live bytes and the device index.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>

#include "proto/group.h"
#include "proto/records.pb.h"
#include "recovery/findings.h"
#include "server/meta/kv_store.h"

namespace redfs::recovery {

class LayoutCheck {
 public:
  // Told of what is read.
  struct Listener {
    std::function<void(InodeId)> on_file;
    std::function<void(InodeId, const Group&, uint64_t live_bytes)> on_group;
  };

  LayoutCheck(Findings& findings, Listener listener)
      : findings_(findings), listener_(std::move(listener)) {}

  // Once for each store of the flat namespace.
  Task<absl::Status> Read(meta::KvStore& snapshot);

  // REQUIRES: all has been read.
  absl::Status Check();

 private:
  // The file whose keys are passing by.
  struct File {
    InodeId inode{};
    std::optional<wire::FileRecord> record;
    bool damaged = false;  // Then sums over its records mean nothing.
    uint64_t extent_bytes = 0;
    std::set<GroupId> unseen_open_groups;

    // A file that is being deleted loses its blocks and its groups in any order.
    bool whole() const { return record && !record->deleted() && !damaged; }
  };

  struct Fact {
    enum Kind : uint8_t {
      kDevice,  // `amount` is 1 if the group uses `device`, and 2 if the index says so.
      kStored,  // `amount` live bytes of `reach`.
      kNamed,   // Extents name `amount` bytes, up to position `reach`.
      kExempt,  // Its file is not whole.
    };

    InodeId inode{};
    GroupId group;
    Kind kind = kDevice;
    DeviceId device{};
    uint64_t amount = 0;
    uint64_t reach = 0;

    friend auto operator<=>(const Fact&, const Fact&) = default;
  };

  void AddFileKey(const meta::KeyValue& pair);
  void AddRecord(const std::string& value);
  void AddBlock(uint64_t index, const std::string& value);
  void AddGroup(const meta::KeyValue& pair);
  void AddIndexKey(const std::string& key);
  void NoteDamaged(std::string_view what);
  void EndFile();
  uint64_t CheckGroup(uint64_t first);

  Findings& findings_;
  const Listener listener_;
  std::optional<File> file_;
  SortedList<Fact> facts_;
};

}  // namespace redfs::recovery
