// ioctl: the mount's own inspection command, and the rest for the ControlHandler.
#include <climits>
#include <cstring>

#include "absl/strings/str_join.h"
#include "base/metrics.h"
#include "fuse/calls.h"
#include "fuse/inspect_protocol.h"
#include "proto/meta_wire.h"

namespace redfs::fuse {
namespace {

using Answer = Task<absl::StatusOr<std::string>>;

std::string Report() {
  std::string text = fmt::format("pid {}\n", getpid());
  for (const auto& [name, value] : Counter::Snapshot()) {
    text += fmt::format("counter {} {}\n", name, value);
  }
  for (const auto& [name, value] : Gauge::Snapshot()) {
    text += fmt::format("gauge {} {}\n", name, value);
  }
  for (const auto& [name, values] : Histogram::Snapshot()) {
    text += fmt::format("latency {} {} {}\n", name, values.total_nanoseconds,
                        absl::StrJoin(values.counts, " "));
  }
  return text;
}

absl::StatusOr<std::string> NextName(const Call& call, InodeId directory, InodeId file) {
  if (!call.mount.activity.WasShown(file, call.caller.uid)) return ErrnoError(ENOENT);
  InodeId inode = file;
  for (int depth = 0; depth < PATH_MAX / 2; ++depth) {  // Stale names could form a cycle.
    const auto name = call.mount.names.CachedName(inode);
    if (!name) break;
    if (name->first == directory) return name->second + (inode == file ? "" : "/");
    inode = name->first;
  }
  return ErrnoError(ENOENT);
}

Answer Layout(MountState& mount, const Open& open, uint64_t offset) {
  if (!open.file || !open.file->mode().read) co_return ErrnoError(EBADF);
  if (offset >= kMaxFileBytes) co_return ErrnoError(EINVAL);
  CO_RETURN_IF_ERROR(co_await mount.files.Commit(open.inode));
  CO_ASSIGN_OR_RETURN(const LayoutRange range,
                      co_await mount.names.FetchLayout(open.inode, offset, true));
  wire::Content content;
  wire::FileRecord& file = *content.mutable_file();
  file.set_version(Raw(range.state.version));
  file.set_size(range.state.size);
  file.set_extent_bytes(range.state.extent_bytes);
  file.set_inline_data(range.state.inline_data);
  wire::Layout& layout = *content.mutable_layout();
  layout.set_offset(range.offset);
  layout.set_end(range.end);
  *layout.mutable_extents() = ToWire(range.extents);
  for (const Group& group : range.groups) *layout.add_groups() = ToWire(group);
  co_return content.SerializeAsString();
}

// Any user may ask, so addresses are left out.
Answer Nodes(MountState& mount) {
  CO_ASSIGN_OR_RETURN(const ClusterMap map, co_await mount.names.FetchClusterMap());
  wire::ClusterMap message;
  *message.mutable_geometry() = ToWire(map.geometry);
  for (const DeviceInfo& device : map.devices) {
    wire::NodeStatus& status = *message.add_nodes();
    status.set_up(device.up);
    status.mutable_node()->set_name(device.node);
    status.mutable_node()->add_devices()->set_id(Raw(device.id));
  }
  co_return message.SerializeAsString();
}

Answer AnswerTo(const Call& call, const Open& open, const Inspection& question) {
  MountState& mount = call.mount;
  if (question.topic == Topic::kActivity) {
    CO_ASSIGN_OR_RETURN(const std::string busiest, mount.activity.Take(open.id, call.caller.uid));
    co_return Report() + busiest;
  }
  if (question.topic == Topic::kNextName) {
    co_return NextName(call, open.inode, InodeId{question.file_offset});
  }
  if (question.topic == Topic::kReport) co_return Report();
  if (question.topic == Topic::kClusterMap) co_return co_await Nodes(mount);
  if (question.topic != Topic::kLayout) co_return ErrnoError(EINVAL);
  co_return co_await Layout(mount, open, question.file_offset);
}

Outcome Inspect(Call& call, Open& open, const std::string& input) {
  Inspection inspection;
  if (input.size() != sizeof inspection) co_return ErrnoError(EINVAL);
  std::memcpy(&inspection, input.data(), sizeof inspection);
  if (inspection.position == 0) {
    CO_ASSIGN_OR_RETURN(open.inspection, co_await AnswerTo(call, open, inspection));
  }
  if (inspection.position > open.inspection.size()) co_return ErrnoError(EINVAL);
  inspection.total_bytes = open.inspection.size();
  const size_t count =
      open.inspection.copy(inspection.part, sizeof inspection.part, inspection.position);
  if (inspection.position + count == inspection.total_bytes) std::string().swap(open.inspection);
  call.Reply(fuse_reply_ioctl, 0, &inspection, sizeof inspection);
  co_return absl::OkStatus();
}

}  // namespace

Outcome Control(Call& call, OpenRef open, uint32_t command, std::string input, size_t capacity) {
  if (command == kInspectCommand) co_return co_await Inspect(call, *open, input);
  ControlHandler* handler = call.mount.control;
  if (handler == nullptr) co_return ErrnoError(ENOTTY);

  call.patience = Patience::kChange;
  open->controlled = true;
  ControlRequest request{.command = command,
                         .pid = call.caller.pid,
                         .uid = call.caller.uid,
                         .gid = call.caller.gid,
                         .open = open->id,
                         .file = open->file,
                         .input = std::move(input)};
  if (open->file) {
    request.before_write = [&mount = call.mount, open, kill_setid = call.caller.uid != 0] {
      return PrepareForeignWrite(mount, open, kill_setid);
    };
    request.check_locks = [&mount = call.mount, open] { return CheckLocksHeld(mount, *open); };
    request.note_transfer = [&activity = call.mount.activity, inode = open->inode,
                             caller = Caller{request.pid, request.uid}](Direction direction,
                                                                        uint64_t bytes) {
      activity.Note(caller, inode, direction, bytes);
    };
    request.sync = open->sync || call.mount.sync;
  }
  CO_ASSIGN_OR_RETURN(const std::string output, co_await handler->Control(std::move(request)));
  if (output.size() > capacity) co_return ErrnoError(EOVERFLOW);
  call.Reply(fuse_reply_ioctl, 0, output.data(), output.size());
  co_return absl::OkStatus();
}

}  // namespace redfs::fuse
