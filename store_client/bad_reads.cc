#include "store_client/bad_reads.h"

namespace redfs {
namespace {

constexpr size_t kMaxShards = 1024;
constexpr Duration kMemory = std::chrono::seconds(5);

}  // namespace

void BadReads::Note(const ShardLocation& shard, uint64_t offset, uint64_t length) {
  ForgetIfOld();
  if (entries_.empty()) since_ = Clock::now();
  if (entries_.size() < kMaxShards) entries_.try_emplace(shard, Entry{offset, length});
}

std::vector<DamageReport> BadReads::Take(InodeId inode, const Group& group) {
  std::vector<DamageReport> reports;
  if (entries_.empty()) return reports;
  for (const ShardLocation& shard : group.Shards()) {
    const auto found = entries_.find(shard);
    if (found == entries_.end() || std::exchange(found->second.taken, true)) continue;
    reports.push_back({inode, group.id, shard, found->second.offset, found->second.length});
  }
  ForgetIfOld();
  return reports;
}

void BadReads::ForgetIfOld() {
  if (Clock::now() - since_ > kMemory) entries_.clear();
}

}  // namespace redfs
