#include "server/meta/move_plan.h"

#include <algorithm>

#include "proto/meta_wire.h"
#include "server/meta/chores.h"
#include "server/meta/file_table.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"

namespace redfs::meta {
namespace {

// A plan ends at the first block boundary past any of these. The first three bound its message, and
// the others its transaction.
constexpr uint64_t kPlanBytes = 60 * kMiB;
constexpr size_t kPlanExtents = kMaxDeltaExtents;
constexpr size_t kPlanGroups = 4096;
constexpr size_t kPlanBlocks = 2048;
constexpr size_t kPlanRewrittenExtents = 256 * 1024;

constexpr size_t kBlocksPerPage = 16;
constexpr size_t kMaxVictims = 4096;

struct BlockPage {
  std::map<uint64_t, std::vector<Extent>> blocks;
  std::map<GroupId, wire::GroupRecord> groups;  // Each that they name.
};

Task<absl::StatusOr<BlockPage>> ReadBlockPage(Transaction& transaction, InodeId inode,
                                              uint64_t first, uint64_t end) {
  const KeyRange range = keys::Blocks(inode, first, end);
  CO_ASSIGN_OR_RETURN(const auto stored, co_await transaction.Scan(range, kBlocksPerPage));
  BlockPage page;
  for (const KeyValue& pair : stored) {
    std::vector<Extent>& block = page.blocks[keys::IndexOfBlock(pair.key)];
    CO_ASSIGN_OR_RETURN(block, ParseBlock(pair.value));
    for (const Extent& extent : block) page.groups.try_emplace(extent.group);
  }
  for (auto& entry : page.groups) {
    const std::string key = keys::Group(inode, entry.first);
    CO_ASSIGN_OR_RETURN(auto record, co_await GetRecord<wire::GroupRecord>(transaction, key));
    if (!record) co_return absl::DataLossError("an extent names a group that does not exist");
    entry.second = *std::move(record);
  }
  co_return page;
}

// Returns whether it took anything.
bool TakeSelected(const std::vector<Extent>& block, const BlockPage& page,
                  const Selection& selection, MovePlan& plan) {
  const bool whole = selection.defragment && IsFragmented(block);
  const size_t before = plan.extents.size();
  for (const Extent& extent : block) {
    const wire::GroupRecord& record = page.groups.at(extent.group);
    if (!whole && !selection.empties(record)) continue;
    plan.extents.push_back(extent);
    plan.bytes += extent.length;
    // An open group may have grown since an earlier page.
    const auto [known, is_new] = plan.groups.try_emplace(extent.group, record.group());
    if (!is_new && known->second.length() < record.group().length()) known->second = record.group();
  }
  return plan.extents.size() > before;
}

struct Candidate {
  double live_share = 0;
  uint64_t live_bytes = 0;
  GroupId id;
  wire::BlockRange blocks;
};

void KeepEmptiest(std::vector<Candidate>& candidates) {
  std::ranges::sort(candidates, {}, &Candidate::live_share);
  candidates.resize(std::min(candidates.size(), kMaxVictims));
}

}  // namespace

Task<absl::StatusOr<MovePlan>> PlanMove(KvStore& files, InodeId inode, wire::BlockRange blocks,
                                        const Selection& selection) {
  MovePlan plan{.next_block = blocks.first()};
  const uint64_t end = blocks.end();
  size_t seen_blocks = 0;
  size_t rewritten_extents = 0;
  while (plan.next_block < end) {
    CO_ASSIGN_OR_RETURN(const BlockPage page,
                        co_await Transact(files, ReadBlockPage, inode, plan.next_block, end));
    for (const auto& [index, block] : page.blocks) {
      if (TakeSelected(block, page, selection, plan)) rewritten_extents += block.size();
      plan.next_block = index + 1;
      if (plan.bytes > kPlanBytes || plan.extents.size() >= kPlanExtents ||
          plan.groups.size() >= kPlanGroups || ++seen_blocks == kPlanBlocks ||
          rewritten_extents >= kPlanRewrittenExtents) {
        co_return plan;
      }
    }
    if (page.blocks.size() < kBlocksPerPage) plan.next_block = end;
    co_await Yield();
  }
  co_return plan;
}

Task<absl::StatusOr<Victims>> ChooseVictims(KvStore& files, InodeId inode, GroupFilter filter,
                                            uint64_t budget_bytes) {
  std::vector<Candidate> candidates;
  const std::function<void(const wire::GroupRecord&)> consider = [&](const auto& record) {
    if (!filter(record)) return;
    const uint64_t live = record.live_bytes();
    candidates.push_back({static_cast<double>(live) / static_cast<double>(record.group().length()),
                          live, IdFromWire<GroupId>(record.group().id()), record.blocks()});
    if (candidates.size() == 2 * kMaxVictims) KeepEmptiest(candidates);
  };
  CO_RETURN_IF_ERROR(co_await ForEachGroup(files, inode, consider));
  KeepEmptiest(candidates);

  Victims victims;
  uint64_t bytes = 0;
  for (const Candidate& candidate : candidates) {
    // Half is left for the round before, whose shards may not have gone yet, unless one needs more.
    if (bytes + candidate.live_bytes > (bytes == 0 ? budget_bytes : budget_bytes / 2)) continue;
    bytes += candidate.live_bytes;
    victims.groups.push_back(candidate.id);
    Cover(victims.blocks, candidate.blocks);
  }
  std::ranges::sort(victims.groups);
  co_return victims;
}

Task<absl::Status> ForEachGroup(KvStore& files, InodeId inode,
                                std::function<void(const wire::GroupRecord&)> visit) {
  KeyPager pager(files, keys::GroupsOf(inode));
  while (!pager.done()) {
    CO_ASSIGN_OR_RETURN(const std::vector<KeyValue> page, co_await pager.Next());
    for (const KeyValue& pair : page) {
      CO_ASSIGN_OR_RETURN(const auto record, ParseRecord<wire::GroupRecord>(pair.value));
      visit(record);
    }
  }
  co_return absl::OkStatus();
}

}  // namespace redfs::meta
