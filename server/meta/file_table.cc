#include "server/meta/file_table.h"

#include "proto/meta_wire.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

// A range of layout ends at the first block boundary past either of these.
constexpr size_t kRangeBlocks = 256;
constexpr size_t kRangeExtents = 4096;

constexpr size_t kBlocksPerScan = 16;

// Fills in the extents, and the groups that they name.
Task<absl::Status> FillLayout(Transaction& transaction, InodeId inode,
                              const std::vector<Extent>& extents, wire::Layout& layout) {
  *layout.mutable_extents() = ToWire(extents);
  for (const wire::WideId& id : layout.extents().groups()) {
    const std::string key = keys::Group(inode, IdFromWire<GroupId>(id));
    CO_ASSIGN_OR_RETURN(auto record, co_await GetRecord<wire::GroupRecord>(transaction, key));
    if (!record) co_return absl::DataLossError("an extent names a group that does not exist");
    layout.add_groups()->Swap(record->mutable_group());
  }
  co_return absl::OkStatus();
}

// Appends the extents of some blocks from `first` on, and returns the offset that they reach.
Task<absl::StatusOr<uint64_t>> ReadBlocks(Transaction& transaction, InodeId inode, uint64_t first,
                                          const wire::FileRecord& file,
                                          std::vector<Extent>& extents) {
  uint64_t end = DivideUp(file.size(), kBlockBytes);
  uint64_t reached = kMaxFileBytes;
  // Blocks that wait to be trimmed are a hole.
  if (first < file.trim_from() && file.trim_from() < end) {
    end = file.trim_from();
    reached = end * kBlockBytes;
  } else if (first >= file.trim_from()) {
    first = std::max(first, file.trim_to());
  }
  if (first >= end) co_return reached;
  KeyRange range = keys::Blocks(inode, first, end);
  size_t blocks = 0;
  while (true) {
    CO_ASSIGN_OR_RETURN(const auto page, co_await transaction.Scan(range, kBlocksPerScan));
    for (const KeyValue& block : page) {
      if (blocks == kRangeBlocks || extents.size() >= kRangeExtents) {
        co_return keys::IndexOfBlock(block.key) * kBlockBytes;
      }
      CO_ASSIGN_OR_RETURN(const std::vector<Extent> more, ParseBlock(block.value));
      extents.insert(extents.end(), more.begin(), more.end());
      ++blocks;
    }
    if (page.size() < kBlocksPerScan) co_return reached;
    range.SkipPast(page.back().key);
  }
}

}  // namespace

absl::StatusOr<std::vector<Extent>> ParseBlock(const std::string& value) {
  ASSIGN_OR_RETURN(const auto record, ParseRecord<wire::Extents>(value));
  return FromWire(record);
}

Task<absl::StatusOr<std::vector<Extent>>> ReadBlock(Transaction& transaction, InodeId inode,
                                                    uint64_t index) {
  const std::string key = keys::Block(inode, index);
  CO_ASSIGN_OR_RETURN(const std::optional<std::string> value, co_await transaction.Get(key));
  if (!value) co_return std::vector<Extent>();
  co_return ParseBlock(*value);
}

Task<absl::StatusOr<wire::FileRecord>> ReadFile(Transaction& transaction, InodeId inode) {
  CO_ASSIGN_OR_RETURN(auto file,
                      co_await GetRecord<wire::FileRecord>(transaction, keys::File(inode)));
  if (!file) file.emplace().set_epoch(Raw(kFirstEpoch));
  if (file->deleted()) co_return ErrnoError(ESTALE);
  co_return *std::move(file);
}

Task<absl::StatusOr<wire::Content>> ReadContent(Transaction& transaction, InodeId inode) {
  wire::Content content;
  CO_ASSIGN_OR_RETURN(*content.mutable_file(), co_await ReadFile(transaction, inode));
  std::vector<Extent> extents;
  if (content.file().extent_bytes() > 0) {
    if (content.file().size() > kBlockBytes) co_return content;
    CO_ASSIGN_OR_RETURN(extents, co_await ReadBlock(transaction, inode, 0));
    if (extents.size() > kMaxSmallLayoutExtents) co_return content;
  }
  wire::Layout& layout = *content.mutable_layout();
  layout.set_end(kMaxFileBytes);
  CO_RETURN_IF_ERROR(co_await FillLayout(transaction, inode, extents, layout));
  co_return content;
}

Task<absl::StatusOr<wire::Content>> ReadLayout(Transaction& transaction, InodeId inode,
                                               uint64_t offset) {
  wire::Content content;
  CO_ASSIGN_OR_RETURN(*content.mutable_file(), co_await ReadFile(transaction, inode));
  const uint64_t first = std::min(offset, kMaxFileBytes) / kBlockBytes;
  std::vector<Extent> extents;
  CO_ASSIGN_OR_RETURN(const uint64_t end,
                      co_await ReadBlocks(transaction, inode, first, content.file(), extents));
  wire::Layout& layout = *content.mutable_layout();
  layout.set_offset(first * kBlockBytes);
  layout.set_end(end);
  CO_RETURN_IF_ERROR(co_await FillLayout(transaction, inode, extents, layout));
  co_return content;
}

}  // namespace redfs::meta
