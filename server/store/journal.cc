#include "server/store/journal.h"

#include <endian.h>
#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "base/directories.h"
#include "server/store/format.h"

namespace redfs::store {
namespace {

// Syncing a file that has grown also commits the host's own journal, so it grows seldom.
constexpr uint64_t kGrowthBytes = kMiB;

// Numbers are big-endian.
struct RecordHeader {
  uint64_t lap;
  uint32_t body_bytes;
  uint32_t checksum;  // Of the body.
};

struct ChangeHeader {
  uint32_t key_bytes;
  uint32_t value_bytes;  // 0 for a deletion.
};

template <typename Header>
char* Put(const Header& header, char* to) {
  return static_cast<char*>(mempcpy(to, &header, sizeof header));
}

// REQUIRES: `bytes` are enough.
template <typename Header>
Header Take(std::string_view& bytes) {
  Header header{};
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&header), sizeof header));
  return header;
}

uint32_t Checksum(std::string_view body) { return ~ExtendCrc32c(UINT32_MAX, body); }

uint64_t BodyBytes(const IndexBatch& batch) {
  uint64_t size = 0;
  for (const auto& [key, value] : batch) {
    size += sizeof(ChangeHeader) + key.size() + (value ? value->size() : 0);
  }
  return size;
}

// Whole pages, so that no write touches the page of a record that is already durable.
uint64_t RecordBytes(uint64_t body_bytes) {
  return RoundUp(sizeof(RecordHeader) + body_bytes, kPageBytes);
}

// The body of the record at the start of `bytes`, if that is whole and of this lap.
std::optional<std::string_view> BodyAt(std::string_view bytes, Journal::Lap lap) {
  const auto header = Take<RecordHeader>(bytes);
  const uint32_t size = be32toh(header.body_bytes);
  if (be64toh(header.lap) != Raw(lap) || size == 0 || size > bytes.size()) return std::nullopt;
  if (Checksum(bytes.substr(0, size)) != be32toh(header.checksum)) return std::nullopt;
  return bytes.substr(0, size);
}

absl::Status Decode(std::string_view body, IndexBatch& batch) {
  while (body.size() >= sizeof(ChangeHeader)) {
    const auto header = Take<ChangeHeader>(body);
    const uint64_t key_bytes = be32toh(header.key_bytes);
    const uint64_t value_bytes = be32toh(header.value_bytes);
    if (key_bytes + value_bytes > body.size()) break;
    batch.push_back({std::string(body.substr(0, key_bytes))});
    if (value_bytes > 0) batch.back().value = body.substr(key_bytes, value_bytes);
    body.remove_prefix(key_bytes + value_bytes);
    if (body.empty()) return absl::OkStatus();
  }
  return DamagedIndexError("a record in its journal is malformed");
}

}  // namespace

absl::StatusOr<Journal> Journal::Open(const std::string& path, IndexMode mode,
                                      uint64_t capacity_bytes) {
  const bool create = mode == IndexMode::kCreate;
  Fd file(open(path.c_str(), O_RDWR | O_CLOEXEC | (create ? O_CREAT : 0), 0600));
  const off_t size = file.valid() ? lseek(file.get(), 0, SEEK_END) : -1;
  if (size < 0) return ErrnoError(errno, fmt::format("cannot open {}", path));
  if (create) RETURN_IF_ERROR(SyncParentOf(path));
  // This only saves a copy, so a file system may refuse it.
  fcntl(file.get(), F_SETFL, O_DIRECT);
  return Journal(path, std::move(file), RoundDown(size, kPageBytes), capacity_bytes);
}

absl::StatusOr<IndexBatch> Journal::Read(Lap lap) const {
  const Buffer pages = AllocatePages(file_bytes_ / kPageBytes);
  const ssize_t size = pread(file_.get(), pages.data(), pages.size(), 0);
  if (size != std::ssize(pages)) {
    return ErrnoError(size < 0 ? errno : EIO, fmt::format("cannot read {}", path_));
  }
  IndexBatch batch;
  bool ended = false;
  for (std::string_view rest = pages.view(); !rest.empty();) {
    const std::optional<std::string_view> body = BodyAt(rest, lap);
    // A record is written only once the one before it is durable.
    if (body && ended) return DamagedIndexError("a record in its journal fails its checksum");
    if (body) RETURN_IF_ERROR(Decode(*body, batch));
    ended = !body;
    rest.remove_prefix(body ? RecordBytes(body->size()) : kPageBytes);
  }
  return batch;
}

void Journal::Begin(Lap lap) {
  lap_ = lap;
  end_ = 0;
}

bool Journal::HasRoom(const IndexBatch& batch) const {
  return end_ + RecordBytes(BodyBytes(batch)) <= capacity_bytes_;
}

absl::Status Journal::Append(const IndexBatch& batch) {
  if (batch.empty()) return absl::OkStatus();
  const uint64_t body_bytes = BodyBytes(batch);
  const uint64_t record_end = end_ + RecordBytes(body_bytes);
  const uint64_t write_end =
      record_end > file_bytes_ ? RoundUp(record_end, kGrowthBytes) : record_end;
  const Buffer pages = AllocatePages((write_end - end_) / kPageBytes);

  char* const body = pages.data() + sizeof(RecordHeader);
  char* next = body;
  for (const auto& [key, value] : batch) {
    next = Put(ChangeHeader{htobe32(key.size()), htobe32(value ? value->size() : 0)}, next);
    // Not std::ranges::copy, which g++ 12 makes a loop over bytes when its source is const.
    next += key.copy(next, key.size());
    if (value) next += value->copy(next, value->size());
  }
  std::fill(next, pages.data() + pages.size(), 0);
  Put(RecordHeader{htobe64(Raw(lap_)), htobe32(body_bytes), htobe32(Checksum({body, next}))},
      pages.data());

  const ssize_t size = pwrite(file_.get(), pages.data(), pages.size(), static_cast<off_t>(end_));
  if (size >= 0 && size != std::ssize(pages)) errno = ENOSPC;
  if (size != std::ssize(pages) || fdatasync(file_.get()) != 0) {
    return ErrnoError(errno, fmt::format("cannot write {}", path_));
  }
  end_ = record_end;
  file_bytes_ = std::max(file_bytes_, write_end);
  return absl::OkStatus();
}

}  // namespace redfs::store
