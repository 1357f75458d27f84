// Chooses, for each open, whether its reads and writes go through the kernel's page cache.
//
// Going around it (FUSE's direct_io) is several times faster for a stream of large calls. Going
// through it is faster for small reads and rereads, and before Linux 6.6 MAP_SHARED needs it. The
// choice is made at open, before any call is seen, so it rests on the flags, the size and what
// earlier opens did. It affects only speed: Coherence keeps every mix of the two right.
#pragma once

#include <cstdint>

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

struct OpenFacts {
  int flags = 0;  // Those of open(2).
  uint64_t file_bytes = 0;
  bool changing_elsewhere = false;
  bool kernel_maps_direct_files = false;
};

bool BypassesPageCache(const OpenFacts& open, const ReadHistory& history);

}  // namespace redfs::fuse
