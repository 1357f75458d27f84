// redfs status: the nodes, the space, and how well the data is protected.

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "cli/admin_session.h"
#include "cli/backup.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/reclaim_report.h"
#include "cli/upkeep_report.h"
#include "cli/values.h"
#include "cli/weak_points.h"
#include "proto/space.h"

namespace redfs {
namespace {

struct Summary {
  wire::RecoveryStatus recovery;
  wire::UpkeepStatus upkeep;
  wire::ReclaimStatus reclaim;
  UsableSpace usable;
  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;
  uint64_t shards = 0;
  uint64_t devices_up = 0;
  std::vector<std::string> problems;  // What is wrong now.
  std::vector<std::string> notes;     // What this cluster cannot survive, by its nature.
};

Summary Summarize(const ClusterConfig& config, const ClusterStatus& status,
                  const wire::RecoveryStatus& recovery, const wire::UpkeepStatus& upkeep,
                  const wire::ReclaimStatus& reclaim) {
  Summary summary{.recovery = recovery,
                  .upkeep = upkeep,
                  .reclaim = reclaim,
                  .usable = UsableSpaceOf(status.map),
                  .problems = ProblemsOf(recovery)};
  std::set<std::string> domains_up;
  std::set<std::string> nodes_down;
  for (const DeviceInfo& device : status.map.devices) {
    summary.capacity_bytes += device.capacity_bytes;
    summary.used_bytes += device.used_bytes;
    summary.shards += device.shards;
    if (device.up) {
      ++summary.devices_up;
      domains_up.insert(device.failure_domain);
    } else {
      nodes_down.insert(device.node);
    }
    if (!device.failure.empty()) {
      summary.problems.push_back(fmt::format("Device {} of {} has failed: {}.", ToString(device.id),
                                             device.node, device.failure));
    }
  }
  for (std::string& problem : UpkeepProblems(upkeep))
    summary.problems.push_back(std::move(problem));

  if (reclaim.short_of_space()) {
    summary.problems.emplace_back(
        "Less than a tenth of the space is free: delete files or add nodes.");
  }

  const Geometry& geometry = status.map.geometry;
  if (!nodes_down.empty()) {
    summary.problems.push_back(fmt::format("Down: {}.{}", absl::StrJoin(nodes_down, ", "),
                                           config.local ? " `redfs up` restarts nodes." : ""));
  }
  if (domains_up.size() <= geometry.m) {
    summary.problems.push_back(fmt::format("Writes need {} failure domains, and have {}.",
                                           geometry.m + 1, domains_up.size()));
  } else if (domains_up.size() < geometry.width()) {
    summary.problems.push_back(
        fmt::format("With {} failure domains up, new data is stored as {}+{}.", domains_up.size(),
                    domains_up.size() - geometry.m, geometry.m));
  }
  summary.notes = FindWeakPoints(config, status);
  return summary;
}

// What its node offers. Every node serves TCP clients too.
std::string_view TransportOf(const DeviceInfo& device) {
  return NameOf(device.rdma_addresses.empty() ? TransportKind::kTcp : TransportKind::kRdma);
}

std::string_view StateOf(const DeviceInfo& device) {
  if (!device.up) return "DOWN";
  if (!device.failure.empty()) return "FAILED";
  return device.draining ? "drain" : "up";
}

void PrintStatusAsJson(const ClusterStatus& status, const Summary& summary) {
  JsonArray devices;
  for (const DeviceInfo& device : status.map.devices) {
    JsonArray rdma_addresses;
    for (const std::string& host : device.rdma_addresses) rdma_addresses.push_back(host);
    devices.push_back(JsonObject{{"id", ToString(device.id)},
                                 {"node", device.node},
                                 {"address", device.address},
                                 {"transport", std::string(TransportOf(device))},
                                 {"rdma_addresses", std::move(rdma_addresses)},
                                 {"failure_domain", device.failure_domain},
                                 {"up", device.up},
                                 {"failure", device.failure},
                                 {"draining", device.draining},
                                 {"capacity_bytes", JsonInteger(device.capacity_bytes)},
                                 {"used_bytes", JsonInteger(device.used_bytes)},
                                 {"shards", JsonInteger(device.shards)}});
  }
  JsonArray problems;
  JsonArray notes;
  for (const std::string& problem : summary.problems) problems.push_back(problem);
  for (const std::string& note : summary.notes) notes.push_back(note);
  PrintJson(JsonObject{{"cluster", fmt::format("{:016x}", Raw(status.cluster))},
                       {"k", status.map.geometry.k},
                       {"m", status.map.geometry.m},
                       {"metadata_redundancy", status.metadata_redundancy},
                       {"deletions_held", summary.recovery.has_hold()},
                       {"backup_id", JsonInteger(summary.recovery.backup().id())},
                       {"backup_time", summary.recovery.backup().taken_at().seconds()},
                       {"mounts", JsonInteger(status.mounts)},
                       {"inodes", JsonInteger(status.inodes)},
                       {"pending_file_deletions", JsonInteger(status.pending_file_deletions)},
                       {"pending_shard_deletions", JsonInteger(status.pending_shard_deletions)},
                       {"capacity_bytes", JsonInteger(summary.capacity_bytes)},
                       {"used_bytes", JsonInteger(summary.used_bytes)},
                       {"shards", JsonInteger(summary.shards)},
                       {"usable_bytes", JsonInteger(summary.usable.total_bytes)},
                       {"free_bytes", JsonInteger(summary.usable.free_bytes)},
                       {"upkeep", UpkeepAsJson(summary.upkeep)},
                       {"reclaim", ReclaimAsJson(summary.reclaim)},
                       {"devices", std::move(devices)},
                       {"problems", std::move(problems)},
                       {"notes", std::move(notes)}});
}

void PrintStatusAsText(const ClusterStatus& status, const Summary& summary) {
  const Geometry& geometry = status.map.geometry;
  fmt::print("Cluster   {:016x}\n", Raw(status.cluster));
  fmt::print("Data      {}+{} erasure code, {} of {} devices up\n", geometry.k, geometry.m,
             summary.devices_up, status.map.devices.size());
  fmt::print("{}", UpkeepAsText(summary.upkeep));
  fmt::print("Metadata  {}\n", status.metadata_redundancy);
  fmt::print("Backup    {}\n", DescribeBackups(summary.recovery));
  fmt::print("Space     {} used of {}, parity included; room for {} of files\n",
             FormatSize(summary.used_bytes), FormatSize(summary.capacity_bytes),
             FormatSize(summary.usable.free_bytes));
  fmt::print("{}", ReclaimAsText(summary.reclaim));
  fmt::print("Inodes    {}\nMounts    {}\n", status.inodes, status.mounts);
  if (status.pending_file_deletions + status.pending_shard_deletions > 0) {
    fmt::print("Deleting  {}, {}\n", Counted(status.pending_file_deletions, "file"),
               Counted(status.pending_shard_deletions, "shard"));
  }

  constexpr const char* kRow = "{:<12} {:<12} {:<21} {:<6} {:>10} {:>10} {:>8}  {}\n";
  fmt::print("\n");
  fmt::print(kRow, "NODE", "DOMAIN", "ADDRESS", "STATE", "USED", "SIZE", "SHARDS", "TRANSPORT");
  for (const DeviceInfo& device : status.map.devices) {
    fmt::print(kRow, device.node, device.failure_domain, device.address, StateOf(device),
               FormatSize(device.used_bytes), FormatSize(device.capacity_bytes), device.shards,
               TransportOf(device));
  }
  if (!summary.problems.empty() || !summary.notes.empty()) fmt::print("\n");
  for (const std::string& problem : summary.problems) fmt::print("Problem: {}\n", problem);
  for (const std::string& note : summary.notes) fmt::print("Note: {}\n", note);
}

}  // namespace

absl::Status StatusCommand::Run() const {
  ASSIGN_OR_RETURN(const auto session, AdminSession::Open(source, key_file));
  ASSIGN_OR_RETURN(const auto recovery, session->Await(session->link().Status()));
  auto ask_upkeep =
      session->link().Ask<wire::UpkeepStatus>(wire::META_UPKEEP_STATUS, wire::Empty());
  ASSIGN_OR_RETURN(const auto upkeep, session->Await(std::move(ask_upkeep)));
  auto ask_reclaim =
      session->link().Ask<wire::ReclaimStatus>(wire::META_RECLAIM_STATUS, wire::Empty());
  ASSIGN_OR_RETURN(const auto reclaim, session->Await(std::move(ask_reclaim)));
  ClusterStatus status = session->status();

  // Shorter names first, so that node10 follows node9.
  std::ranges::sort(status.map.devices, {}, [](const DeviceInfo& device) {
    return std::tuple(device.node.size(), std::string_view(device.node), device.id);
  });
  (json ? PrintStatusAsJson : PrintStatusAsText)(
      status, Summarize(session->config(), status, recovery, upkeep, reclaim));
  return absl::OkStatus();
}

}  // namespace redfs
