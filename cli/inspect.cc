// redfs layout and redfs stats: what a mount says about a file, and about itself.

#include "fuse/inspect.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_join.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/values.h"

namespace redfs {
namespace {

constexpr size_t kMaxListedExtents = 32;  // In text. JSON has them all.

std::string NodeOf(const ClusterMap& cluster, DeviceId id) {
  const auto device = std::ranges::find(cluster.devices, id, &DeviceInfo::id);
  return device == cluster.devices.end() ? "(lost)" : device->node;
}

std::vector<std::string> RedoNodes(const ClusterMap& cluster, const Redo& redo) {
  std::vector<std::string> nodes;
  nodes.reserve(redo.replicas.size());
  for (const DeviceId device : redo.replicas) nodes.push_back(NodeOf(cluster, device));
  return nodes;
}

const char* RoleOf(const Group& group, uint32_t column) {
  return column < group.geometry.k ? "data" : "parity";
}

const char* TailOf(const Group& group) {
  if (group.tail_bytes() == 0) return "none";
  return group.redo ? "redo" : "short stripe";
}

// Before the devices round each shard up to their unit of allocation.
uint64_t StoredBytes(const FileLayout& layout) {
  uint64_t bytes = 0;
  for (const Group& group : layout.groups) {
    for (uint32_t column = 0; column < group.geometry.width(); ++column) {
      bytes += group.ColumnBytes(column);
    }
    if (group.redo) bytes += group.tail_bytes() * group.redo->replicas.size();
  }
  return bytes;
}

JsonObject GroupAsJson(const ClusterMap& cluster, const Group& group) {
  JsonArray shards;
  for (uint32_t column = 0; column < group.geometry.width(); ++column) {
    const ShardLocation location = group.Column(column);
    shards.push_back(JsonObject{{"id", ToString(location.shard)},
                                {"role", RoleOf(group, column)},
                                {"device", ToString(location.device)},
                                {"node", NodeOf(cluster, location.device)},
                                {"bytes", JsonInteger(group.ColumnBytes(column))}});
  }
  JsonObject object{{"id", ToString(group.id)},
                    {"k", group.geometry.k},
                    {"m", group.geometry.m},
                    {"unit", group.geometry.unit},
                    {"length", JsonInteger(group.length)},
                    {"striped_length", JsonInteger(group.striped_length)},
                    {"tail_bytes", JsonInteger(group.tail_bytes())},
                    {"tail", TailOf(group)},
                    {"closed", group.closed},
                    {"shards", std::move(shards)}};
  if (group.redo) {
    JsonArray nodes;
    for (const std::string& node : RedoNodes(cluster, *group.redo)) nodes.push_back(node);
    object.insert("redo",
                  JsonObject{{"id", ToString(group.redo->shard)}, {"nodes", std::move(nodes)}});
  }
  return object;
}

void PrintLayoutAsJson(const FileLayout& layout) {
  JsonArray extents;
  for (const Extent& extent : layout.extents) {
    extents.push_back(JsonObject{{"offset", JsonInteger(extent.offset)},
                                 {"length", JsonInteger(extent.length)},
                                 {"group", ToString(extent.group)},
                                 {"position", JsonInteger(extent.position)}});
  }
  JsonArray groups;
  for (const Group& group : layout.groups) groups.push_back(GroupAsJson(layout.cluster, group));
  PrintJson(JsonObject{{"inode", JsonInteger(Raw(layout.inode))},
                       {"version", JsonInteger(Raw(layout.state.version))},
                       {"size", JsonInteger(layout.state.size)},
                       {"inline_bytes", JsonInteger(layout.state.inline_data.size())},
                       {"stored_bytes", JsonInteger(StoredBytes(layout))},
                       {"extents", std::move(extents)},
                       {"groups", std::move(groups)}});
}

void PrintGroup(const ClusterMap& cluster, const Group& group) {
  const Geometry& geometry = group.geometry;
  fmt::print("\nGroup {}: {}+{}, {}, {}\n", ToString(group.id), geometry.k, geometry.m,
             FormatSize(group.length), group.closed ? "closed" : "open");
  fmt::print("  full stripes  {} of {}\n", group.striped_length / geometry.stripe_bytes(),
             FormatSize(geometry.stripe_bytes()));
  if (group.redo) {
    fmt::print("  redo tail     {}, copied on {}\n", FormatSize(group.tail_bytes()),
               absl::StrJoin(RedoNodes(cluster, *group.redo), ", "));
  } else if (group.tail_bytes() > 0) {
    fmt::print("  short stripe  {}\n", FormatSize(group.tail_bytes()));
  }
  for (uint32_t column = 0; column < geometry.width(); ++column) {
    if (group.ColumnBytes(column) == 0) continue;
    fmt::print("  {:<13} {} on {}\n", RoleOf(group, column), FormatSize(group.ColumnBytes(column)),
               NodeOf(cluster, group.devices[column]));
  }
}

void PrintLayoutAsText(const FileLayout& layout) {
  const FileState& state = layout.state;
  fmt::print("Inode   {}\nSize    {} ({} bytes)\n", Raw(layout.inode), FormatSize(state.size),
             state.size);
  if (!state.inline_data.empty()) {
    fmt::print("Inline  {}, kept with the metadata\n", FormatSize(state.inline_data.size()));
  }
  if (layout.extents.empty()) return;
  fmt::print("Stored  {} on data nodes\n", FormatSize(StoredBytes(layout)));
  for (const Group& group : layout.groups) PrintGroup(layout.cluster, group);

  constexpr const char* kRow = "{:>16} {:>10} {:>10}  {}\n";
  fmt::print("\n");
  fmt::print(kRow, "FILE OFFSET", "LENGTH", "POSITION", "IN GROUP");
  const size_t listed = std::min(layout.extents.size(), kMaxListedExtents);
  for (const Extent& extent : std::span(layout.extents).first(listed)) {
    fmt::print(kRow, extent.offset, extent.length, extent.position, ToString(extent.group));
  }
  if (listed < layout.extents.size()) {
    fmt::print("and {}, which --json lists\n",
               Counted(layout.extents.size() - listed, "more extent"));
  }
}

}  // namespace

absl::Status LayoutCommand::Run() const {
  ASSIGN_OR_RETURN(const FileLayout layout, InspectFile(path));
  (json ? PrintLayoutAsJson : PrintLayoutAsText)(layout);
  return absl::OkStatus();
}

absl::Status StatsCommand::Run() const {
  ASSIGN_OR_RETURN(const MountReport report, InspectMount(path));
  if (json) {
    JsonObject counters;
    for (const auto& [name, value] : report.counters) counters.insert(name, JsonInteger(value));
    JsonObject gauges;
    for (const auto& [name, value] : report.gauges) gauges.insert(name, value);
    PrintJson(JsonObject{
        {"pid", report.pid}, {"counters", std::move(counters)}, {"gauges", std::move(gauges)}});
  } else {
    fmt::print("{:<44} {}\n", "pid", report.pid);
    for (const auto& [name, value] : report.counters) fmt::print("{:<44} {}\n", name, value);
    for (const auto& [name, value] : report.gauges) fmt::print("{:<44} {}\n", name, value);
  }
  return absl::OkStatus();
}

}  // namespace redfs
