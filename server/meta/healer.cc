#include "server/meta/healer.h"

#include <algorithm>
#include <set>

namespace redfs::meta {

void Healer::AddRoutes(Router& router) {
  router.ForAnybody(wire::META_UPKEEP_STATUS, *this, &Healer::Status);
  router.ForAnybody(wire::META_SCRUB, *this, &Healer::Scrub);
  router.ForAnybody(wire::META_REPORT_DAMAGE, *this, &Healer::ReportDamage);
  router.ForAnybody(wire::META_DRAIN, *this, &Healer::Drain);
  router.ForAnybody(wire::META_REMOVE_NODE, *this, &Healer::RemoveNode);
}

Task<absl::Status> Healer::Load() {
  CO_RETURN_IF_ERROR(co_await scrubber_.Load());
  co_return co_await rebalancer_.Load();
}

void Healer::Start() {
  repairer_.Start();
  scrubber_.Start();
  if (options_.upkeep.rebalance) rebalancer_.Start();
}

// All at once: one that went on would find the gate shut, and try again and again.
Task<> Healer::Stop() {
  TaskScope stops;
  stops.Spawn(rebalancer_.Stop());
  stops.Spawn(scrubber_.Stop());
  stops.Spawn(repairer_.Stop());
  co_await stops.Join();
}

Task<absl::StatusOr<wire::UpkeepStatus>> Healer::Status(const wire::Empty& /*request*/) {
  wire::UpkeepStatus status;
  repairer_.Report(status);
  rebalancer_.Report(status);
  scrubber_.Report(status);
  status.set_repaired_shards(mover_.totals().repaired_shards);
  status.set_moved_shards(mover_.totals().moved_shards);
  status.set_read_bytes(mover_.totals().read_bytes);
  status.set_written_bytes(mover_.totals().written_bytes);
  status.set_held(context_.gate.held());
  status.set_yielding(context_.nodes.foreground_busy());
  co_return status;
}

Task<absl::StatusOr<wire::ScrubReply>> Healer::Scrub(const wire::Empty& /*request*/) {
  CO_ASSIGN_OR_RETURN(const uint64_t round, co_await scrubber_.StartRound(/*on_demand=*/true));
  wire::ScrubReply reply;
  reply.set_round(round);
  co_return reply;
}

Task<absl::StatusOr<wire::Empty>> Healer::ReportDamage(const wire::DamageReport& report) {
  CO_RETURN_IF_ERROR(co_await scrubber_.Confirm(report));
  co_return wire::Empty();
}

Task<absl::StatusOr<wire::Empty>> Healer::Drain(const wire::DrainRequest& request) {
  if (!request.undo()) CO_RETURN_IF_ERROR(CheckDrainable(request.node()));
  CO_RETURN_IF_ERROR(co_await context_.nodes.SetDraining(request.node(), !request.undo()));
  co_return wire::Empty();
}

Task<absl::StatusOr<wire::Empty>> Healer::RemoveNode(const wire::RemoveNodeRequest& request) {
  CO_RETURN_IF_ERROR(co_await context_.nodes.Remove(request.node()));
  co_return wire::Empty();
}

// A group's shards stay in distinct failure domains, so there must be enough of those left.
absl::Status Healer::CheckDrainable(const std::string& node) {
  const std::shared_ptr<const DeviceStates> devices = mover_.Devices(/*fresh=*/true);
  std::set<std::string> own;
  std::set<std::string> others;
  for (const DeviceInfo& device : devices->map().devices) {
    if (!device.draining) (device.node == node ? own : others).insert(device.failure_domain);
  }
  const Geometry& geometry = options_.geometry;
  if (others.size() >= geometry.width() || std::ranges::includes(others, own)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(fmt::format(
      "without {} there would be {} failure domains, and {}+{} groups need {}; add a node first",
      node, others.size(), geometry.k, geometry.m, geometry.width()));
}

}  // namespace redfs::meta
