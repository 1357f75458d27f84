// The table of open files, and the handles on them.
#include "layout/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "layout/data_loop.h"
#include "layout/open_file.h"
#include "proto/space.h"

namespace redfs {
namespace {

// The metadata cache and the layouts of open files each get this share of the memory.
constexpr uint64_t kCacheShare = 16;
constexpr uint64_t kBytesPerCachedExtent = 96;

constexpr uint32_t kCoresPerThread = 4;
constexpr uint32_t kMaxDefaultThreads = 8;
constexpr uint32_t kMaxThreads = 256;

constexpr Duration kStopLimit = std::chrono::seconds(10);

using CommitReason = OpenFile::CommitReason;

class FileTable final : public FileSystem {
 public:
  FileTable(std::unique_ptr<BufferPool> pool, std::unique_ptr<MetaClient> meta)
      : pool_(std::move(pool)), meta_(std::move(meta)) {
    meta_->OnDelegationRecalled([this](InodeId inode) {
      if (auto file = Find(inode)) scope_.Spawn(HandOver(std::move(file)));
    });
    meta_->OnBytesMoved([this](InodeId inode) {
      if (auto file = Find(inode); file && !stopped_) scope_.Spawn(ForgetLayout(std::move(file)));
    });
  }

  Task<absl::Status> StartLoops(const FileSystemOptions& options);
  Task<absl::Status> Stop() override;

  MetaClient& names() override { return *meta_; }
  BufferPool& pool() override { return *pool_; }
  Attributes WithLocalWrites(Attributes committed) const override;
  Task<absl::StatusOr<std::shared_ptr<FileHandle>>> Open(InodeId inode, OpenMode mode) override;
  Task<absl::StatusOr<InodeView>> SetAttributes(InodeId inode, std::optional<uint64_t> size,
                                                AttributeChange change) override;
  Task<absl::Status> Rename(RenameRequest request) override;
  Task<absl::Status> Commit(InodeId inode) override { return Commit(inode, CommitReason::kSync); }
  Task<absl::StatusOr<SpaceUsage>> GetSpaceUsage() override;

  // A handle has been dropped.
  void Release(InodeId inode, OpenMode mode) {
    if (stopped_) return;
    Entry& entry = files_.at(inode);
    if (mode.write) entry.settled_losses = entry.file->losses();
    scope_.Spawn(Detach(inode));
  }

 private:
  struct Entry {
    std::shared_ptr<OpenFile> file;
    size_t users = 0;  // Handles, and those that are still being released. Each has a pin.
    uint64_t settled_losses = 0;  // The file's losses when a writer last closed it.
  };

  std::shared_ptr<OpenFile> Find(InodeId inode) const {
    const auto found = files_.find(inode);
    return found != files_.end() ? found->second.file : nullptr;
  }

  static Task<> HandOver(std::shared_ptr<OpenFile> file) {
    co_await RunOn(file->loop(), file->ReleaseWriter());
  }

  static Task<> ForgetLayout(std::shared_ptr<OpenFile> file) {
    co_await RunOn(file->loop(), file->NoteMoved());
  }

  Task<> Detach(InodeId inode);
  Task<absl::Status> Commit(InodeId inode, CommitReason reason);
  Task<absl::Status> ChangeAttributes(InodeId inode, AttributeChange change);
  Task<absl::Status> CommitBeforeMove(InodeId directory, std::string name);
  Task<> CloseForStop(std::shared_ptr<OpenFile> file, absl::Status& first_loss);
  Task<> StopClients();

  const std::unique_ptr<BufferPool> pool_;
  const std::unique_ptr<MetaClient> meta_;
  std::vector<std::unique_ptr<DataLoop>> loops_;
  absl::flat_hash_map<InodeId, Entry> files_;
  bool stopped_ = false;
  bool clients_stopped_ = false;
  TaskScope scope_;
};

class Handle final : public FileHandle {
 public:
  Handle(FileTable& table, std::shared_ptr<OpenFile> file, InodeId inode, OpenMode mode)
      : table_(table), file_(std::move(file)), inode_(inode), mode_(mode) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() override { table_.Release(inode_, mode_); }

  InodeId inode() const override { return inode_; }
  const OpenMode& mode() const override { return mode_; }

