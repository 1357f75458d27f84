// redfs fsck: prints what is wrong with a cluster's files. redfs confirm: ends the guard's hold.

#include "recovery/fsck.h"

#include <set>
#include <sstream>

#include "absl/strings/escaping.h"
#include "cli/admin_session.h"
#include "cli/json.h"
#include "cli/subcommands.h"
#include "cli/values.h"
#include "proto/upkeep.pb.h"

namespace redfs {
namespace {

using recovery::FsckSummary;
using recovery::Problem;
using recovery::ProblemKind;

std::string ToJson(const JsonObject& object) {
  std::ostringstream text;
  text << toml::json_formatter(object);
  return text.str();
}

// There may be a problem for every file, so they are printed as they come.
class JsonPrinter {
 public:
  void Print(const Problem& problem) {
    JsonObject object{{"kind", NameOf(problem.kind)}, {"detail", Printable(problem.detail)}};
    if (problem.inode != recovery::kNoInode)
      object.insert("inode", JsonInteger(Raw(problem.inode)));
    if (!IsUtf8(problem.path)) {
      object.insert("path", Printable(problem.path));
      object.insert("path_hex", absl::BytesToHexString(problem.path));
    } else if (!problem.path.empty()) {
      object.insert("path", problem.path);
    }
    fmt::print("{}\n{}", std::exchange(begun_, true) ? "," : kOpening, ToJson(object));
  }

  void Finish(const FsckSummary& summary) const {
    JsonObject counts;
    for (const auto& [kind, count] : summary.problems)
      counts.insert(NameOf(kind), JsonInteger(count));
    const JsonObject rest{
        {"ok", summary.ok()},
        {"problem_counts", std::move(counts)},
        {"deletions_held", summary.problems.contains(ProblemKind::kDeletionsHeld)},
        {"damaged_files", JsonInteger(summary.damaged_files)},
        {"degraded_files", JsonInteger(summary.degraded_files)},
        {"inodes", JsonInteger(summary.inodes)},
        {"groups", JsonInteger(summary.groups)},
        {"shards", JsonInteger(summary.named.shards)},
        {"shard_bytes", JsonInteger(summary.named.bytes)},
        {"verified_bytes", JsonInteger(summary.verified_bytes)},
        {"dead_bytes", JsonInteger(summary.dead_bytes)},
        {"orphan_shards", JsonInteger(summary.orphans.shards)},
        {"leaked_bytes", JsonInteger(summary.orphans.bytes)},
        {"uncommitted_shards", JsonInteger(summary.uncommitted.shards)},
        {"uncommitted_bytes", JsonInteger(summary.uncommitted.bytes)},
        {"deleting_shards", JsonInteger(summary.deleting.shards)},
        {"backup_bytes", JsonInteger(summary.backups.bytes)}};
    fmt::print("{}],{}\n", begun_ ? "" : kOpening, ToJson(rest).substr(1));
  }

 private:
  static constexpr const char* kOpening = R"({"problems" : [)";

  bool begun_ = false;
};

void PrintAsText(const Problem& problem) {
  std::string subject;
  if (problem.inode != recovery::kNoInode) {
    subject = problem.path.empty() ? fmt::format("<inode {}>", Raw(problem.inode))
                                   : Printable(problem.path);
    subject += ": ";
  }
  fmt::print("{:<17} {}{}\n", NameOf(problem.kind), subject, Printable(problem.detail));
}

void PrintAsText(const FsckSummary& summary, bool read_data) {
  const auto print = [](const char* label, const recovery::ShardCount& count, const char* what) {
    if (count.shards == 0) return;
    fmt::print("{:<12} {} in {} {}\n", label, FormatSize(count.bytes),
               Counted(count.shards, "shard"), what);
  };
  if (!summary.ok()) fmt::print("\n");
  fmt::print("Checked      {}, {}, {} in {}\n", Counted(summary.inodes, "inode"),
             Counted(summary.groups, "group"), FormatSize(summary.named.bytes),
             Counted(summary.named.shards, "shard"));
  fmt::print("Data         {}\n", read_data
                                      ? FormatSize(summary.verified_bytes) + " read and verified"
                                      : "not read; --data reads it");
  print("Orphans", summary.orphans, "that no file names");
  print("Uncommitted", summary.uncommitted, "of writers that are still at work");
  print("Deleting", summary.deleting, "queued for deletion");
  print("Backups", summary.backups, "of metadata");
  if (summary.ok()) fmt::print("All is sound and fully protected.\n");
}

absl::StatusOr<FsckSummary> Check(AdminSession& session, bool read_data,
                                  std::function<void(const Problem&)> report) {
  auto summary = session.Await(
      recovery::Fsck({session.config().metadata_servers, session.transport_options(), read_data},
                     std::move(report)));
  RETURN_IF_ERROR(Annotate(summary.status(), "the check could not be finished"));
  return summary;
}

struct FsckCommand {
  std::string source;
  std::string key_file;
  bool json = false;
  bool data = false;

  absl::Status Run() const {
    ASSIGN_OR_RETURN(const auto session, AdminSession::Open(source, key_file));
    JsonPrinter printer;
    ASSIGN_OR_RETURN(const FsckSummary summary, Check(*session, data, [&](const Problem& problem) {
                       json ? printer.Print(problem) : PrintAsText(problem);
                     }));
    json ? printer.Finish(summary) : PrintAsText(summary, data);
    if (summary.ok()) return absl::OkStatus();
    fflush(stdout);
    uint64_t problems = 0;
    for (const auto& entry : summary.problems) problems += entry.second;
    return absl::DataLossError(
        fmt::format("problems: {}; damaged files: {}; files not fully protected: {}", problems,
                    summary.damaged_files, summary.degraded_files));
  }
};

struct ConfirmCommand {
  std::string source;
  std::string key_file;
  bool force = false;

