// The ioctl behind fuse/inspect.h. An answer is made when its first part is asked for, and is kept
// with the open while the rest is copied out.
#pragma once

#include <sys/ioctl.h>

#include <cstdint>

namespace redfs::fuse {

enum class Topic : uint64_t {
  // Lines of "pid PID", "counter NAME VALUE", "gauge NAME VALUE" and
  // "latency NAME NANOSECONDS COUNT...".
  kReport,
  kLayout,      // The LayoutRange around `file_offset`, as a protobuf message.
  kClusterMap,  // As a protobuf message.
  // A report, and then the busiest since this open last asked: "file INODE READ WRITTEN REQUESTS"
  // and "process PID READ WRITTEN REQUESTS UID QUOTED_NAME".
  kActivity,
  // The entry of the open directory that is, or with a "/" after it leads to, the busy file whose
  // inode is in `file_offset`. So the kernel decides who learns a name: whoever may list it.
  kNextName,
};

struct Inspection {
  Topic topic{};
  uint64_t file_offset = 0;
  uint64_t position = 0;     // Of `part` in the answer.
  uint64_t total_bytes = 0;  // Out: of the answer.
  char part[8192]{};         // Out.
};

inline constexpr uint32_t kInspectCommand = _IOWR(0xEF, 0xF0, Inspection);

}  // namespace redfs::fuse
