#include "recovery/group_check.h"

#include <algorithm>
#include <set>

#include "ec/code.h"
#include "recovery/shard_census.h"

namespace redfs::recovery {
namespace {

constexpr uint64_t kStepBytes = 256 * kKiB;  // Of each shard.

const DeviceInfo* Find(const ClusterMap& map, DeviceId device) {
  const auto found = std::ranges::find(map.devices, device, &DeviceInfo::id);
  return found != map.devices.end() ? &*found : nullptr;
}

// Shards that protect each other: a group's columns, or the replicas of its redo. Each offset is
// one code word across them, in which a shard that has ended counts as zeros.
struct Stripe {
  struct Member {
    ShardLocation location;
    uint64_t needed = 0;
    uint64_t held = 0;  // As far as is known.
    bool reported = false;
    bool sound = false;  // In the step at hand.
    std::string bytes;
  };

  std::vector<Member> members;
  bool replicated = false;
};

std::vector<Stripe> StripesOf(const Group& group) {
  std::vector<Stripe> stripes(1);
  for (uint32_t column = 0; column < group.geometry.width(); ++column) {
    stripes.back().members.push_back({group.Column(column), group.ColumnBytes(column)});
  }
  if (!group.redo) return stripes;
  stripes.push_back({.replicated = true});
  for (const DeviceId device : group.redo->replicas) {
    stripes.back().members.push_back({{device, group.redo->shard}, group.tail_bytes()});
  }
  return stripes;
}

class GroupCheck {
 public:
  GroupCheck(StoreClient& store, const Group& group) : store_(store), group_(group) {}

  Task<GroupVerdict> Run(bool read_data) {
    if (const auto domain = SharedDomain(group_, store_.nodes().map())) {
      Report(ProblemKind::kSharedDomain,
             fmt::format("has two shards in failure domain {}", *domain));
    }
    for (Stripe& stripe : StripesOf(group_)) {
      std::vector<Task<absl::Status>> measures;
      for (Stripe::Member& member : stripe.members) measures.push_back(Measure(member));
      (co_await AllOf(std::move(measures))).IgnoreError();
      CountLosses(stripe);
      const uint64_t end = read_data ? stripe.members.front().needed : 0;  // The longest.
      for (uint64_t offset = 0; offset < end; offset += kStepBytes) {
        co_await Verify(stripe, offset, std::min(kStepBytes, end - offset));
      }
    }
    co_return std::move(verdict_);
  }

 private:
  using Member = Stripe::Member;

  Task<absl::Status> Measure(Member& member) {
    member.sound = member.needed == 0;
    if (member.sound) co_return absl::OkStatus();
    const auto length = co_await LengthOf(store_.nodes(), member.location);
    if (!length.ok()) {
      NoteFailure(member, length.status());
    } else if (!*length) {
      Report(member, ProblemKind::kMissingShard, "is missing");
    } else {
      member.held = **length;
      member.sound = member.held >= member.needed;
      if (!member.sound) {
        Report(member, ProblemKind::kShortShard,
               fmt::format("has {} of its {} bytes", member.held, member.needed));
      }
    }
    co_return absl::OkStatus();
  }

  Task<> Verify(Stripe& stripe, uint64_t offset, uint64_t size) {
    std::vector<Task<absl::Status>> reads;
    for (Member& member : stripe.members) reads.push_back(Read(member, offset, size));
    (co_await AllOf(std::move(reads))).IgnoreError();
    CountLosses(stripe);
    if (!(stripe.replicated ? ReplicasAgree(stripe) : ParityHolds(stripe, size))) {
      Report(ProblemKind::kBadParity,
             fmt::format("has {} at offset {} of its shards",
                         stripe.replicated ? "replicas that differ" : "wrong parity", offset));
    }
  }

