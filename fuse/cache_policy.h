// Chooses, for each open, whether its reads and writes go through the kernel's page cache.
//
// Going around it (FUSE's direct_io) is several times faster for a stream of large calls. Going
// through it is faster for small reads and rereads, and before Linux 6.6 MAP_SHARED needs it. The
// choice is made at open, before any call is seen, so it rests on the flags, the size and what
// earlier opens did. It affects only speed: Coherence keeps every mix of the two right.
#pragma once

#include <sys/types.h>

#include <cstdint>

#include "absl/container/flat_hash_map.h"

namespace redfs::fuse {

// How a file has been read, for as long as the kernel remembers its inode.
class ReadHistory {
 public:
  void NoteDirectRead(uint64_t bytes);
  // The kernel filled its cache, through an open that bypasses it (so, for a mapping) or not.
  void NoteCacheFill(uint64_t bytes, bool for_mapping);

  bool FavoursCache(uint64_t file_bytes) const;

 private:
  uint64_t direct_reads_ = 0;
  uint64_t direct_bytes_ = 0;
  uint64_t filled_bytes_ = 0;
  bool mapped_ = false;
};

// One open's small reads that each begin where the last ended.
class SmallReadRun {
 public:
  // Returns true for the read that makes the run longer than any header.
  bool Extend(uint64_t offset, uint64_t bytes);

 private:
  uint64_t end_ = 0;
  uint64_t reads_ = 0;
};

// The threads that go through large files in small calls, as readers of tar shards do.
class SmallReaders {
 public:
  void Note(pid_t thread);

  // For an open of a large file. The sizes of cached reads are not seen, so a thread is believed
  // for some opens only, and must then show its habit again.
  bool Expects(pid_t thread);

 private:
  absl::flat_hash_map<pid_t, uint32_t> opens_left_;
};

struct OpenFacts {
  pid_t thread = 0;  // 0 if it is out of view.
  int flags = 0;     // Those of open(2).
  uint64_t file_bytes = 0;
  bool changing_elsewhere = false;
  bool kernel_maps_direct_files = false;
};

bool BypassesPageCache(const OpenFacts& open, const ReadHistory& history, SmallReaders& readers);

}  // namespace redfs::fuse
