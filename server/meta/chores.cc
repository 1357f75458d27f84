#include "server/meta/chores.h"

#include <algorithm>
#include <bit>

#include "proto/file.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

constexpr size_t kMaxSeams = kBlockBytes / Geometry{}.stripe_bytes();

// With up to a fifth of each group dead, a 4+2 file takes less than twice its size.
constexpr uint64_t kBytesPerDeadByte = 5;

}  // namespace

bool IsFragmented(const std::vector<Extent>& block) {
  size_t seams = 0;
  for (size_t i = 1; i < block.size(); ++i) seams += block[i - 1].end() == block[i].offset ? 1 : 0;
  return seams > kMaxSeams;
}

bool IsWasteful(const wire::GroupRecord& record) {
  const wire::Group& group = record.group();
  if (!group.closed()) return false;
  const uint64_t dead_bytes = group.length() - record.live_bytes();
  const bool much_is_dead =
      dead_bytes >= kPageBytes && dead_bytes * kBytesPerDeadByte > group.length();
  return much_is_dead || group.has_redo() || record.overhang();
}

wire::BlockRange BlockRangeOf(uint64_t first, uint64_t end) {
  wire::BlockRange range;
  range.set_first(first);
  range.set_end(end);
  return range;
}

void Cover(wire::BlockRange& range, const wire::BlockRange& other) {
  if (other.first() >= other.end()) return;
  if (range.first() >= range.end()) range = other;
  range.set_first(std::min(range.first(), other.first()));
  range.set_end(std::max(range.end(), other.end()));
}

void QueueUntidy(Transaction& transaction, InodeId inode, wire::FileRecord& file,
                 const wire::BlockRange& blocks) {
  if (!file.has_untidy() && !file.has_tidying()) {
    transaction.Put(keys::Chore(kUntidyQueue, inode), "");
  }
  Cover(*file.mutable_untidy(), blocks);
}

void QueueNarrow(Transaction& transaction, InodeId inode, wire::FileRecord& file, uint8_t width) {
  static_assert(kMaxDataShards + kMaxParityShards < 32);
  const uint32_t bit = 1U << width;
  if ((file.narrow_widths() & bit) == 0) transaction.Put(keys::Chore(width, inode), "");
  file.set_narrow_widths(file.narrow_widths() | bit);
}

void DropChores(Transaction& transaction, InodeId inode, const wire::FileRecord& file) {
  if (file.has_untidy() || file.has_tidying()) transaction.Delete(keys::Chore(kUntidyQueue, inode));
  for (uint32_t widths = file.narrow_widths(); widths != 0; widths &= widths - 1) {
    transaction.Delete(keys::Chore(std::countr_zero(widths), inode));
  }
}

}  // namespace redfs::meta