  absl::Status Run() const {
    ASSIGN_OR_RETURN(const auto session, AdminSession::Open(source, key_file));
    ASSIGN_OR_RETURN(const wire::RecoveryStatus status, session->Await(session->link().Status()));
    if (!status.has_hold()) {
      fmt::print("Deletions are not held, so there is nothing to confirm.\n");
      return absl::OkStatus();
    }
    bool shards_lacking = true;
    if (!force) {
      ASSIGN_OR_RETURN(const FsckSummary summary, CheckAllDevices(*session));
      RETURN_IF_ERROR(RefuseLoss(summary));
      fmt::print("{} in {} that no file names will be deleted.\n",
                 FormatSize(summary.orphans.bytes), Counted(summary.orphans.shards, "shard"));
      shards_lacking = summary.problems.contains(ProblemKind::kMissingShard) ||
                       summary.problems.contains(ProblemKind::kShortShard);
    }
    RETURN_IF_ERROR(session->Await(session->link().Confirm()));
    fmt::print("Confirmed. Deletion, repair and backups go on.\n");
    if (!shards_lacking) return absl::OkStatus();
    // Repair looks at no device that is sound, so nothing else would tell it of these.
    auto scrub = session->link().Ask<wire::ScrubReply>(wire::META_SCRUB, wire::Empty());
    RETURN_IF_ERROR(
        Annotate(session->Await(std::move(scrub)).status(),
                 "run `redfs scrub` to find missing shards, since none could be started"));
    fmt::print("A scrub has begun, to find the shards that are missing.\n");
    return absl::OkStatus();
  }

  // A device that comes up meanwhile may hold moved shards that the check has not seen.
  static absl::StatusOr<FsckSummary> CheckAllDevices(AdminSession& session) {
    ASSIGN_OR_RETURN(const ClusterMap before, session.Await(session.link().Map()));
    ASSIGN_OR_RETURN(FsckSummary summary, Check(session, false, [](const Problem&) {}));
    ASSIGN_OR_RETURN(const ClusterMap after, session.Await(session.link().Map()));
    if (std::ranges::includes(SoundDevices(before), SoundDevices(after))) return summary;
    return absl::AbortedError("a device came up during the check; run this again");
  }

  static std::set<DeviceId> SoundDevices(const ClusterMap& map) {
    std::set<DeviceId> sound;
    for (const DeviceInfo& device : map.devices) {
      if (device.up && device.failure.empty()) sound.insert(device.id);
    }
    return sound;
  }

  static absl::Status RefuseLoss(const FsckSummary& summary) {
    if (summary.moved_shards > 0) {
      return absl::FailedPreconditionError(
          "some shards are on other devices than this metadata says, and would be deleted\n"
          "A restore finds them: see `redfs restore --help`. To go on anyway, add --force.");
    }
    const bool nodes_down = summary.problems.contains(ProblemKind::kNodeDown);
    if ((nodes_down || summary.problems.contains(ProblemKind::kDeviceFailed)) &&
        summary.problems.contains(ProblemKind::kUnreadable)) {
      return absl::FailedPreconditionError(
          "devices have failed or their nodes are down, and they may hold the shards that "
          "unreadable files lack\nBring them back, or remove them or those files. To go on "
          "anyway, add --force.");
    }
    if (nodes_down && summary.named.bytes == 0) {
      return absl::FailedPreconditionError(
          "data nodes are down, and this metadata names no shard on those that answer, so it "
          "might delete everything\nStart them first. To go on anyway, add --force.");
    }
    // Metadata that accounts for less than half of the data is most likely not what is meant.
    const uint64_t unnamed = summary.orphans.bytes + summary.uncommitted.bytes;
    if (unnamed <= summary.named.bytes) return absl::OkStatus();
    return absl::FailedPreconditionError(fmt::format(
        "this metadata names {} of what the data nodes hold, and the other {} would be deleted\n"
        "If better metadata exists, see `redfs restore --help`. To go on anyway, add --force.",
        FormatSize(summary.named.bytes), FormatSize(unnamed)));
  }
};

}  // namespace

void AddFsck(CommandLine& program) {
  CommandLine& line = program.AddSubcommand(
      "fsck", "Check names, layouts and shards against each other",
      R"(It runs while the cluster is in use, and changes nothing. It names each affected file, and
exits with 0 only if all is sound and fully protected. Large clusters need room in $TMPDIR.

Examples:
  redfs fsck /srv/redfs/cluster.toml
  redfs fsck meta1:7400 --keyfile cluster.key --data --json)");
  auto& fsck = line.Bind<FsckCommand>();
  line.AddCluster(&fsck.source, &fsck.key_file);
  line.AddFlag("--data", &fsck.data, "Also read every byte, and verify checksums and parity");
  line.AddJsonFlag(&fsck.json);
}

void AddConfirm(CommandLine& program) {
  CommandLine& line = program.AddSubcommand(
      "confirm", "Accept metadata that is restored, old or new, and let deletions go on",
      R"(While the metadata is not what the data nodes last worked with, no shard is deleted,
repaired or moved. After this command, every shard that it does not name is deleted for good.

Example:
  redfs fsck /srv/redfs/cluster.toml; redfs confirm /srv/redfs/cluster.toml)");
  auto& confirm = line.Bind<ConfirmCommand>();
  line.AddCluster(&confirm.source, &confirm.key_file);
  line.AddFlag("--force", &confirm.force, "Confirm even if data that is wanted may be deleted");
}

}  // namespace redfs