  Task<absl::Status> Read(Member& member, uint64_t offset, uint64_t size) {
    member.bytes.assign(size, '\0');
    const uint64_t end = std::min(offset + size, member.needed);
    member.sound = end <= offset;
    if (member.sound || end > member.held) co_return absl::OkStatus();
    ShardRead read;
    read.Add(offset, std::span(member.bytes).first(end - offset));
    const absl::Status status = co_await store_.Read(member.location, read);
    member.sound = status.ok();
    if (member.sound) {
      verdict_.verified_bytes += read.length;
    } else {
      NoteFailure(member, status);
    }
    co_return absl::OkStatus();
  }

  static bool ReplicasAgree(const Stripe& stripe) {
    const auto first = std::ranges::find(stripe.members, true, &Member::sound);
    return std::ranges::all_of(stripe.members, [&](const Member& member) {
      return !member.sound || member.bytes == first->bytes;
    });
  }

  // Computes the other sound columns from the first k of them.
  bool ParityHolds(Stripe& stripe, uint64_t size) {
    std::vector<uint32_t> sources;
    std::vector<uint32_t> targets;
    for (uint32_t column = 0; column < stripe.members.size(); ++column) {
      if (!stripe.members[column].sound) continue;
      (sources.size() < group_.geometry.k ? sources : targets).push_back(column);
    }
    if (targets.empty()) return true;
    computed_.resize(targets.size() * size);
    std::vector<char*> from;
    std::vector<char*> to;
    for (const uint32_t column : sources) from.push_back(stripe.members[column].bytes.data());
    for (size_t i = 0; i < targets.size(); ++i) to.push_back(computed_.data() + i * size);
    ColumnCoder(group_.geometry, sources, targets).Apply(size, from, to);
    for (size_t i = 0; i < targets.size(); ++i) {
      if (std::string_view(to[i], size) != stripe.members[targets[i]].bytes) return false;
    }
    return true;
  }

  void CountLosses(const Stripe& stripe) {
    const uint64_t lost = std::ranges::count(stripe.members, false, &Member::sound);
    if (lost <= group_.geometry.m) return;
    Report(ProblemKind::kUnreadable,
           stripe.replicated
               ? std::string("has no usable copy of its tail")
               : fmt::format("cannot use {} of its {} shards", lost, stripe.members.size()));
  }

  void NoteFailure(Member& member, const absl::Status& status) {
    if (absl::IsUnavailable(status)) {
      member.held = 0;
      Report(member, ProblemKind::kUnreachableShard, "is out of reach");
    } else if (absl::IsNotFound(status)) {
      member.held = 0;
      Report(member, ProblemKind::kMissingShard, "is missing");
    } else {
      Report(member, ProblemKind::kCorruptShard,
             absl::IsDataLoss(status) ? "fails its checksums" : "cannot be read from its device");
    }
  }

  void Report(Member& member, ProblemKind kind, std::string_view what) {
    if (std::exchange(member.reported, true)) return;
    const DeviceInfo* device = Find(store_.nodes().map(), member.location.device);
    verdict_.faults.push_back(
        {kind, fmt::format("shard {} on device {} ({}) {}", ToString(member.location.shard),
                           ToString(member.location.device),
                           device != nullptr ? device->node : "gone", what)});
  }

  // Once for each kind.
  void Report(ProblemKind kind, std::string_view what) {
    if (std::ranges::count(verdict_.faults, kind, &GroupFault::kind) > 0) return;
    verdict_.faults.push_back({kind, fmt::format("group {} {}", ToString(group_.id), what)});
  }

  StoreClient& store_;
  const Group& group_;
  GroupVerdict verdict_;
  std::string computed_;
};

}  // namespace

std::optional<std::string> SharedDomain(const Group& group, const ClusterMap& map) {
  for (const Stripe& stripe : StripesOf(group)) {
    std::set<std::string_view> domains;
    for (const Stripe::Member& member : stripe.members) {
      const DeviceInfo* device = member.needed > 0 ? Find(map, member.location.device) : nullptr;
      if (device != nullptr && !domains.insert(device->failure_domain).second) {
        return device->failure_domain;
      }
    }
  }
  return std::nullopt;
}

Task<GroupVerdict> CheckGroup(StoreClient& store, Group group, bool read_data) {
  GroupCheck check(store, group);
  co_return co_await check.Run(read_data);
}

}  // namespace redfs::recovery
