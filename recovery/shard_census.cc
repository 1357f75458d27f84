#include "recovery/shard_census.h"

#include "proto/meta_wire.h"

namespace redfs::recovery {

std::optional<StoredGroup> ParseGroup(const std::string& value) {
  wire::GroupRecord record;
  if (!record.ParseFromString(value)) return std::nullopt;
  absl::StatusOr<Group> group = FromWire(record.group());
  if (!group.ok()) return std::nullopt;
  return StoredGroup{*std::move(group), record.live_bytes()};
}

void ShardCensus::AddGroup(InodeId inode, const Group& group) {
  for (const ShardLocation& location : group.Shards()) {
    facts_.Add({location.shard.serial,
                location.shard.origin,
                location.device,
                Fact::kNamed,
                group.BytesIn(location),
                {inode, group.id}});
  }
}

void ShardCensus::AddQueued(const ShardLocation& location) {
  facts_.Add({location.shard.serial, location.shard.origin, location.device, Fact::kQueued});
}

Task<absl::Status> ShardCensus::AddDevice(NodeDirectory& nodes, DeviceId device) {
  CO_ASSIGN_OR_RETURN(const auto node, co_await nodes.Connect(device));
  ShardLister lister(device);
  while (true) {
    CO_ASSIGN_OR_RETURN(const auto page, co_await lister.Next(*node));
    if (page.empty()) co_return absl::OkStatus();
    for (const ListedShard& shard : page) {
      facts_.Add({shard.id.serial,
                  shard.id.origin,
                  device,
                  Fact::kHeld,
                  shard.length,
                  {shard.inode, {}},
                  shard.writer});
    }
  }
}

absl::Status ShardCensus::ForEach(const std::function<void(const CountedShard&)>& visit) {
  for (uint64_t next = 0; next < facts_.size() && facts_.status().ok();) visit(Gather(next));
  return facts_.status();
}

absl::StatusOr<std::vector<CountedShard>> ShardCensus::Find(InodeId inode, uint64_t serial,
                                                            std::optional<uint64_t> origin) {
  std::vector<CountedShard> found;
  for (uint64_t next = facts_.LowerBound({serial, origin.value_or(0)}); next < facts_.size();) {
    const CountedShard shard = Gather(next);
    const ShardId id = shard.location.shard;
    if (id.serial != serial || id.origin != origin.value_or(id.origin)) break;
    if (shard.held && shard.held->inode == inode) found.push_back(shard);
  }
  RETURN_IF_ERROR(facts_.status());
  return found;
}

CountedShard ShardCensus::Gather(uint64_t& next) {
  const auto location_of = [](const Fact& fact) {
    return ShardLocation{fact.device, {fact.origin, fact.serial}};
  };
  CountedShard shard{location_of(facts_[next])};
  for (; next < facts_.size(); ++next) {
    const Fact fact = facts_[next];
    if (location_of(fact) != shard.location) break;
    if (fact.kind == Fact::kHeld) {
      shard.held = {shard.location.shard, fact.owner.inode, fact.writer, fact.length};
    } else if (fact.kind == Fact::kNamed) {
      shard.named_by = fact.owner;
      shard.needed_bytes = fact.length;
    } else {
      shard.queued = true;
    }
  }
  return shard;
}

Task<absl::StatusOr<std::optional<uint64_t>>> LengthOf(NodeDirectory& nodes,
                                                       ShardLocation location) {
  std::optional<uint64_t> length;
  const auto node = co_await nodes.Connect(location.device);
  if (absl::IsNotFound(node.status())) co_return length;
  CO_RETURN_IF_ERROR(node.status());
  ShardLister lister(location.device, location.shard);
  const auto page = co_await lister.Next(**node, 1);
  if (absl::IsNotFound(page.status())) co_return length;
  CO_RETURN_IF_ERROR(page.status());
  if (!page->empty() && page->front().id == location.shard) length = page->front().length;
  co_return length;
}

}  // namespace redfs::recovery
