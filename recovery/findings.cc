#include "recovery/findings.h"

#include <array>

namespace redfs::recovery {

std::string_view NameOf(ProblemKind kind) {
  static constexpr auto kNames = std::to_array<std::string_view>({
      "deletions_held", "node_down",    "device_failed", "bad_totals",        "damaged_record",
      "bad_entry",      "link_count",   "entry_count",   "bad_parent",        "unreachable",
      "bad_xattrs",     "stray_layout", "bad_extent",    "missing_group",     "live_bytes",
      "open_groups",    "device_index", "doomed_shard",  "bad_parity",        "unreadable",
      "missing_shard",  "short_shard",  "corrupt_shard", "unreachable_shard", "shared_domain",
  });
  static_assert(kNames.size() == Raw(ProblemKind::kSharedDomain) + 1);
  return kNames[Raw(kind)];
}

void Findings::Add(InodeId inode, ProblemKind kind, std::string_view detail) {
  findings_.Add({inode, kind, details_.Append(detail), detail.size()});
}

absl::Status Findings::Drain(const std::function<absl::Status(Problem)>& visit) {
  RETURN_IF_ERROR(findings_.Sort());
  for (uint64_t next = 0; next < findings_.size();) {
    const Finding first = findings_[next++];
    uint64_t more = 0;
    for (; first.inode != kNoInode && next < findings_.size(); ++next, ++more) {
      if (findings_[next].inode != first.inode || findings_[next].kind != first.kind) break;
    }
    Problem problem{first.kind, details_.Read(first.detail_offset, first.detail_bytes),
                    first.inode};
    if (more > 0) problem.detail += fmt::format(" (and {} more)", more);
    RETURN_IF_ERROR(findings_.status());
    RETURN_IF_ERROR(details_.status());
    RETURN_IF_ERROR(visit(std::move(problem)));
  }
  return absl::OkStatus();
}

}  // namespace redfs::recovery
