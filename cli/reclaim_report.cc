#include "cli/reclaim_report.h"

#include "cli/values.h"

namespace redfs {

JsonObject ReclaimAsJson(const wire::ReclaimStatus& status) {
  return JsonObject{{"queued_files", JsonInteger(status.queued_files())},
                    {"narrow_files", JsonInteger(status.narrow_files())},
                    {"moves", JsonInteger(status.moves())},
                    {"moved_bytes", JsonInteger(status.moved_bytes())},
                    {"failure", Printable(status.failure())},
                    {"short_of_space", status.short_of_space()},
                    {"sweeps", JsonInteger(status.sweeps())},
                    {"sweep_devices_left", JsonInteger(status.sweep_devices())},
                    {"swept_shards", JsonInteger(status.swept_shards())},
                    {"orphan_shards", JsonInteger(status.orphan_shards())},
                    {"orphan_bytes", JsonInteger(status.orphan_bytes())}};
}

std::string ReclaimAsText(const wire::ReclaimStatus& status) {
  std::string text;
  if (status.queued_files() + status.narrow_files() + status.moves() > 0) {
    text += fmt::format("Compact   {} to go, {} with narrow groups; {} moved\n",
                        Counted(status.queued_files(), "file"), status.narrow_files(),
                        FormatSize(status.moved_bytes()));
  }
  if (!status.failure().empty()) {
    text += fmt::format("          the last move failed: {}\n", Printable(status.failure()));
  }
  if (status.sweep_devices() + status.orphan_shards() > 0) {
    text += fmt::format(
        "Sweep     {} to go; {} found, {} in all\n", Counted(status.sweep_devices(), "device"),
        Counted(status.orphan_shards(), "orphaned shard"), FormatSize(status.orphan_bytes()));
  }
  return text;
}

}  // namespace redfs
