#include "layout/file_writer.h"

#include <algorithm>

#include "proto/meta_wire.h"

namespace redfs {
namespace {

// Stands for the stream in an uncommitted extent.
constexpr GroupId kStream{UINT64_MAX, UINT64_MAX};

}  // namespace

FileWriter::FileWriter(DataLoop& loop, InodeId inode, const Delegation& delegation)
    : epoch_(delegation.epoch),
      stream_(loop.store(), loop.pool(), {inode, delegation.mount, delegation.policy},
              loop.io_timeout()),
      size_(delegation.state.size),
      inline_data_(delegation.state.inline_data),
      may_have_extents_(delegation.state.extent_bytes > 0),
      began_empty_(!may_have_extents_ && inline_data_.empty()) {}

bool FileWriter::needs_commit() const {
  // Half, since the boundaries between groups split extents.
  return newest_.extents.size() >= kMaxDeltaExtents / 2 || newest_.bytes >= kMaxDeltaDataBytes / 2;
}

Task<absl::Status> FileWriter::Write(uint64_t offset, Buffer data) {
  const uint64_t end = offset + data.size();
  if (!may_have_extents_ && end <= kMaxInlineBytes) {
    inline_data_.resize(std::max<size_t>(inline_data_.size(), end));
    CopyPayload(data.view(), inline_data_.data() + offset);
  } else {
    if (!inline_data_.empty()) {
      CO_ASSIGN_OR_RETURN(Buffer outgrown, co_await stream_.Admit(Buffer::CopyOf(inline_data_)));
      Move(0, std::move(outgrown));
      inline_data_.clear();
    }
    CO_ASSIGN_OR_RETURN(data, co_await stream_.Admit(std::move(data)));
    Move(offset, std::move(data));
  }
  size_ = std::max(size_, end);
  Touch();
  co_return absl::OkStatus();
}

void FileWriter::Move(uint64_t offset, Buffer data) {
  may_have_extents_ = true;
  newest_.dirty = true;
  newest_.bytes += data.size();
  newest_.extents.Insert({offset, data.size(), kStream, stream_.length()});
  stream_.Append(std::move(data));
}

void FileWriter::Truncate(uint64_t size) {
  if (size < size_) Punch(size, kMaxFileBytes);
  if (size == 0) {
    // What follows is a new file, and should not keep the old one's groups alive.
    stream_.Finish();
    may_have_extents_ = false;
    began_empty_ = true;
    commits_with_data_ = 0;
  }
  size_ = size;
  Touch();
}

void FileWriter::Punch(uint64_t from, uint64_t to) {
  if (may_have_extents_) newest_.extents.Insert(Extent::Hole(from, to));
  if (to >= inline_data_.size()) {
    inline_data_.resize(std::min<size_t>(from, inline_data_.size()));
  } else {
    inline_data_.replace(from, to - from, to - from, '\0');
  }
  Touch();
}

bool FileWriter::ForgoMtime() {
  if (epoch_ != kFirstEpoch || !began_empty_ || has_begun_commit_) return false;
  newest_.mtime.reset();
  return true;
}

void FileWriter::Touch() {
  newest_.dirty = true;
  newest_.mtime = Timestamp::Now();
}

Task<absl::StatusOr<std::optional<FileDelta>>> FileWriter::BeginCommit(bool requested) {
  committing_ = std::exchange(newest_, {});
  has_begun_commit_ = true;
  if (requested && committing_.bytes > 0) commits_with_data_ = std::min(commits_with_data_ + 1, 2U);
  FileDelta delta{.size = size_, .inline_data = inline_data_, .mtime = committing_.mtime};
  const uint64_t length = stream_.length();
  CO_RETURN_IF_ERROR(co_await stream_.Sync(length));

  for (const Extent& extent : committing_.extents.All()) {
    if (extent.is_hole()) {
      delta.extents.push_back(extent);
    } else {
      stream_.Resolve(extent, delta.extents);
    }
  }
  StreamWriter::Changes changes = stream_.TakeChanges(length);
  if (!committing_.dirty && changes.groups.empty() && changes.garbage.empty()) {
    co_return std::nullopt;
  }
  delta.groups = std::move(changes.groups);
  delta.garbage = std::move(changes.garbage);
  co_return std::move(delta);
}

void FileWriter::EndCommit() {
  committing_ = {};
  stream_.ForgetClosed();
}

FileDelta FileWriter::Abandon(FileState committed) {
  StreamWriter::Changes changes = stream_.TakeChanges(UINT64_MAX);
  return {.size = committed.size,
          .inline_data = std::move(committed.inline_data),
          .groups = std::move(changes.groups),
          .garbage = std::move(changes.garbage)};
}

}  // namespace redfs
