#include "cli/mount_settings.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cli/config.h"
#include "cli/values.h"

namespace redfs {
namespace {

constexpr uint32_t kMaxThreads = 64;

// Options that speak to mount(8), systemd or nobody, and that mount(8) passes on all the same.
constexpr auto kIgnored =
    std::to_array<std::string_view>({"", "defaults", "_netdev", "nofail", "auto", "noauto", "user",
                                     "nouser", "users", "owner", "group", "comment"});

absl::StatusOr<std::vector<std::string>> SplitOptions(std::string_view list) {
  std::vector<std::string> options(1);
  bool quoted = false;
  for (const char c : list) {
    if (c == '"') {
      quoted = !quoted;
    } else if (c == ',' && !quoted) {
      options.emplace_back();
    } else {
      options.back() += c;
    }
  }
  if (quoted) return BadInput("the mount options '{}' lack a closing quote", list);
  return options;
}

// Returns false if no option that takes a value has this name.
absl::StatusOr<bool> ApplyValue(const std::string& name, const std::string& value,
                                MountSettings& settings) {
  FileSystemOptions& file_system = settings.file_system;
  if (name == "memory") {
    ASSIGN_OR_RETURN(file_system.memory_bytes, ParseSize(value, FileSystem::kMinMemoryBytes));
  } else if (name == "io_timeout") {
    ASSIGN_OR_RETURN(file_system.io_timeout, ParseDuration(value));
  } else if (name == "threads") {
    ASSIGN_OR_RETURN(file_system.threads, ParseCount(value, 1, kMaxThreads));
  } else if (name == "metrics") {
    ASSIGN_OR_RETURN(settings.metrics, ParseMetricsAddress(value));
  } else if (name == "transport") {
    ASSIGN_OR_RETURN(settings.transport, ParseTransport(value));
  } else if (name == "keyfile" || name == "key_file") {
    settings.key_file = value;
  } else if (name == "log") {
    settings.log_file = value;
  } else if (name == "subdir") {
    settings.mount.subdirectory = value;
  } else {
    return false;
  }
  if (value.empty()) return BadInput("it needs a path, as in {}=/some/where", name);
  return true;
}

bool ApplyFlag(const std::string& name, MountSettings& settings) {
  if (name != "encrypt" && name != "noencrypt") return settings.mount.SetFlag(name);
  settings.encrypt = name == "encrypt";
  return true;
}

}  // namespace

absl::Status MountSettings::Apply(std::string_view list, bool sloppy) {
  ASSIGN_OR_RETURN(const std::vector<std::string> options, SplitOptions(list));
  for (const std::string& option : options) {
    const size_t equals = option.find('=');
    const bool has_value = equals != std::string::npos;
    const std::string name = NormalizeName(option.substr(0, equals));
    if (name.starts_with("x_") || std::ranges::count(kIgnored, name) != 0) continue;
    if (name == "remount") return BadInput("options cannot change in place: unmount, then mount");
    if (!has_value && ApplyFlag(name, *this)) continue;

    const auto known = ApplyValue(name, has_value ? option.substr(equals + 1) : "", *this);
    RETURN_IF_ERROR(Annotate(known.status(), "mount option " + name));
    if (!*known && !sloppy) {
      return BadInput(
          "unknown mount option '{}'\nThe options are memory=SIZE, io_timeout=TIME, threads=N, "
          "subdir=PATH, keyfile=FILE, log=FILE, metrics=ADDR, prefer_cache, hf3fs, noencrypt, "
          "transport=tcp|rdma, allow_other, and generic ones such as ro and noexec.",
          option);
    }
  }
  return absl::OkStatus();
}

}  // namespace redfs
