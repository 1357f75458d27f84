// The reading half of OpenFile.
#include <algorithm>

#include "base/log.h"
#include "layout/mapper.h"
#include "layout/open_file.h"

namespace redfs {
namespace {

constexpr int kAttemptsWithoutPause = 4;

absl::Status RolledBackError() {
  return absl::DataLossError("the file's metadata has gone back to an older version");
}

}  // namespace

bool OpenFile::Knows(DataVersion version, ByteRange range) const {
  return committed_.has_state() && committed_.state().version >= version &&
         committed_.KnownUpTo(range.from) >= range.to;
}

Task<absl::Status> OpenFile::Learn(DataVersion version, ByteRange range) {
  if (closed_) co_return ClosedError();
  if (Knows(version, range)) co_return absl::OkStatus();
  const Mutex::Guard guard = co_await layout_mutex_.Lock();
  loop_.TrimLayouts();
  for (bool first = true; !Knows(version, range); first = false) {
    if (closed_) co_return ClosedError();
    const bool current = committed_.has_state() && committed_.state().version >= version;
    const uint64_t offset = current ? committed_.KnownUpTo(range.from) : range.from;
    CO_RETURN_IF_ERROR(co_await FetchLayout(offset, /*fresh=*/!first));
    if (!first && committed_.state().version < version) co_return RolledBackError();
  }
  co_return absl::OkStatus();
}

Task<absl::Status> OpenFile::FetchLayout(uint64_t offset, bool fresh) {
  CO_ASSIGN_OR_RETURN(LayoutRange range, co_await loop_.FetchLayout(inode_, offset, fresh));
  if (committed_.has_state() && range.state.stamp() < committed_.state().stamp()) {
    if (!fresh) co_return absl::OkStatus();
    co_return RolledBackError();
  }
  if (offset < range.offset || offset >= range.end) {
    co_return absl::InternalError("the metadata server sent the layout of another range");
  }
  SetState(range.state);
  committed_.Add(std::move(range));
  co_return absl::OkStatus();
}

void OpenFile::SetState(FileState state) {
  if (state.size < committed_.state().size) ++shrinks_;
  if (committed_.SetState(std::move(state))) readahead_.Invalidate(kWholeFile);
}

Task<absl::Status> OpenFile::ReadOnce(uint64_t offset, std::span<char> destination) {
  const ByteRange range{offset, offset + destination.size()};
  for (int attempt = 0; attempt < kAttemptsWithoutPause; ++attempt) {
    CO_RETURN_IF_ERROR(co_await Learn(DataVersion{}, range));
    const auto stamp = committed_.state().stamp();
    const absl::Status status =
        co_await MapAndRead(loop_, inode_, committed_, live_writer(), offset, destination);
    if (status.ok()) co_return status;
    if (closed_ || loop_.store().stopping()) co_return ClosedError();

    // The bytes may have moved, and their old shards been deleted.
    const Mutex::Guard guard = co_await layout_mutex_.Lock();
    if (committed_.state().stamp() == stamp) {
      CO_RETURN_IF_ERROR(co_await FetchLayout(offset, /*fresh=*/true));
    }
    if (committed_.state().stamp() != stamp) continue;
    if (!absl::IsUnavailable(status)) {
      LogError("cannot read inode {} at {}: {}", Raw(inode_), offset, status);
    }
    co_return WithErrno(status, EIO);
  }
  co_return absl::UnavailableError("the file keeps changing, and its bytes cannot be read");
}

Task<absl::StatusOr<BufferList>> OpenFile::Read(DataVersion version, uint64_t offset, size_t size) {
  const ByteRange start{offset, offset};
  CO_RETURN_IF_ERROR(co_await Learn(version, start));
  while (offset < this->size() && size > 0) {
    const ByteRange range{offset, offset + std::min<uint64_t>(size, this->size() - offset)};
    const uint64_t shrinks = shrinks_;
    absl::StatusOr<BufferList> views = co_await readahead_.Read(range, this->size());
    if (!views.ok() || shrinks == shrinks_) co_return views;
  }
  co_return BufferList();
}

Task<absl::StatusOr<size_t>> OpenFile::ReadInto(DataVersion version, uint64_t offset,
                                                std::span<char> destination) {
  const ByteRange start{offset, offset};
  CO_RETURN_IF_ERROR(co_await Learn(version, start));
  Backoff backoff(loop_.io_timeout());
  while (offset < size() && !destination.empty()) {
    const size_t count = std::min<uint64_t>(destination.size(), size() - offset);
    const uint64_t shrinks = shrinks_;
    const absl::Status status = co_await ReadOnce(offset, destination.first(count));
    if (status.ok() && shrinks == shrinks_) co_return count;
    if (status.ok()) continue;
    if (!absl::IsUnavailable(status)) co_return status;
    const bool again = co_await backoff.Pause();
    if (!again) co_return status;
  }
  co_return 0;
}

Task<absl::StatusOr<uint64_t>> OpenFile::Seek(DataVersion version, uint64_t offset, bool to_data) {
  CO_RETURN_IF_ERROR(co_await Commit(CommitReason::kRoutine));
  for (uint64_t position = offset; position < kMaxFileBytes;) {
    const ByteRange here{position, position + 1};
    CO_RETURN_IF_ERROR(co_await Learn(version, here));
    const FileState& state = committed_.state();
    if (offset >= state.size || (to_data && position >= state.size)) break;
    if (position >= state.size) co_return state.size;

    // The next run of data, or else where the known layout ends.
    const uint64_t known = std::min(committed_.KnownUpTo(position), state.size);
    const std::vector<Extent> next = committed_.extents().Find(position, known, 1);
    ByteRange data{known, known};
    if (position < state.inline_data.size()) data = {position, state.inline_data.size()};
    if (!next.empty()) data = {next.front().offset, next.front().end()};
    if (to_data && !data.empty()) co_return data.from;
    if (!to_data && data.from > position) co_return position;
    position = data.to;
  }
  co_return ErrnoError(ENXIO);
}

}  // namespace redfs