  Task<absl::StatusOr<BufferList>> Read(uint64_t offset, size_t size) override {
    CO_RETURN_IF_ERROR(Check(mode_.read, size));
    CO_ASSIGN_OR_RETURN(const InodeView view, co_await table_.names().GetAttributes(inode_));
    co_return co_await RunOn(file_->loop(),
                             file_->Read(view.attributes.data_version, offset, size));
  }

  Task<absl::StatusOr<size_t>> ReadInto(uint64_t offset, std::span<char> destination) override {
    CO_RETURN_IF_ERROR(Check(mode_.read, destination.size()));
    CO_ASSIGN_OR_RETURN(const InodeView view, co_await table_.names().GetAttributes(inode_));
    co_return co_await RunOn(file_->loop(),
                             file_->ReadInto(view.attributes.data_version, offset, destination));
  }

  Task<absl::StatusOr<uint64_t>> Write(uint64_t offset, Buffer data) override {
    CO_RETURN_IF_ERROR(Check(mode_.write, data.size()));
    if (data.empty()) co_return offset;
    std::optional<uint64_t> where;
    if (!mode_.append) where = offset;
    CO_ASSIGN_OR_RETURN(
        offset, co_await RunOn(file_->loop(), file_->Write(where, std::move(data), losses_)));
    if (mode_.sync) CO_RETURN_IF_ERROR(co_await Sync());
    co_return offset;
  }

  Task<absl::Status> Sync() override { return Commit(CommitReason::kSync); }
  Task<absl::Status> Flush() override { return Commit(CommitReason::kClose); }

  Task<absl::Status> Allocate(int flags, uint64_t offset, uint64_t length) override {
    CO_RETURN_IF_ERROR(Check(mode_.write, 0));
    if (offset > kMaxFileBytes || length > kMaxFileBytes - offset) co_return ErrnoError(EFBIG);
    const int action = flags & ~FALLOC_FL_KEEP_SIZE;
    if (action != 0 && action != FALLOC_FL_PUNCH_HOLE && action != FALLOC_FL_ZERO_RANGE) {
      co_return ErrnoError(EOPNOTSUPP);
    }
    const ByteRange hole{offset, action != 0 ? offset + length : offset};
    const uint64_t min_size = (flags & FALLOC_FL_KEEP_SIZE) != 0 ? 0 : offset + length;
    co_return co_await RunOn(file_->loop(), file_->Reshape(hole, min_size));
  }

  Task<absl::StatusOr<uint64_t>> Seek(uint64_t offset, int whence) override {
    if (whence != SEEK_DATA && whence != SEEK_HOLE) co_return ErrnoError(EINVAL);
    CO_ASSIGN_OR_RETURN(const InodeView view, co_await table_.names().GetAttributes(inode_));
    const bool to_data = whence == SEEK_DATA;
    co_return co_await RunOn(file_->loop(),
                             file_->Seek(view.attributes.data_version, offset, to_data));
  }

 private:
  absl::Status Check(bool allowed, size_t size) const {
    if (!allowed) return ErrnoError(EBADF);
    if (size > kMaxIoBytes) return ErrnoError(EINVAL, "a read or write may move 4 MiB at most");
    if (mode_.write && file_->losses() != losses_) return file_->last_loss();
    return absl::OkStatus();
  }

  Task<absl::Status> Commit(CommitReason reason) {
    if (file_->has_local_writes()) {
      CO_RETURN_IF_ERROR(co_await RunOn(file_->loop(), file_->Commit(reason)));
    }
    if (file_->losses() != losses_) co_return file_->last_loss();
    co_return absl::OkStatus();
  }

