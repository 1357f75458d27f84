#include "cli/weak_points.h"

#include <sys/stat.h>

#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "cli/values.h"

namespace redfs {
namespace {

using Domains = std::set<std::string>;

void AddSharedHardware(const ClusterConfig& config, const ClusterMap& map,
                       std::vector<std::string>& notes) {
  Domains all;
  std::map<std::string, Domains> on_disk;
  std::map<std::string, Domains> on_machine;
  for (const DeviceInfo& device : map.devices) {
    all.insert(device.failure_domain);
    for (const std::string& disk : device.node_disks) {
      on_disk[disk].insert(device.failure_domain);
      on_machine[disk.substr(0, disk.find('/'))].insert(device.failure_domain);
    }
  }
  std::set<Domains> told;
  const auto tell = [&](const Domains& domains, const char* what, const char* loss) {
    if (domains.size() < 2 || !told.insert(domains).second) return;
    if (config.local && domains == all && what == std::string_view("disk")) {
      notes.emplace_back(
          "The nodes share one machine and its disk: losing that disk loses all files.");
      return;
    }
    notes.push_back(fmt::format(
        "The failure domains {} share a {}: losing it {}.", absl::StrJoin(domains, ", "), what,
        domains.size() > map.geometry.m ? loss
                                        : fmt::format("counts as {} failures", domains.size())));
  };
  for (const auto& [disk, domains] : on_disk) tell(domains, "disk", "loses files");
  for (const auto& [machine, domains] : on_machine)
    tell(domains, "machine", "makes files unreadable");
}

}  // namespace

bool HasOneMetadataCopy(const ClusterStatus& status) {
  return status.metadata_redundancy.find("one copy") != std::string::npos;
}

std::vector<std::string> FindWeakPoints(const ClusterConfig& config, const ClusterStatus& status) {
  std::vector<std::string> notes;
  AddSharedHardware(config, status.map, notes);
  if (HasOneMetadataCopy(status)) {
    notes.emplace_back(
        "The metadata has one copy: losing its disk loses what no backup or standby has.");
  } else if (config.id && config.metadata_servers.size() == 1) {
    notes.emplace_back("There is one metadata server: while it is down, every mount waits.");
  }
  struct stat key = {};
  if (stat(config.key_file.c_str(), &key) == 0 && (key.st_mode & S_IROTH) != 0) {
    notes.push_back(fmt::format("The key is readable by all, and opens every file: chmod 600 {}",
                                ShellQuote(config.key_file)));
  }
  return notes;
}

}  // namespace redfs
