// redfs backup: copies the metadata of a running cluster to its data nodes, or to a file.

#include "cli/backup.h"

#include "absl/time/time.h"
#include "cli/admin_session.h"
#include "cli/backup_file.h"
#include "cli/json.h"
#include "cli/subcommands.h"
#include "cli/values.h"
#include "server/meta/guard.h"

namespace redfs {
namespace {

struct BackupCommand {
  std::string source;
  std::string key_file;
  std::optional<std::string> file;
  bool json = false;

  absl::Status Run() const {
    if (file && file->empty()) return BadInput("--to needs the name of a file");
    ASSIGN_OR_RETURN(const auto session, AdminSession::Open(source, key_file));
    return file ? ToFile(*session) : ToNodes(*session);
  }

  absl::Status ToNodes(AdminSession& session) const {
    ASSIGN_OR_RETURN(const wire::BackupRecord backup, session.Await(session.link().BackUp()));
    if (json) {
      PrintJson(
          JsonObject{{"id", JsonInteger(backup.id())}, {"bytes", JsonInteger(backup.bytes())}});
    } else {
      fmt::print("The data nodes hold backup {}.\n", Describe(backup));
    }
    return absl::OkStatus();
  }

  absl::Status ToFile(AdminSession& session) const {
    ASSIGN_OR_RETURN(const std::unique_ptr<FileSink> sink, FileSink::Create(*file));
    ASSIGN_OR_RETURN(const meta::Stores snapshot, session.Await(session.link().OpenSnapshot()));
    RETURN_IF_ERROR(session.Await(meta::WriteBackup(snapshot, *sink)));
    RETURN_IF_ERROR(sink->Finish());
    if (json) {
      PrintJson(JsonObject{{"file", Printable(*file)}, {"bytes", JsonInteger(sink->bytes())}});
    } else {
      fmt::print("Wrote {} to {}.\n", FormatSize(sink->bytes()), Printable(*file));
    }
    return absl::OkStatus();
  }
};

}  // namespace

std::string FormatTime(const wire::Time& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", absl::FromUnixSeconds(time.seconds()),
                          absl::UTCTimeZone());
}

std::string Describe(const wire::BackupRecord& backup) {
  return fmt::format("{} of {}, {}", backup.id(), FormatTime(backup.taken_at()),
                     FormatSize(backup.bytes()));
}

std::string DescribeBackups(const wire::RecoveryStatus& status) {
  const std::string latest = status.has_backup() ? Describe(status.backup()) : "none yet";
  if (status.backup_interval_ms() == 0) return latest + "; no schedule";
  return fmt::format("{}; every {} while it changes", latest,
                     absl::FormatDuration(absl::Milliseconds(status.backup_interval_ms())));
}

std::vector<std::string> ProblemsOf(const wire::RecoveryStatus& status) {
  std::vector<std::string> problems;
  if (status.has_hold()) problems.push_back(meta::Describe(status.hold()));
  if (!status.backup_failure().empty()) {
    problems.push_back(
        fmt::format("The last metadata backup failed: {}.", status.backup_failure()));
  }
  return problems;
}

void AddBackup(CommandLine& program) {
  CommandLine& line = program.AddSubcommand(
      "backup", "Back up the metadata to the data nodes, or to a file",
      R"(It runs while the cluster is in use. A backup holds names, attributes, layouts and the
contents of files up to 4 KiB, but no other data. The metadata server also takes one on a schedule.

Examples:
  redfs backup /srv/redfs/cluster.toml
  redfs backup /srv/redfs/cluster.toml --to /backups/redfs.bak)");
  auto& backup = line.Bind<BackupCommand>();
  line.AddCluster(&backup.source, &backup.key_file);
  line.AddOption("--to", "FILE", &backup.file, "Write this file, and nothing to the data nodes");
  line.AddJsonFlag(&backup.json);
}

}  // namespace redfs
