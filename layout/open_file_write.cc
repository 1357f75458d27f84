// The writing half of OpenFile.
#include <algorithm>

#include "base/log.h"
#include "layout/open_file.h"

namespace redfs {
namespace {

// Leaves the commit itself a second, within the two that are promised.
constexpr Duration kCommitDelay = std::chrono::seconds(1);

// After this long without a change, a redo tail becomes a short stripe and the delegation goes
// back.
constexpr Duration kWriterIdleLimit = std::chrono::seconds(15);

}  // namespace

Task<absl::Status> OpenFile::EnsureWriter() {
  if (writer_ && writer_->needs_commit()) {
    CO_RETURN_IF_ERROR(co_await Commit(CommitReason::kRoutine));
  }
  if (writer_lost_) co_await DropWriter();
  if (closed_) co_return ClosedError();
  if (writer_) co_return absl::OkStatus();
  CO_ASSIGN_OR_RETURN(const Delegation delegation, co_await loop_.AcquireDelegation(inode_));
  const Mutex::Guard guard = co_await layout_mutex_.Lock();
  SetState(delegation.state);
  writer_ = std::make_unique<FileWriter>(loop_, inode_, delegation);
  idle_timer_.Set(kWriterIdleLimit, [this] { ReleaseWriterSoon(); });
  co_return absl::OkStatus();
}

// A file that grows by open, append and close would gain a small group each time. So if it ends in
// a group that is less than a stripe, those bytes move to the start of the new one.
Task<> OpenFile::AdoptTail() {
  const uint64_t end = size();
  const ByteRange last{end - std::min(end, Geometry{}.stripe_bytes()), end};
  const absl::Status learnt = co_await Learn(DataVersion{}, last);
  const std::vector<Extent> extents = committed_.extents().Find(last.from, last.to);
  if (!learnt.ok() || extents.empty() || extents.back().end() != end) co_return;
  const Extent tail = extents.back();
  const std::shared_ptr<const Group> group = committed_.FindGroup(tail.group);
  if (!group || group->striped_length > 0) co_return;

  const std::optional<Buffer> bytes = loop_.pool().TryAcquire(tail.length, MemoryLevel::kStaging);
  if (!bytes) co_return;
  const absl::Status read = co_await ReadOnce(tail.offset, bytes->span());
  if (read.ok()) writer_->Move(tail.offset, *bytes);
}

// A block's layout has to fit in a message. So before a block in very many pieces gets more, it is
// written again as one, holes included. If that fails, so does the call, and nothing is lost.
Task<absl::Status> OpenFile::RewriteCrowdedBlocks() {
  constexpr uint64_t kPieceBytes = 1 * kMiB;
  while (!committed_.state().crowded_blocks.empty()) {
    const uint64_t start = committed_.state().crowded_blocks.front() * kBlockBytes;
    const uint64_t end = std::min(size(), start + kBlockBytes);
    if (start >= end) co_return absl::DataLossError("a crowded block lies past the file's end");
    for (uint64_t offset = start; offset < end; offset += kPieceBytes) {
      Buffer bytes =
          co_await loop_.pool().Acquire(std::min(kPieceBytes, end - offset), MemoryLevel::kStaging);
      CO_RETURN_IF_ERROR((co_await ReadInto(DataVersion{}, offset, bytes.span())).status());
      if (writer_lost_) break;
      writer_->Move(offset, std::move(bytes));
    }
    CO_RETURN_IF_ERROR(co_await Commit(CommitReason::kRoutine));
    if (writer_lost_) co_return absl::AbortedError("the file's delegation was lost");
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<uint64_t>> OpenFile::Write(std::optional<uint64_t> offset, Buffer data,
                                               uint64_t losses) {
  const Mutex::Guard guard = co_await change_mutex_.Lock();
  if (losses != this->losses()) co_return last_loss();
  CO_RETURN_IF_ERROR(co_await EnsureWriter());
  if (!committed_.state().crowded_blocks.empty()) {
    CO_RETURN_IF_ERROR(co_await RewriteCrowdedBlocks());
  }
  const uint64_t start = offset.value_or(size());
  if (start > kMaxFileBytes || data.size() > kMaxFileBytes - start) co_return ErrnoError(EFBIG);
  if (!offset) writer_->NoteAppendMode();
  if (start == size() && !writer_->dirty() && !writer_->stream().has_open_group()) {
    co_await AdoptTail();
  }
  const ByteRange range{start, start + data.size()};
  absl::Status status = co_await writer_->Write(start, std::move(data));
  if (!status.ok()) {
    // The stream has failed, and the commit will give up what was in it.
    status.Update(co_await Commit(CommitReason::kRoutine));
    co_return status;
  }
  if (writer_lost_) co_return absl::AbortedError("the file's delegation was lost");
  NoteChange(range);
  co_return start;
}

Task<absl::Status> OpenFile::Truncate(uint64_t size) {
  if (size > kMaxFileBytes) co_return ErrnoError(EFBIG);
  const Mutex::Guard guard = co_await change_mutex_.Lock();
  CO_RETURN_IF_ERROR(co_await EnsureWriter());
  const ByteRange changed{std::min(size, this->size()), kMaxFileBytes};
  if (size < this->size()) ++shrinks_;
  writer_->Truncate(size);
  NoteChange(changed);
  co_return co_await Commit(CommitReason::kSync);
}

Task<absl::Status> OpenFile::Reshape(ByteRange hole, uint64_t min_size) {
  const Mutex::Guard guard = co_await change_mutex_.Lock();
  CO_RETURN_IF_ERROR(co_await EnsureWriter());
  CO_RETURN_IF_ERROR(co_await RewriteCrowdedBlocks());
  hole.to = std::min(hole.to, size());
  if (hole.empty() && min_size <= size()) co_return absl::OkStatus();
  if (!hole.empty()) writer_->Punch(hole.from, hole.to);
  if (min_size > size()) writer_->Truncate(min_size);
  NoteChange(hole);
  co_return co_await Commit(CommitReason::kSync);
}

void OpenFile::NoteChange(ByteRange range) {
  if (!range.empty()) readahead_.Invalidate(range);
  Publish();
  if (commit_timer_.is_set()) return;
  commit_timer_.Set(kCommitDelay, [this] { background_.Spawn(CommitInBackground()); });
  idle_timer_.Set(kWriterIdleLimit, [this] { ReleaseWriterSoon(); });
}

Task<bool> OpenFile::LeaveMtimeToCaller() {
  const bool left =
      live_writer() != nullptr && committed_.state().size == 0 && writer_->ForgoMtime();
  Publish();
  co_return left;
}

Task<> OpenFile::CommitInBackground() {
  // A failure is logged, and reaches the handles as a loss.
  const absl::Status status = co_await Commit(CommitReason::kRoutine);
  status.IgnoreError();
}

Task<absl::Status> OpenFile::Commit(CommitReason reason) {
  if (!writer_) co_return absl::OkStatus();
  const uint64_t losses_before = losses();
  const Mutex::Guard guard = co_await layout_mutex_.Lock();
  if (live_writer() != nullptr) {
    const bool written_once = writer_->write_once() && writer_->is_first_commit();
    if (reason == CommitReason::kRelease || (reason == CommitReason::kClose && written_once)) {
      writer_->stream().Finish();
    }
    const absl::Status status = co_await SendCommit(reason != CommitReason::kRoutine);
    if (!status.ok()) LoseChanges(status);
  }
  if (losses() != losses_before) co_return last_loss();
  co_return absl::OkStatus();
}

Task<absl::Status> OpenFile::SendCommit(bool requested) {
  CO_ASSIGN_OR_RETURN(const std::optional<FileDelta> delta,
                      co_await writer_->BeginCommit(requested));
  if (delta) {
    commit_in_doubt_ = true;
    CO_ASSIGN_OR_RETURN(FileState state, co_await loop_.Commit(inode_, writer_->epoch(), *delta));
    commit_in_doubt_ = false;
    committed_.Apply(*delta, std::move(state));
    loop_.TrimLayouts();
  }
  writer_->EndCommit();
  Publish();
  co_return absl::OkStatus();
}

// The file goes back to its last commit.
void OpenFile::LoseChanges(const absl::Status& cause) {
  // The loss is counted first: a handle on another thread must not find the file clean and whole.
  if (writer_->dirty()) {
    LogError("writes to inode {} are lost: {}", Raw(inode_), cause);
    const std::lock_guard lock(published_mutex_);
    const int error = ErrnoOf(cause) == ENOSPC ? ENOSPC : EIO;
    last_loss_ = WithErrno(Annotate(cause, "a write was lost"), error);
    ++losses_;
  }
  writer_lost_ = true;
  ++shrinks_;
  readahead_.Invalidate(kWholeFile);
  Publish();
  ReleaseWriterSoon();
}

void OpenFile::ReleaseWriterSoon() {
  if (!std::exchange(releasing_, true)) background_.Spawn(ReleaseWriter());
}

Task<> OpenFile::ReleaseWriter() {
  const Mutex::Guard guard = co_await change_mutex_.Lock();
  const absl::Status status = co_await Commit(CommitReason::kRelease);
  status.IgnoreError();  // Logged, and counted as a loss.
  co_await DropWriter();
  releasing_ = false;
}

Task<> OpenFile::DropWriter() {
  if (!writer_) co_return;
  const Mutex::Guard guard = co_await layout_mutex_.Lock();
  co_await writer_->stream().Stop();
  // If it was the stream that failed, and not a commit, there is no doubt about what is committed.
  if (writer_lost_ && !commit_in_doubt_) {
    FileDelta delta = writer_->Abandon(committed_.state());
    absl::StatusOr<FileState> state =
        co_await loop_.Commit(inode_, writer_->epoch(), std::move(delta));
    if (state.ok()) SetState(*std::move(state));
  }
  writer_.reset();
  writer_lost_ = false;
  commit_in_doubt_ = false;
  commit_timer_.Cancel();
  idle_timer_.Cancel();
  co_await loop_.ReleaseDelegation(inode_);
  lingering_.NotifyAll();
}

}  // namespace redfs
