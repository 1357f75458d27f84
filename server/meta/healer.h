// Repair, scrub, draining and rebalancing as one part of the server, with the calls that steer
// them.
#pragma once

#include "server/meta/meta_server.h"
#include "server/meta/rebalancer.h"
#include "server/meta/repairer.h"
#include "server/meta/router.h"
#include "server/meta/scrubber.h"

namespace redfs::meta {

class Healer {
 public:
  // Both must outlive it.
  Healer(const UpkeepContext& context, const MetaOptions& options)
      : context_(context), options_(options) {}

  void AddRoutes(Router& router);

  Task<absl::Status> Load();
  void Start();
  Task<> Stop();

  Task<absl::Status> NoteFounders(const wire::Heartbeat& heartbeat) {
    return rebalancer_.NoteFounders(heartbeat);
  }

 private:
  Task<absl::StatusOr<wire::UpkeepStatus>> Status(const wire::Empty& request);
  Task<absl::StatusOr<wire::ScrubReply>> Scrub(const wire::Empty& request);
  Task<absl::StatusOr<wire::Empty>> ReportDamage(const wire::DamageReport& report);
  Task<absl::StatusOr<wire::Empty>> Drain(const wire::DrainRequest& request);
  Task<absl::StatusOr<wire::Empty>> RemoveNode(const wire::RemoveNodeRequest& request);
  absl::Status CheckDrainable(const std::string& node);

  const UpkeepContext& context_;
  const MetaOptions& options_;
  ShardMover mover_{context_, options_.upkeep.repair_delay};
  Repairer repairer_{context_, mover_};
  Rebalancer rebalancer_{context_, mover_, repairer_};
  Scrubber scrubber_{context_, mover_, options_.upkeep.scrub_period, options_.upkeep.repair_delay};
};

}  // namespace redfs::meta
