// The file system as both front ends see it: the namespace, and the files that are open.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/buffer.h"
#include "layout/file_handle.h"
#include "meta_client/meta_client.h"
#include "rpc/transport.h"

namespace redfs {

struct FileSystemOptions {
  std::vector<Address> metadata_servers;
  TransportOptions transport;
  uint64_t memory_bytes = 1 * kGiB;  // For buffers and caches together; kMinMemoryBytes or more.
  Duration io_timeout = std::chrono::minutes(10);
  uint32_t threads = 0;  // Loops that move file data. 0 picks one for every four cores, up to 8.
};

struct SpaceUsage {
  uint64_t total_bytes = 0;  // Both count file bytes: parity has been taken off.
  uint64_t free_bytes = 0;
};

// Belongs to the loop that started it.
class FileSystem {
 public:
  static constexpr uint64_t kMinMemoryBytes = 128 * kMiB;

  static Task<absl::StatusOr<std::unique_ptr<FileSystem>>> Start(FileSystemOptions options);

  virtual ~FileSystem() = default;

  // Tries for a few seconds to commit what is left, then fails every call that still waits. Returns
  // an error if written data was lost. Must be awaited before destruction, and every handle must
  // be dropped before destruction too.
  virtual Task<absl::Status> Stop() = 0;

  // For the calls that involve no file data. Pass what they return through WithLocalWrites().
  virtual MetaClient& names() = 0;

  // Where the bytes of a write should come from, at MemoryLevel::kRequest.
  virtual BufferPool& pool() = 0;

  // Committed attributes, with the size and times that this mount's uncommitted writes give them.
  // Call it before suspending again.
  virtual Attributes WithLocalWrites(Attributes committed) const = 0;

  virtual Task<absl::StatusOr<std::shared_ptr<FileHandle>>> Open(InodeId inode, OpenMode mode) = 0;

  // Changes the size, if given, and the attributes, in order with this mount's writes.
  virtual Task<absl::StatusOr<InodeView>> SetAttributes(InodeId inode, std::optional<uint64_t> size,
                                                        AttributeChange change) = 0;

  // First commits this mount's writes to whatever it moves.
  virtual Task<absl::Status> Rename(RenameRequest request) = 0;

  // Commits this mount's writes to the file, if it has any.
  virtual Task<absl::Status> Commit(InodeId inode) = 0;

  virtual Task<absl::StatusOr<SpaceUsage>> GetSpaceUsage() = 0;
};

}  // namespace redfs
