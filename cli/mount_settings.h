// What follows `-o` on a mount's command line, or stands in fstab's fourth column.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/status.h"
#include "cli/metrics_endpoint.h"
#include "fuse/mount.h"
#include "layout/file_system.h"

namespace redfs {

struct MountSettings {
  FileSystemOptions file_system;  // But for the servers and the transport.
  MountOptions mount;             // But for the source.
  std::string key_file;
  std::string log_file;
  MetricsAddress metrics = DefaultMetricsAddress();
  bool encrypt = true;
  std::optional<TransportKind> transport;

  // Applies a comma-separated list, in which double quotes protect commas. The last of two options
  // that disagree wins. An unknown option is an error unless `sloppy`.
  absl::Status Apply(std::string_view list, bool sloppy = false);
};

}  // namespace redfs
