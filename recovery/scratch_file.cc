#include "recovery/scratch_file.h"

#include <fcntl.h>

#include <cstdlib>

#include "base/check.h"

namespace redfs::recovery {
namespace {

constexpr size_t kBlockSize = 16 * kKiB;
constexpr size_t kTailBytes = kMiB;
constexpr size_t kCachedBlocks = 4 * ScratchFile::kReaders;

const char* Directory() {
  const char* given = getenv("TMPDIR");
  return given != nullptr && *given != '\0' ? given : "/var/tmp";
}

}  // namespace

uint64_t ScratchFile::Append(std::string_view bytes) {
  const uint64_t offset = size();
  tail_ += bytes;
  if (tail_.size() >= kTailBytes) Spill();
  return offset;
}

void ScratchFile::Read(uint64_t offset, std::span<char> destination) {
  REDFS_CHECK(offset + destination.size() <= size());
  while (!destination.empty()) {
    const bool spilled = offset < spilled_bytes_;
    const std::string& source = spilled ? Block(offset / kBlockSize) : tail_;
    const size_t count = source.copy(destination.data(), destination.size(),
                                     spilled ? offset % kBlockSize : offset - spilled_bytes_);
    offset += count;
    destination = destination.subspan(count);
  }
}

std::string ScratchFile::Read(uint64_t offset, size_t size) {
  std::string bytes(size, '\0');
  Read(offset, bytes);
  return bytes;
}

void ScratchFile::Spill() {
  if (!file_.valid() && status_.ok()) {
    file_ = Fd(open(Directory(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
    if (!file_.valid()) Fail(errno);
  }
  const size_t size = RoundDown(tail_.size(), kBlockSize);
  for (size_t done = 0; done < size && status_.ok();) {
    const ssize_t count = write(file_.get(), tail_.data() + done, size - done);
    if (count < 0) Fail(errno);
    done += count;
  }
  spilled_bytes_ += size;
  tail_.erase(0, size);
}

const std::string& ScratchFile::Block(uint64_t index) {
  if (const auto found = cache_.find(index); found != cache_.end()) return found->second;
  if (cache_.size() == kCachedBlocks) cache_.clear();
  std::string& block = cache_[index];
  block.resize(kBlockSize);
  if (status_.ok()) {
    const ssize_t count = pread(file_.get(), block.data(), kBlockSize, index * kBlockSize);
    if (count != std::ssize(block)) Fail(count < 0 ? errno : EIO);
  }
  return block;
}

void ScratchFile::Fail(int error) {
  status_ = ErrnoError(
      error, fmt::format("a scratch file in {} (set TMPDIR to a folder with room)", Directory()));
}

}  // namespace redfs::recovery
