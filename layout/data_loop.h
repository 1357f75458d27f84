// What the open files of one loop share. Each file lives on one loop, chosen by its inode, and
// reaches the metadata client, which lives on the file system's own loop, through here.
#pragma once

#include <memory>

#include "absl/container/flat_hash_set.h"
#include "base/buffer.h"
#include "base/threads.h"
#include "layout/file_system.h"
#include "store_client/store_client.h"

namespace redfs {

class OpenFile;

// Made and destroyed on the file system's loop; otherwise used only on loop().
class DataLoop {
 public:
  // With a null `thread` it shares the current loop. `max_extents` bounds its cached layouts.
  DataLoop(std::unique_ptr<LoopThread> thread, MetaClient& meta, BufferPool& pool,
           const FileSystemOptions& options, size_t max_extents);

  Task<> Start();
  // Makes every call to a data node fail. REQUIRES: the metadata client has stopped.
  Task<> Stop();

  Loop& loop() const { return thread_ ? thread_->loop() : home_; }
  BufferPool& pool() const { return pool_; }
  StoreClient& store() { return store_; }
  Duration io_timeout() const { return io_timeout_; }

  // The calls of MetaClient that have the same names.
  Task<absl::StatusOr<LayoutRange>> FetchLayout(InodeId inode, uint64_t offset, bool fresh);
  Task<absl::StatusOr<Delegation>> AcquireDelegation(InodeId inode);
  Task<> ReleaseDelegation(InodeId inode);
  Task<absl::StatusOr<FileState>> Commit(InodeId inode, Epoch epoch, FileDelta delta);
  Task<> ReportDamage(DamageReport report);

  // The files that are asked to give memory back.
  void Register(OpenFile& file) { files_.insert(&file); }
  void Unregister(OpenFile& file) { files_.erase(&file); }

  // How many extents and groups the files' committed layouts hold.
  size_t& cached_extents() { return cached_extents_; }

  // Empties every file's committed layout if together they are over their budget.
  void TrimLayouts();

 private:
  Loop& home_ = Loop::Current();
  MetaClient& meta_;
  BufferPool& pool_;
  const Duration io_timeout_;
  const size_t max_extents_;
  StoreClient store_;

  absl::flat_hash_set<OpenFile*> files_;
  size_t cached_extents_ = 0;
  std::shared_ptr<void> pressure_token_;
  const std::unique_ptr<LoopThread> thread_;
};

}  // namespace redfs
