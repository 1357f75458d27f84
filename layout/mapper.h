// The mapper: from a range of a file to where its bytes are, and from there into memory.
#pragma once

#include <cstdint>
#include <span>

#include "layout/committed_layout.h"
#include "layout/data_loop.h"
#include "layout/file_writer.h"

namespace redfs {

// Fills `destination` with the file's bytes at `offset` as they are when the task starts: this
// mount's uncommitted changes, if `writer` is not null, over the committed layout. Holes, and
// whatever lies past the end, are zeros. Neither `committed` nor `writer` is used after the first
// suspension. Unavailable is worth another attempt.
// REQUIRES: `committed` knows the range.
Task<absl::Status> MapAndRead(DataLoop& loop, InodeId inode, const CommittedLayout& committed,
                              const FileWriter* writer, uint64_t offset,
                              std::span<char> destination);

}  // namespace redfs
