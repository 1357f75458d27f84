#include "server/meta/repairer.h"

#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "base/metrics.h"
#include "server/meta/name_tree.h"

namespace redfs::meta {
namespace {

using namespace std::chrono_literals;

Gauge degraded_groups("meta_degraded_groups");  // Those that lack a shard.
Gauge unreadable_groups("meta_unreadable_groups");

constexpr Duration kRepairTick = 200ms;

// Surveys are repeated because files are deleted, and because a writer may yet commit a group on a
// device that has just gone. However large the cluster, they take a bounded part of the time.
constexpr Duration kWatchfulPeriod = 1s;
constexpr Duration kWatchfulFor = 30s;  // After trouble or a change.
constexpr Duration kCalmPeriod = 30s;
constexpr int kRestPerSurveyTime = 10;

constexpr Duration kFirstRetryDelay = 250ms;
constexpr Duration kLongestRetryDelay = 30s;

// For this long, a mount that has yet to hear of a drain may put new groups on the node.
constexpr Duration kStaleMapLimit = 8s;

constexpr size_t kMaxClosingFiles = 256;

}  // namespace

void Repairer::Survey::Add(const TroubledGroup& troubled) {
  const GroupHealth& health = troubled.health;
  if (health.lacking > 0) {
    lacking.resize(std::max<size_t>(lacking.size(), health.lacking));
    ++lacking[health.lacking - 1];
  }
  if (health.unreadable) {
    ++unreadable;
  } else if (health.is_due()) {
    ++due[health.spare];
  } else if (health.lacking > 0) {
    ++waiting;
  }
  std::set<std::string> nodes;
  for (const ShardLocation& shard : troubled.group.Shards()) {
    const DeviceInfo* device = devices->Find(shard.device);
    if (device != nullptr && device->draining) nodes.insert(device->node);
  }
  for (const std::string& node : nodes) ++draining[node];
}

uint64_t Repairer::Survey::due_groups() const {
  uint64_t groups = 0;
  for (const auto& [spare, count] : due) groups += count;
  return groups;
}

void Repairer::Start() {
  tasks_.Spawn(KeepSurveying());
  tasks_.Spawn(KeepWorking());
}

Task<> Repairer::Stop() {
  wake_.NotifyAll();
  co_await tasks_.Stop();
  degraded_groups.Set(0);
  unreadable_groups.Set(0);
}

bool Repairer::IsCurrent() {
  return survey_.devices && survey_.damage_notes == mover_.damage_notes() &&
         survey_.devices->SameStates(*mover_.Devices());
}

bool Repairer::idle() { return IsCurrent() && survey_.due_groups() <= last_round_.stuck; }

void Repairer::Report(wire::UpkeepStatus& status) {
  const std::shared_ptr<const DeviceStates> devices = mover_.Devices(/*fresh=*/true);
  status.set_surveyed(IsCurrent());
  status.mutable_groups_lacking()->Add(survey_.lacking.begin(), survey_.lacking.end());
  status.set_unreadable_groups(survey_.unreadable);
  status.set_waiting_groups(survey_.waiting);
  status.set_due_groups(survey_.due_groups());
  status.set_stuck_groups(std::min(last_round_.stuck, survey_.due_groups()));
  if (status.stuck_groups() > 0) status.set_stuck_reason(fmt::format("{}", last_round_.cause));

  std::map<std::string, uint64_t> draining;
  for (const DeviceInfo& device : devices->map().devices) {
    if (!device.draining) continue;
    const auto counted = survey_.draining.find(device.node);
    draining[device.node] = counted != survey_.draining.end() ? counted->second : 0;
  }
  for (const auto& [node, groups] : draining) {
    wire::DrainStatus& drain = *status.add_drains();
    drain.set_node(node);
    drain.set_groups_left(groups);
    drain.set_done(status.surveyed() && groups == 0 &&
                   context_.nodes.DrainingSince(node) + kStaleMapLimit <= survey_.began_at);
  }
}

Task<> Repairer::KeepSurveying() {
  Instant watchful_until;
  Instant earliest;
  Instant due_at;
  LogLimiter limiter;
  while (co_await tasks_.Sleep(kRepairTick)) {
    const Instant start = Clock::now();
    const bool changed = !IsCurrent();
    if (start < (changed || surveys_done_ < surveys_wanted_ ? earliest : due_at)) continue;

    const uint64_t number = ++surveys_begun_;
    absl::StatusOr<Survey> survey = co_await TakeSurvey();
    const Instant end = Clock::now();
    earliest = end + (survey.ok() ? end - start : kWatchfulPeriod);
    if (survey.ok()) {
      if (changed || !survey->lacking.empty() || !survey->due.empty()) {
        watchful_until = end + kWatchfulFor;
      }
      Publish(*std::move(survey));
      surveys_done_ = number;
      wake_.NotifyAll();
    } else if (!tasks_.stopping() && !absl::IsUnavailable(survey.status()) && limiter.Allow()) {
      LogError("cannot look for groups to repair: {}", survey.status());
    }
    due_at = end + std::max(end < watchful_until ? kWatchfulPeriod : kCalmPeriod,
                            kRestPerSurveyTime * (end - start));
  }
}

Task<absl::StatusOr<Repairer::Survey>> Repairer::TakeSurvey() {
  Survey survey{
      .devices = mover_.Devices(), .damage_notes = mover_.damage_notes(), .began_at = Clock::now()};
  TroubledGroups walk(context_.stores, survey.devices);
  while (!walk.done()) {
    if (tasks_.stopping()) co_return absl::CancelledError("the server is stopping");
    CO_ASSIGN_OR_RETURN(const auto page, co_await walk.Next());
    for (const TroubledGroup& troubled : page) survey.Add(troubled);
  }
  co_return survey;
}

void Repairer::Publish(Survey survey) {
  if (survey_.due.empty() && !survey.due.empty()) {
    LogInfo("{} groups have shards to repair or to move", survey.due_groups());
  }
  if (!survey_.lacking.empty() && survey.lacking.empty()) LogInfo("no group lacks a shard now");
  if (survey_.unreadable == 0 && survey.unreadable > 0) {
    LogError("{} groups lack too many shards to be read or repaired", survey.unreadable);
  }
  if (!survey_.devices || !survey.devices->SameStates(*survey_.devices)) {
    last_round_ = {};
    retry_now_ = true;
  }
  if (survey.due_groups() > survey_.due_groups()) retry_now_ = true;
  if (survey.due.empty()) last_round_ = {};
  degraded_groups.Set(std::reduce(survey.lacking.begin(), survey.lacking.end()));
  unreadable_groups.Set(survey.unreadable);
  survey_ = std::move(survey);
}

Task<> Repairer::KeepWorking() {
  Duration delay = kFirstRetryDelay;
  Instant retry_at;
  while (!tasks_.stopping()) {
    if (survey_.due.empty() || (!retry_now_ && Clock::now() < retry_at)) {
      const Duration pause = survey_.due.empty() ? kCalmPeriod : kRepairTick;
      co_await wake_.WaitFor(pause);
      continue;
    }
    if (std::exchange(retry_now_, false)) delay = kFirstRetryDelay;

    Round round;
    absl::Status status;
    const CountBySpare due = survey_.due;
    for (auto level = due.begin(); level != due.end() && status.ok(); ++level) {
      TaskScope jobs;
      status = co_await WorkOn(level->first, round, jobs);
      co_await jobs.Join();
    }
    if (tasks_.stopping()) break;
    if (absl::IsAborted(status)) continue;  // More urgent work has come up.

    round.cause.Update(status);
    if (!round.cause.ok() && round.cause != last_round_.cause) {
      LogWarning("{} groups cannot be repaired or moved at present: {}", round.stuck, round.cause);
    }
    delay = round.done > 0 ? kFirstRetryDelay : std::min(2 * delay, kLongestRetryDelay);
    retry_at = Clock::now() + (round.cause.ok() ? kFirstRetryDelay : delay);
    co_await AwaitSurvey();
    // What failed while others succeeded is most likely to succeed next time.
    if (round.done > 0 || retry_now_) round.stuck = 0;
    last_round_ = survey_.due.empty() ? Round() : std::move(round);
  }
}

// Waits for a survey that begins after this call.
Task<> Repairer::AwaitSurvey() {
  surveys_wanted_ = surveys_begun_ + 1;
  while (surveys_done_ < surveys_wanted_ && !tasks_.stopping()) co_await wake_.Wait();
}

Task<absl::Status> Repairer::WorkOn(int spare, Round& round, TaskScope& jobs) {
  const std::shared_ptr<const DeviceStates> devices = mover_.Devices();
  const uint64_t first_survey = surveys_begun_ + 1;
  TroubledGroups walk(context_.stores, devices);
  while (!walk.done() && !tasks_.stopping()) {
    CO_ASSIGN_OR_RETURN(auto page, co_await walk.Next());
    for (TroubledGroup& troubled : page) {
      // A node may have come back, or another have gone.
      const bool resurveyed = surveys_done_ >= first_survey;
      if (resurveyed && (!survey_.devices->SameStates(*devices) || IsOvertaken(spare, round))) {
        co_return absl::AbortedError("the survey has changed");
      }
      if (troubled.health.spare == spare && troubled.health.is_due() && !tasks_.stopping()) {
        co_await Begin(std::move(troubled), round, jobs);
      }
    }
  }
  co_return absl::OkStatus();
}

// Whether some group is more urgent than these, and is not one that the round has tried.
bool Repairer::IsOvertaken(int spare, const Round& round) const {
  return std::any_of(survey_.due.begin(), survey_.due.lower_bound(spare), [&](const auto& level) {
    const auto tried = round.left.find(level.first);
    return tried == round.left.end() || level.second > tried->second;
  });
}

Task<> Repairer::Begin(TroubledGroup troubled, Round& round, TaskScope& jobs) {
  const int spare = troubled.health.spare;
  absl::StatusOr<Group> after = co_await Plan(troubled);
  if (!after.ok()) {
    ++round.left[spare];
    ++round.stuck;
    round.cause.Update(after.status());
    co_return;
  }
  const bool is_repair = troubled.health.lacking > 0;
  const UpkeepPriority priority = is_repair ? UpkeepPriority::kRepair : UpkeepPriority::kRoutine;
  UpkeepGate::Turn turn = co_await context_.gate.Enter(priority);
  if (!turn) co_return;
  if (troubled.group.closed) {
    ShardMove move{troubled.inode, std::move(troubled.group), *std::move(after),
                   std::move(troubled.health.states)};
    jobs.Spawn(Replace(std::move(move), spare, std::move(turn), round));
    co_return;
  }
  ++round.left[spare];
  if (closing_.size() < kMaxClosingFiles && closing_.insert(troubled.inode).second) {
    tasks_.Spawn(Close(troubled.inode, /*may_fence=*/is_repair));
  }
}

// A shard keeps to the class of the others. Only if that leaves it no place, and the file's policy
// names no class, does it go elsewhere.
Task<absl::StatusOr<Group>> Repairer::Plan(const TroubledGroup& troubled) {
  const std::shared_ptr<const DeviceStates> devices = mover_.Devices();
  const auto plan_for = [&](const std::optional<std::string>& device_class) {
    return PlanRepair(troubled.group, troubled.health, *devices, device_class, mover_.random());
  };
  const absl::StatusOr<Group> alike = plan_for(ClassOfGroup(troubled.group, *devices));
  if (alike.ok()) co_return alike;
  const absl::StatusOr<Group> anywhere = plan_for(std::nullopt);
  if (!anywhere.ok()) co_return anywhere;
  const auto inode = co_await Transact(context_.stores.names(), ReadInode, troubled.inode);
  co_return inode.ok() && inode->record().policy().device_class().empty() ? anywhere : alike;
}

Task<> Repairer::Replace(ShardMove move, int spare, UpkeepGate::Turn turn, Round& round) {
  const InodeId inode = move.inode;
  const absl::StatusOr<bool> replaced = co_await mover_.Run(std::move(move));
  turn.reset();
  if (replaced.ok()) {
    ++round.done;
    co_return;
  }
  ++round.left[spare];
  ++round.stuck;
  round.cause.Update(Annotate(replaced.status(), fmt::format("inode {}", Raw(inode))));
}

Task<> Repairer::Close(InodeId inode, bool may_fence) {
  const absl::Status closed = co_await context_.delegations.CloseGroups(inode, may_fence);
  closing_.erase(inode);
  if (closed.ok()) {
    retry_now_ = true;
  } else if (ErrnoOf(closed) != ESTALE && !absl::IsCancelled(closed)) {
    LogWarning("cannot close the groups of inode {}: {}", Raw(inode), closed);
  }
}

}  // namespace redfs::meta
