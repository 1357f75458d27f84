// The subcommands of `redfs`. main.cc fills their options, and prints the errors that they return.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace redfs {

// What is absent takes its default in a new cluster, and stays as it is in an old one.
struct UpCommand {
  std::string directory;
  std::optional<std::string> nodes;
  std::optional<std::string> size;
  std::optional<std::string> listen;
  std::optional<std::string> transport;
  std::optional<std::string> metadata;

  absl::Status Run() const;
};

struct DownCommand {
  std::string directory;
  bool force = false;

  absl::Status Run() const;
};

struct MountCommand {
  std::string source;
  std::string path;
  std::vector<std::string> options;
  bool foreground = false;
  bool sloppy = false;
  bool fake = false;  // Only checks the source and the options.

  // Unless in the foreground this forks, and returns in both processes: at once in the caller, and
  // in the daemon when the mount ends.
  absl::Status Run() const;
};

struct MetaCommand {
  std::string config;

  absl::Status Run() const;
};

struct StoreCommand {
  std::string config;

  absl::Status Run() const;
};

struct StatusCommand {
  std::string source;
  std::string key_file;
  bool json = false;

  absl::Status Run() const;
};

struct LayoutCommand {
  std::string path;
  bool json = false;

  absl::Status Run() const;
};

// What is absent stays as it is.
struct PolicyCommand {
  std::string path;
  std::optional<std::string> code;
  std::optional<std::string> device_class;
  std::optional<std::string> lifetime;
  bool json = false;

  absl::Status Run() const;
};

struct StatsCommand {
  std::string path;
  bool json = false;

  absl::Status Run() const;
};

struct BenchCommand {
  std::string path;
  std::vector<std::string> loads;  // All, if empty.
  std::string through;             // Both, if empty.
  std::string size = "1G";
  std::string time = "5";
  std::string files = "2000";
  std::string jobs = "16";
  std::string depth = "256";
  bool json = false;

  absl::Status Run() const;
};

}  // namespace redfs
