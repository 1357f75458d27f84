#include "cli/upkeep_report.h"

#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "cli/values.h"

namespace redfs {
namespace {

bool IsScrubbing(const wire::ScrubRecord& scrub) {
  return scrub.wanted_round() > scrub.finished_round();
}

std::string IsoTime(const wire::Time& time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::FromUnixSeconds(time.seconds()),
                          absl::UTCTimeZone());
}

std::string Protection(const wire::UpkeepStatus& status) {
  std::vector<std::string> parts;
  for (int i = status.groups_lacking_size(); i-- > 0;) {
    if (status.groups_lacking(i) == 0) continue;
    parts.push_back(fmt::format("{} lacking {}", Counted(status.groups_lacking(i), "group"),
                                Counted(i + 1, "shard")));
  }
  if (!status.surveyed()) parts.emplace_back("being counted");
  return parts.empty() ? "all have all their shards" : absl::StrJoin(parts, ", ");
}

}  // namespace

bool IsProtected(const wire::UpkeepStatus& status) {
  return status.surveyed() && status.groups_lacking().empty();
}

JsonObject ScrubAsJson(const wire::ScrubTotals& totals) {
  return JsonObject{{"checked_shards", JsonInteger(totals.checked_shards())},
                    {"checked_bytes", JsonInteger(totals.checked_bytes())},
                    {"damaged_shards", JsonInteger(totals.damaged_shards())},
                    {"skipped_devices", JsonInteger(totals.skipped_devices())}};
}

JsonObject UpkeepAsJson(const wire::UpkeepStatus& status) {
  JsonObject lacking;
  for (int i = 0; i < status.groups_lacking_size(); ++i) {
    if (status.groups_lacking(i) == 0) continue;
    lacking.insert(std::to_string(i + 1), JsonInteger(status.groups_lacking(i)));
  }
  JsonArray drains;
  for (const wire::DrainStatus& drain : status.drains()) {
    drains.push_back(JsonObject{{"node", drain.node()},
                                {"groups_left", JsonInteger(drain.groups_left())},
                                {"done", drain.done()}});
  }
  const wire::ScrubRecord& record = status.scrub();
  JsonObject scrub{{"running", IsScrubbing(record)},
                   {"finished_round", JsonInteger(record.finished_round())}};
  if (IsScrubbing(record)) scrub.insert("current", ScrubAsJson(record.current()));
  if (record.has_finished_at()) {
    scrub.insert("last", ScrubAsJson(record.last()));
    scrub.insert("finished_at", IsoTime(record.finished_at()));
  }
  return JsonObject{{"protected", IsProtected(status)},
                    {"surveyed", status.surveyed()},
                    {"groups_lacking", std::move(lacking)},
                    {"unreadable_groups", JsonInteger(status.unreadable_groups())},
                    {"waiting_groups", JsonInteger(status.waiting_groups())},
                    {"due_groups", JsonInteger(status.due_groups())},
                    {"stuck_groups", JsonInteger(status.stuck_groups())},
                    {"stuck_reason", status.stuck_reason()},
                    {"repaired_shards", JsonInteger(status.repaired_shards())},
                    {"moved_shards", JsonInteger(status.moved_shards())},
                    {"read_bytes", JsonInteger(status.read_bytes())},
                    {"written_bytes", JsonInteger(status.written_bytes())},
                    {"yielding", status.yielding()},
                    {"drains", std::move(drains)},
                    {"rebalancing", status.rebalancing()},
                    {"rebalance_bytes_left", JsonInteger(status.rebalance_bytes_left())},
                    {"confirmed_reports", JsonInteger(status.confirmed_reports())},
                    {"refuted_reports", JsonInteger(status.refuted_reports())},
                    {"scrub", std::move(scrub)}};
}

std::string ScrubAsText(const wire::ScrubTotals& totals) {
  std::string text =
      fmt::format("{} in {} checked, {} damaged", FormatSize(totals.checked_bytes()),
                  Counted(totals.checked_shards(), "shard"), totals.damaged_shards());
  if (totals.skipped_devices() == 0) return text;
  return fmt::format("{}, {} out of reach", text, Counted(totals.skipped_devices(), "device"));
}

std::string UpkeepAsText(const wire::UpkeepStatus& status) {
  const char* const pace = status.yielding() ? " (slowed down for foreground IO)" : "";
  std::string text = fmt::format("Groups    {}\n", Protection(status));
  if (status.due_groups() > 0) {
    text += fmt::format("Repair    {} to go{}\n", Counted(status.due_groups(), "group"), pace);
  }
  if (status.waiting_groups() > 0) {
    text += fmt::format("Waiting   {}, for nodes that may come back\n",
                        Counted(status.waiting_groups(), "group"));
  }
  for (const wire::DrainStatus& drain : status.drains()) {
    std::string progress = Counted(drain.groups_left(), "group") + " to go";
    if (drain.groups_left() == 0) progress = "checking";
    if (drain.done()) progress = "empty, and can be removed";
    text += fmt::format("Drain     {}: {}\n", drain.node(), progress);
  }
  if (status.rebalancing()) {
    text += fmt::format("Balance   {} to move to new devices{}\n",
                        FormatSize(status.rebalance_bytes_left()), pace);
  }
  if (status.repaired_shards() + status.moved_shards() > 0) {
    text += fmt::format("Done      {} rebuilt and {} moved, {} in all\n",
                        Counted(status.repaired_shards(), "shard"), status.moved_shards(),
                        FormatSize(status.written_bytes()));
  }
  const wire::ScrubRecord& scrub = status.scrub();
  if (IsScrubbing(scrub)) {
    text += fmt::format("Scrub     running: {}{}\n", ScrubAsText(scrub.current()), pace);
  } else if (scrub.has_finished_at()) {
    text +=
        fmt::format("Scrub     {}: {}\n", IsoTime(scrub.finished_at()), ScrubAsText(scrub.last()));
  } else {
    text += "Scrub     none yet\n";
  }
  return text;
}

std::vector<std::string> UpkeepProblems(const wire::UpkeepStatus& status) {
  std::vector<std::string> problems;
  if (status.unreadable_groups() > 0) {
    problems.push_back(
        fmt::format("{} cannot be read until nodes come back. `redfs fsck` names the files.",
                    Counted(status.unreadable_groups(), "group")));
  }
  if (status.stuck_groups() > 0) {
    problems.push_back(fmt::format("{} cannot be repaired or moved: {}.",
                                   Counted(status.stuck_groups(), "group"), status.stuck_reason()));
  }
  return problems;
}

}  // namespace redfs
