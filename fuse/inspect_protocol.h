// The ioctl behind fuse/inspect.h. An answer is made when its first part is asked for, and is kept
// with the open while the rest is copied out.
#pragma once

#include <sys/ioctl.h>

#include <cstdint>

namespace redfs::fuse {

enum class Topic : uint64_t {
  kReport,      // Lines of "name value": the pid, then each counter.
  kLayout,      // The LayoutRange around `file_offset`, as a protobuf message.
  kClusterMap,  // As a protobuf message.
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
