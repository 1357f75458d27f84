// An open file as rings use it: requests of any size, in step with the kernel's page cache.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "base/sync.h"
#include "layout/file_system.h"
#include "layout/front_end.h"
#include "usrbio/protocol.h"
#include "usrbio/shared_memory.h"

namespace redfs::usrbio {

// The caller keeps it, and the arguments, alive until a call ends. Transfers must be valid for
// `memory`.
class RegisteredFile {
 public:
  RegisteredFile(FileSystem& file_system, PageCache& page_cache, const ControlRequest& request);

  // Short only at the end of the file.
  Task<absl::StatusOr<size_t>> Read(const Submission& request, const SharedMemory& memory);

  // Writes take effect in the order of these calls. A failure may leave a part written.
  Task<absl::Status> Write(const Submission& request, const SharedMemory& memory);

  // Covers every Write() that began before the end of this turn.
  Task<absl::Status> Sync();

  // Whether the file was opened so that each write must be followed by Sync().
  bool writes_through() const { return writes_through_; }

  void NoteTransfer(Direction direction, uint64_t bytes) const { note_transfer_(direction, bytes); }

  // ENODATA if the range, which is within the file, includes a hole.
  Task<absl::Status> CheckNoHole(uint64_t offset, uint64_t length);

 private:
  struct LongRead;

  Task<absl::StatusOr<size_t>> ReadPiece(uint64_t offset, const SharedMemory& memory,
                                         uint64_t memory_offset, size_t size);
  Task<absl::StatusOr<size_t>> ReadByCopy(uint64_t offset, const SharedMemory& memory,
                                          uint64_t memory_offset, size_t size);
  Task<absl::Status> ReadPieces(LongRead& read);

  Task<absl::Status> WritePieces(const Submission& request, const SharedMemory& memory,
                                 WrittenRange& range);

  FileSystem& file_system_;
  PageCache& page_cache_;
  std::shared_ptr<FileHandle> handle_;
  std::function<Task<absl::Status>()> before_write_;
  std::function<absl::Status()> check_locks_;
  std::function<void(Direction, uint64_t)> note_transfer_;
  bool writes_through_;
  Mutex write_order_;
};

}  // namespace redfs::usrbio
