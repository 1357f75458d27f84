#include "usrbio/registered_file.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <vector>

namespace redfs::usrbio {
namespace {

// Small enough that a snapshot is still in the cache when its parity and checksums are computed.
constexpr uint64_t kWritePieceBytes = 1 * kMiB;
constexpr uint64_t kReadPieceBytes = 2 * kMiB;
constexpr uint64_t kReadPiecesAtOnce = 8;

// Pieces end at multiples of their size, so that only a request's own ends split a page.
uint64_t PieceAt(uint64_t file_offset, uint64_t left, uint64_t piece_bytes) {
  return left <= piece_bytes ? left : piece_bytes - file_offset % piece_bytes;
}

}  // namespace

struct RegisteredFile::LongRead {
  const Submission& request;
  const SharedMemory& memory;
  uint64_t started = 0;
  uint64_t length = 0;  // Falls when a piece is short or fails.
};

RegisteredFile::RegisteredFile(FileSystem& file_system, PageCache& page_cache,
                               const ControlRequest& request)
    : file_system_(file_system),
      page_cache_(page_cache),
      handle_(request.file),
      before_write_(request.before_write),
      check_locks_(request.check_locks),
      note_transfer_(request.note_transfer),
      writes_through_(request.sync) {}

Task<absl::StatusOr<size_t>> RegisteredFile::Read(const Submission& request,
                                                  const SharedMemory& memory) {
  if (!handle_->mode().read) co_return ErrnoError(EBADF);
  CO_RETURN_IF_ERROR(check_locks_());
  if (request.length == 0) co_return 0;
  co_await page_cache_.WriteBack(handle_->inode(), request.file_offset, request.length);
  if (request.length <= kReadPieceBytes) {
    co_return co_await ReadPiece(request.file_offset, memory, request.buffer_offset,
                                 request.length);
  }
  LongRead read{.request = request, .memory = memory, .length = request.length};
  std::vector<Task<absl::Status>> readers;
  while (readers.size() < kReadPiecesAtOnce) readers.push_back(ReadPieces(read));
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(readers)));
  co_return read.length;
}

Task<absl::Status> RegisteredFile::ReadPieces(LongRead& read) {
  while (read.started < read.length) {
    const uint64_t start = read.started;
    const uint64_t offset = read.request.file_offset + start;
    const uint64_t size = PieceAt(offset, read.length - start, kReadPieceBytes);
    read.started += size;
    const absl::StatusOr<size_t> count =
        co_await ReadPiece(offset, read.memory, read.request.buffer_offset + start, size);
    if (!count.ok()) {
      read.length = 0;
      co_return count.status();
    }
    if (*count < size) read.length = std::min(read.length, start + *count);
    co_await Yield();  // A hole is read without suspending.
  }
  co_return absl::OkStatus();
}

Task<absl::StatusOr<size_t>> RegisteredFile::ReadPiece(uint64_t offset, const SharedMemory& memory,
                                                       uint64_t memory_offset, size_t size) {
  if (!memory.sealed()) return ReadByCopy(offset, memory, memory_offset, size);
  return handle_->ReadInto(offset, memory.bytes().subspan(memory_offset, size));
}

Task<absl::StatusOr<size_t>> RegisteredFile::ReadByCopy(uint64_t offset, const SharedMemory& memory,
                                                        uint64_t memory_offset, size_t size) {
  const Buffer buffer = co_await file_system_.pool().Acquire(size, MemoryLevel::kRequest);
  CO_ASSIGN_OR_RETURN(const size_t count, co_await handle_->ReadInto(offset, buffer.span()));
  CO_RETURN_IF_ERROR(memory.CopyIn(memory_offset, buffer.span().first(count)));
  co_return count;
}

Task<absl::Status> RegisteredFile::Write(const Submission& request, const SharedMemory& memory) {
  if (!handle_->mode().write) co_return ErrnoError(EBADF);
  if (request.length == 0) co_return absl::OkStatus();
  WrittenRange range{.inode = handle_->inode()};
  page_cache_.BeginWrite(range);
  const absl::Status status = co_await WritePieces(request, memory, range);
  co_await page_cache_.FinishWrite(range);
  co_return status;
}

Task<absl::Status> RegisteredFile::WritePieces(const Submission& request,
                                               const SharedMemory& memory, WrittenRange& range) {
  const Mutex::Guard guard = co_await write_order_.Lock();
  CO_RETURN_IF_ERROR(co_await before_write_());
  co_await page_cache_.WriteBack(handle_->inode(), request.file_offset, request.length);
  for (uint64_t done = 0; done < request.length;) {
    if (done > 0) co_await Yield();
    const uint64_t offset = request.file_offset + done;
    const uint64_t size = PieceAt(offset, request.length - done, kWritePieceBytes);
    // Data, parity and checksums all come from this one copy, whatever the job does meanwhile.
    Buffer snapshot = co_await file_system_.pool().Acquire(size, MemoryLevel::kRequest);
    CO_RETURN_IF_ERROR(memory.CopyOut(request.buffer_offset + done, snapshot.span()));
    if (!handle_->mode().append) range.Add(offset, size);
    CO_ASSIGN_OR_RETURN(const uint64_t written_at,
                        co_await handle_->Write(offset, std::move(snapshot)));
    range.Add(written_at, size);
    done += size;
  }
  co_return absl::OkStatus();
}

Task<absl::Status> RegisteredFile::Sync() {
  // The rest of the batch queues up meanwhile, so one commit serves all of it.
  co_await Yield();
  Mutex::Guard earlier_writes = co_await write_order_.Lock();
  earlier_writes.reset();
  co_await page_cache_.WriteBack(handle_->inode(), 0, std::numeric_limits<int64_t>::max());
  CO_RETURN_IF_ERROR(co_await handle_->Sync());
  co_return check_locks_();
}

Task<absl::Status> RegisteredFile::CheckNoHole(uint64_t offset, uint64_t length) {
  if (length == 0) co_return absl::OkStatus();
  CO_ASSIGN_OR_RETURN(const uint64_t hole, co_await handle_->Seek(offset, SEEK_HOLE));
  if (hole < offset + length) co_return ErrnoError(ENODATA);
  co_return absl::OkStatus();
}

}  // namespace redfs::usrbio
