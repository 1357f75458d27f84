#include "layout/open_file.h"

#include <algorithm>

namespace redfs {

OpenFile::OpenFile(DataLoop& loop, InodeId inode)
    : loop_(loop),
      inode_(inode),
      committed_(loop.cached_extents()),
      readahead_(loop.pool(), loop.io_timeout(), [this](uint64_t offset, std::span<char> memory) {
        return ReadOnce(offset, memory);
      }) {}

Attributes OpenFile::WithLocalWrites(Attributes committed) const {
  const std::lock_guard lock(published_mutex_);
  if (!published_) return committed;
  committed.size = published_->size;
  committed.data_bytes = std::min(committed.size, committed.data_bytes + published_->bytes);
  if (published_->mtime) {
    committed.mtime = *published_->mtime;
    committed.ctime = std::max(committed.ctime, committed.mtime);
  }
  return committed;
}

bool OpenFile::has_local_writes() const {
  const std::lock_guard lock(published_mutex_);
  return published_.has_value();
}

absl::Status OpenFile::last_loss() const {
  const std::lock_guard lock(published_mutex_);
  return last_loss_;
}

void OpenFile::Publish() {
  const FileWriter* writer = live_writer();
  const std::lock_guard lock(published_mutex_);
  published_.reset();
  if (writer != nullptr && writer->dirty()) {
    published_ = {writer->size(), writer->uncommitted_bytes() + writer->inline_data().size(),
                  writer->mtime()};
  }
}

uint64_t OpenFile::size() const {
  return live_writer() != nullptr ? writer_->size() : committed_.state().size;
}

Task<> OpenFile::Attach() {
  if (!closed_) loop_.Register(*this);
  ++handles_;
  lingering_.NotifyAll();
  co_return;
}

Task<> OpenFile::Detach() {
  if (--handles_ > 0 || !writer_) co_return;
  readahead_.Reclaim();
  // A log is likely to be opened and appended to again, so its group stays open for a while. That
  // also keeps the file's space if it is deleted, so a large file's does not.
  constexpr uint64_t kLargestLog = 64 * kMiB;
  if (writer_->write_once() || !writer_->stream().has_open_group() || size() > kLargestLog) {
    ReleaseWriterSoon();
  } else if (writer_->dirty()) {
    background_.Spawn(CommitInBackground());
  }
  while (writer_ && handles_ == 0) co_await lingering_.Wait();
}

Task<> OpenFile::Close() {
  closed_ = true;
  loop_.Unregister(*this);
  co_await ReleaseWriter();
  co_await readahead_.Stop();
  co_await background_.Join();
  committed_.Forget();
}

Task<> OpenFile::NoteMoved() {
  committed_.Forget();
  co_return;
}

void OpenFile::Reclaim() {
  readahead_.Reclaim();
  if (writer_) writer_->stream().Reclaim();
}

}  // namespace redfs
