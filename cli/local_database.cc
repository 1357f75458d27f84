#include "cli/local_database.h"

#include <toml++/toml.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/directories.h"
#include "cli/files.h"
#include "cli/values.h"
#include "server/meta/postgres/target.h"
#include "server/meta/state_directory.h"

namespace redfs {
namespace {

namespace fs = std::filesystem;

// The arguments lie side by side from the program's name on, and that is where `ps` reads them.
absl::Status HideArgument(const std::string& text) {
  ASSIGN_OR_RETURN(const std::string arguments, ReadSmallFile("/proc/self/cmdline"));
  const size_t at = arguments.find(text + '\0');
  if (at != std::string::npos) std::fill_n(program_invocation_name + at, text.size(), 'x');
  return absl::OkStatus();
}

absl::Status WriteDatabaseKey(const std::string& path, const std::string& database) {
  ASSIGN_OR_RETURN(const std::string old_text, ReadSmallFile(path));
  std::ostringstream text;
  text << toml::table{{"database", database}} << '\n';
  for (const absl::string_view line : absl::StrSplit(old_text, '\n', absl::SkipEmpty())) {
    if (NormalizeName(std::string(line.substr(0, line.find('=')))) != "database") {
      text << line << '\n';
    }
  }
  return ReplaceFile(path, text.str(), /*mode=*/0600);
}

}  // namespace

absl::Status AcceptDatabaseArgument(const std::string& database) {
  RETURN_IF_ERROR(HideArgument(database));
  return Annotate(meta::postgres::Target::Parse(database).status(), "--metadata");
}

absl::Status UseDatabase(const LocalCluster& cluster, const std::string& database) {
  const LocalServer server = cluster.Meta();
  RETURN_IF_ERROR(cluster.Configure(server));
  ASSIGN_OR_RETURN(const auto config, LoadMetaConfig(server.config_file()));
  const meta::StateDirectory state(config.options.state_directory);
  const bool has_served = state.UsesDatabase() || fs::exists(state.embedded_store());
  if (config.options.database != database) {
    if (has_served) {
      return BadInput(
          "the cluster in {} keeps its metadata {}\nLeave --metadata out. To move the metadata, "
          "run "
          "`redfs backup --to FILE` and `redfs down`, set `database` in {}, and run `redfs restore "
          "--from FILE`.",
          cluster.directory(), state.UsesDatabase() ? "under another URL" : "in RocksDB",
          server.config_file());
    }
    RETURN_IF_ERROR(WriteDatabaseKey(server.config_file(), database));
  }
  // A server that has lost its folder may go back to its database, but not to an empty one.
  const bool has_data = std::ranges::any_of(cluster.Nodes(), [](const LocalServer& node) {
    return fs::exists(node.directory + "/state");
  });
  if (has_served || !has_data) return absl::OkStatus();
  RETURN_IF_ERROR(MakeDirectory(config.options.state_directory));
  return state.SetUsesDatabase(true);
}

}  // namespace redfs
