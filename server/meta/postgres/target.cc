#include "server/meta/postgres/target.h"

#include <libpq-fe.h>

#include <algorithm>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace redfs::meta::postgres {
namespace {

absl::Status Malformed() {
  return absl::InvalidArgumentError(
      "this is not a PostgreSQL connection string such as postgresql://USER@HOST1,HOST2/DATABASE; "
      "in a password, write @ / % as %40 %2F %25");
}

std::vector<std::string> TakeList(Target::Settings& settings, const std::string& key) {
  const auto entry = settings.extract(key);
  return absl::StrSplit(entry.empty() ? std::string() : entry.mapped(), ',');
}

// An empty host may come from the environment. If it means a Unix socket, sslmode is ignored.
bool IsLocal(const std::string& host) {
  return host.starts_with('/') || host.starts_with('@') || host == "localhost" ||
         host == "127.0.0.1" || host == "::1";
}

// What the string leaves open.
void AddDefaults(Target::Settings& settings, bool local) {
  settings.insert({{"application_name", "redfs"},
                   {"connect_timeout", "2"},
                   {"keepalives_idle", "1"},
                   {"keepalives_interval", "1"},
                   {"tcp_user_timeout", "2500"}});
  if (!local && !settings.contains("service")) settings.emplace("sslmode", "require");
  settings["target_session_attrs"] = "read-write";
}

}  // namespace

absl::StatusOr<Target> Target::Parse(const std::string& text) {
  // libpq's own message may quote the password.
  const std::unique_ptr<PQconninfoOption, decltype(&PQconninfoFree)> parsed(
      PQconninfoParse(text.c_str(), nullptr), PQconninfoFree);
  if (parsed == nullptr) return Malformed();
  Settings common;
  for (const PQconninfoOption* option = parsed.get(); option->keyword != nullptr; ++option) {
    if (option->val != nullptr) common[option->keyword] = option->val;
  }
  if (common.empty()) return Malformed();

  std::vector<std::string> names = TakeList(common, "host");
  std::vector<std::string> addresses = TakeList(common, "hostaddr");
  std::vector<std::string> ports = TakeList(common, "port");
  const size_t count = std::max(names.size(), addresses.size());
  for (std::vector<std::string>* list : {&names, &addresses, &ports}) {
    if (list->size() == 1) list->assign(count, std::string(list->front()));
    if (list->size() != count) return Malformed();
  }

  // An unescaped @ or / spills part of a password into these, which are logged.
  const std::string database = common.contains("dbname") ? common["dbname"] : "";
  if (database.find('@') != std::string::npos) return Malformed();
  Target target;
  std::vector<std::string> places;
  for (size_t i = 0; i < count; ++i) {
    if (names[i].find('@', 1) != std::string::npos) return Malformed();
    if (!std::ranges::all_of(ports[i], absl::ascii_isdigit)) return Malformed();
    const std::string& host = addresses[i].empty() ? names[i] : addresses[i];
    Settings& settings = target.hosts_.emplace_back(common);
    settings.insert({{"host", names[i]}, {"hostaddr", addresses[i]}, {"port", ports[i]}});
    AddDefaults(settings, IsLocal(host));
    places.push_back(host.find(':') == std::string::npos ? host : "[" + host + "]");
    if (!ports[i].empty()) places.back() += ":" + ports[i];
  }
  target.name_ = absl::StrJoin(places, ",") + "/" + database;
  return target;
}

}  // namespace redfs::meta::postgres