  FileTable& table_;
  const std::shared_ptr<OpenFile> file_;
  const InodeId inode_;
  const OpenMode mode_;
  const uint64_t losses_ = file_->losses();
};

Task<absl::Status> FileTable::StartLoops(const FileSystemOptions& options) {
  const uint32_t by_cores = std::thread::hardware_concurrency() / kCoresPerThread;
  const uint32_t count =
      options.threads > 0 ? options.threads : std::clamp(by_cores, 1U, kMaxDefaultThreads);
  const size_t max_extents = options.memory_bytes / kCacheShare / kBytesPerCachedExtent / count;
  for (uint32_t i = 0; i < count; ++i) {
    // A single loop is the front ends' own, which saves two thread switches for each request.
    std::unique_ptr<LoopThread> thread;
    if (count > 1) {
      CO_ASSIGN_OR_RETURN(thread, LoopThread::Start(fmt::format("data{}", i)));
    }
    loops_.push_back(
        std::make_unique<DataLoop>(std::move(thread), *meta_, *pool_, options, max_extents));
    co_await RunOn(loops_.back()->loop(), loops_.back()->Start());
  }
  co_return absl::OkStatus();
}

Task<absl::Status> FileTable::Stop() {
  stopped_ = true;
  absl::Status first_loss;
  TaskScope closing;
  std::vector<std::shared_ptr<OpenFile>> files;
  files.reserve(files_.size());
  for (const auto& [inode, entry] : files_) files.push_back(entry.file);
  for (auto& file : files) closing.Spawn(CloseForStop(std::move(file), first_loss));

  Timer patience;
  patience.Set(kStopLimit, [this] { scope_.Spawn(StopClients()); });
  co_await closing.Join();
  co_await scope_.Join();
  patience.Cancel();
  co_await StopClients();
  co_await scope_.Join();
  co_return first_loss;
}

Task<> FileTable::CloseForStop(std::shared_ptr<OpenFile> file, absl::Status& first_loss) {
  const uint64_t losses = file->losses();
  co_await RunOn(file->loop(), file->Close());
  if (file->losses() != losses) first_loss.Update(file->last_loss());
}

Task<> FileTable::StopClients() {
  if (std::exchange(clients_stopped_, true)) co_return;
  co_await meta_->Stop();
  for (const auto& loop : loops_) co_await RunOn(loop->loop(), loop->Stop());
}

Attributes FileTable::WithLocalWrites(Attributes committed) const {
  const auto found = files_.find(committed.inode);
  return found != files_.end() ? found->second.file->WithLocalWrites(committed) : committed;
}

Task<absl::StatusOr<std::shared_ptr<FileHandle>>> FileTable::Open(InodeId inode, OpenMode mode) {
  CO_ASSIGN_OR_RETURN(const InodeView view, co_await meta_->Pin(inode));
  if (stopped_ || !S_ISREG(view.attributes.mode)) {
    meta_->Unpin(inode);
    if (stopped_) co_return absl::CancelledError("the mount is stopping");
    co_return ErrnoError(S_ISDIR(view.attributes.mode) ? EISDIR : EINVAL);
  }
  Entry& entry = files_[inode];
  if (entry.users++ == 0) {
    entry.file = std::make_shared<OpenFile>(*loops_[Raw(inode) % loops_.size()], inode);
  }
  const std::shared_ptr<OpenFile> file = entry.file;
  co_await RunOn(file->loop(), file->Attach());
  co_return std::make_shared<Handle>(*this, file, inode, mode);
}

Task<> FileTable::Detach(InodeId inode) {
  const std::shared_ptr<OpenFile> file = Find(inode);
  co_await RunOn(file->loop(), file->Detach());
  if (--files_.at(inode).users == 0) {
    files_.erase(inode);
    co_await RunOn(file->loop(), file->Close());
  }
  meta_->Unpin(inode);
}

Task<absl::Status> FileTable::Commit(InodeId inode, CommitReason reason) {
  const std::shared_ptr<OpenFile> file = Find(inode);
  if (!file || !file->has_local_writes()) co_return absl::OkStatus();
  co_return co_await RunOn(file->loop(), file->Commit(reason));
}

Task<absl::StatusOr<InodeView>> FileTable::SetAttributes(InodeId inode,
                                                         std::optional<uint64_t> size,
                                                         AttributeChange change) {
  if (size) {
    const OpenMode mode{.write = true};
    CO_ASSIGN_OR_RETURN(const std::shared_ptr<FileHandle> handle, co_await Open(inode, mode));
    CO_ASSIGN_OR_RETURN(const InodeView view, co_await meta_->GetAttributes(inode));
    const std::shared_ptr<OpenFile> file = Find(inode);
    if (file->WithLocalWrites(view.attributes).size != *size) {
      CO_RETURN_IF_ERROR(co_await RunOn(file->loop(), file->Truncate(*size)));
    } else if (!change.mtime) {
      change.mtime = Timestamp::Now();  // No byte changes, so no delegation is needed.
    }
    if (!change.permissions && !change.uid && !change.gid && !change.atime && !change.mtime) {
      co_return co_await meta_->GetAttributes(inode);
    }
  }
  const std::shared_ptr<OpenFile> file = Find(inode);
  if (change.mtime && file && file->has_local_writes()) {
    // A later commit of earlier writes would undo the new mtime. Copying tools set it last.
    const bool side_by_side = co_await RunOn(file->loop(), file->LeaveMtimeToCaller());
    if (side_by_side) {
      std::vector<Task<absl::Status>> both;
      both.push_back(Commit(inode, CommitReason::kClose));
      both.push_back(ChangeAttributes(inode, change));
      CO_RETURN_IF_ERROR(co_await AllOf(std::move(both)));
      co_return co_await meta_->GetAttributes(inode);
    }
    CO_RETURN_IF_ERROR(co_await Commit(inode, CommitReason::kClose));
  }
  co_return co_await meta_->SetAttributes(inode, change);
}

Task<absl::Status> FileTable::ChangeAttributes(InodeId inode, AttributeChange change) {
  co_return (co_await meta_->SetAttributes(inode, change)).status();
}

Task<absl::Status> FileTable::CommitBeforeMove(InodeId directory, std::string name) {
  if (files_.empty()) co_return absl::OkStatus();
  CO_ASSIGN_OR_RETURN(const InodeView moved, co_await meta_->Lookup(directory, std::move(name)));
  if (!S_ISDIR(moved.attributes.mode)) {
    CO_RETURN_IF_ERROR(co_await Commit(moved.attributes.inode, CommitReason::kClose));
    // A file whose writer has yet to learn of a loss must not take the place of a good one.
    const auto found = files_.find(moved.attributes.inode);
    if (found != files_.end() && found->second.file->losses() != found->second.settled_losses) {
      co_return found->second.file->last_loss();
    }
    co_return absl::OkStatus();
  }
  // Which open files lie under a directory is not known here.
  std::vector<Task<absl::Status>> commits;
  for (const auto& [inode, entry] : files_) {
    if (entry.file->has_local_writes()) commits.push_back(Commit(inode, CommitReason::kRoutine));
  }
  co_return co_await AllOf(std::move(commits));
}

Task<absl::Status> FileTable::Rename(RenameRequest request) {
  CO_RETURN_IF_ERROR(co_await CommitBeforeMove(request.from_directory, request.from_name));
  if ((request.flags & RENAME_EXCHANGE) != 0) {
    CO_RETURN_IF_ERROR(co_await CommitBeforeMove(request.to_directory, request.to_name));
  }
  co_return co_await meta_->Rename(std::move(request));
}

Task<absl::StatusOr<SpaceUsage>> FileTable::GetSpaceUsage() {
  CO_ASSIGN_OR_RETURN(const ClusterMap map, co_await meta_->FetchClusterMap());
  const UsableSpace space = UsableSpaceOf(map);
  co_return SpaceUsage{.total_bytes = space.total_bytes, .free_bytes = space.free_bytes};
}

}  // namespace

Task<absl::StatusOr<std::unique_ptr<FileSystem>>> FileSystem::Start(FileSystemOptions options) {
  if (options.memory_bytes < kMinMemoryBytes) {
    co_return absl::InvalidArgumentError(
        fmt::format("a mount needs a memory budget of {} MiB or more", kMinMemoryBytes / kMiB));
  }
  if (options.threads > kMaxThreads) {
    co_return absl::InvalidArgumentError(
        fmt::format("a mount can use {} threads at most", kMaxThreads));
  }
  const uint64_t cache_bytes = options.memory_bytes / kCacheShare;
  CO_ASSIGN_OR_RETURN(auto pool, BufferPool::Create(options.memory_bytes - (2 * cache_bytes)));
  const MetaClientOptions meta_options{options.metadata_servers, options.io_timeout, cache_bytes};
  CO_ASSIGN_OR_RETURN(auto meta, co_await MetaClient::Start(meta_options, options.transport));
  auto table = std::make_unique<FileTable>(std::move(pool), std::move(meta));
  absl::Status status = co_await table->StartLoops(options);
  if (status.ok()) co_return std::move(table);
  status.Update(co_await table->Stop());
  co_return status;
}

}  // namespace redfs
