#include "tests/simulation/stages.h"

#include <algorithm>
#include <array>

#include "proto/meta.pb.h"
#include "proto/reclaim.pb.h"
#include "proto/upkeep.pb.h"
#include "server/meta/keys.h"

namespace redfs::simulation {
namespace {

using Moment = Network::Moment;
using NodeStep = store::SimulatedMachine::Step;

// In the orders of Network::Moment, SimulatedMachine::Step and MetadataDisk::Step.
constexpr std::array kOfCall = {"as the call arrives", "before the answer",
                                "as the answer arrives"};
constexpr std::array kOfNode = {"before a device write",   "after the device writes",
                                "before the device flush", "before the index commit",
                                "after the index commit",  "before a trim"};
constexpr std::array kOfMetadata = {"applied and not synced", "synced"};

constexpr auto kRepair = "repair";
constexpr auto kCompaction = "compaction";
constexpr auto kRedoCommit = "redo release, commit";
constexpr auto kRedoDeletion = "redo release, deletion";
constexpr auto kBackground = "write-back";

template <typename Step, size_t kCount>
const char* Name(const std::array<const char*, kCount>& names, Step step) {
  return names.at(static_cast<size_t>(step));
}

template <typename Message>
Message Parse(const std::string& bytes) {
  Message message;
  REDFS_CHECK(message.ParseFromString(bytes));
  return message;
}

std::vector<Stage> ListStages() {
  std::vector<Stage> stages;
  const auto add = [&](std::initializer_list<const char*> activities,
                       std::span<const char* const> moments) {
    for (const char* activity : activities) {
      for (const char* moment : moments) stages.push_back({activity, moment});
    }
  };
  const auto direct = {"append, stripes", "repair, append", "compaction, append"};
  const auto commits = {"commit", kRedoCommit, "name change"};
  add(direct, kOfCall);
  add(direct, std::span(kOfNode).first(5));
  add({"append, redo", kRedoDeletion, "repair, job", "compaction, job"}, kOfCall);
  add({"append, redo", kRedoDeletion}, std::span(kOfNode).subspan(3, 2));
  add({kBackground}, kOfNode);
  add(commits, kOfCall);
  add(commits, kOfMetadata);
  add({"repair, commit", "compaction, commit"}, kOfMetadata);
  return stages;
}

}  // namespace

const std::vector<Stage>& AllStages() {
  static const std::vector<Stage> stages = ListStages();
  return stages;
}

void StageWatcher::Watch(Cluster& cluster) {
  cluster.network().observer = std::bind_front(&StageWatcher::OnCall, this);
  cluster.on_node_step = std::bind_front(&StageWatcher::OnNodeStep, this);
  cluster.metadata_disk().on_step = std::bind_front(&StageWatcher::OnMetadataStep, this);
}

std::string StageWatcher::ActivityOf(const Network::Exchange& call) {
  if (call.method == wire::META_CHANGE) return "name change";
  if (call.method == wire::UPKEEP_REBUILD) return "repair, job";
  if (call.method == wire::UPKEEP_COPY) return "compaction, job";
  if (call.method == wire::META_COMMIT) {
    return Parse<wire::CommitRequest>(call.request).garbage_size() > 0 ? kRedoCommit : "commit";
  }
  if (call.method != wire::STORE_APPEND) return "";
  if (call.caller != Cluster::kMount) {
    const bool repairs = serving_[call.caller].contains("repair, job");
    if (repairs == serving_[call.caller].contains("compaction, job")) return "";
    return repairs ? "repair, append" : "compaction, append";
  }
  const auto append = Parse<wire::AppendRequest>(call.request);
  if (append.lifetime() != wire::LIFETIME_MINUTES) return "append, stripes";
  redos_.insert({append.shard_origin(), append.shard_serial()});
  return "append, redo";
}

void StageWatcher::OnCall(const Network::Exchange& call, Moment moment) {
  if (call.method == wire::NODE_HEARTBEAT) return OnHeartbeat(call, moment);
  if (moment == Moment::kHandled && !activities_.contains(&call)) return;  // It began unwatched.
  const std::string activity =
      moment == Moment::kHandled ? activities_.extract(&call).mapped() : ActivityOf(call);
  if (moment == Moment::kArrived) activities_[&call] = activity;
  if (activity.empty()) return;
  std::multiset<std::string>& serving = serving_[call.server];
  if (moment == Moment::kArrived) serving.insert(activity);
  if (moment == Moment::kHandled) serving.erase(serving.find(activity));
  if (moment == Moment::kDelivered && activity.ends_with("job")) {
    last_job_ = call.method == wire::UPKEEP_REBUILD ? kRepair : kCompaction;
  }
  reached_({activity, Name(kOfCall, moment)});
}

// The order to delete is in a heartbeat's answer, and the next heartbeat says that it is done.
void StageWatcher::OnHeartbeat(const Network::Exchange& call, Moment moment) {
  const auto has_redo = [this](const auto& shards) {
    return std::ranges::any_of(shards, [this](const wire::ShardOnDevice& shard) {
      return redos_.contains({shard.shard_origin(), shard.shard_serial()});
    });
  };
  if (moment == Moment::kArrived) releasing_.erase(call.caller);
  if (moment == Moment::kDelivered) {
    if (!has_redo(Parse<wire::HeartbeatReply>(call.reply).delete_shards())) return;
    releasing_.insert(call.caller);
  } else if (!has_redo(Parse<wire::Heartbeat>(call.request).deleted())) {
    return;
  }
  reached_({kRedoDeletion, Name(kOfCall, moment)});
}

void StageWatcher::OnNodeStep(size_t node, NodeStep step) {
  const std::string host = Cluster::NodeName(node);
  const char* const moment = Name(kOfNode, step);
  for (const std::string& activity : serving_[host]) reached_({activity, moment});
  if (releasing_.contains(host)) {
    reached_({kRedoDeletion, moment});
  } else if (serving_[host].empty()) {
    reached_({kBackground, moment});
  }
}

void StageWatcher::OnMetadataStep(MetadataDisk::Step step, const MetadataDisk::Batch& batch) {
  const char* const moment = Name(kOfMetadata, step);
  const meta::KeyRange index = meta::keys::AllGroupsOnDevices();
  const bool places_shards = std::ranges::any_of(batch, [&](const auto& change) {
    return change.second && change.first >= index.from && change.first < index.to;
  });
  const std::multiset<std::string>& serving = serving_[Cluster::kMeta];
  for (const std::string& activity : serving) reached_({activity, moment});
  // Only mounts' commits and upkeep place shards.
  if (places_shards && serving.empty()) reached_({last_job_ + ", commit", moment});
}

}  // namespace redfs::simulation
