#include "server/store/locality.h"

#include <numa.h>
#include <numaif.h>
#include <sched.h>

#include <algorithm>
#include <memory>

namespace redfs::store {
namespace {

using Mask = std::unique_ptr<bitmask, decltype(&numa_bitmask_free)>;

}  // namespace

bool HasSeveralNumaNodes() { return numa_available() >= 0 && numa_num_configured_nodes() > 1; }

absl::StatusOr<std::vector<int>> ParseCpuList(const std::string& text) {
  const Mask mask(numa_parse_cpustring_all(text.c_str()), numa_bitmask_free);
  std::vector<int> cpus;
  for (int cpu = 0; mask && cpu < static_cast<int>(mask->size); ++cpu) {
    if (numa_bitmask_isbitset(mask.get(), cpu) != 0) cpus.push_back(cpu);
  }
  if (!cpus.empty()) return cpus;
  return absl::InvalidArgumentError(
      fmt::format("'{}' is not a list of this machine's processors, such as 0-7,16", text));
}

absl::Status RunOnNumaNode(int node) {
  if (numa_available() < 0 || node < 0 || numa_bitmask_isbitset(numa_nodes_ptr, node) == 0) {
    return absl::InvalidArgumentError(
        fmt::format("NUMA node {} is not available here; see `lscpu`", node));
  }
  const Mask nodes(numa_bitmask_setbit(numa_allocate_nodemask(), node), numa_bitmask_free);
  // Only those of the node's processors that this process was allowed. There may be none.
  const Mask cpus(numa_allocate_cpumask(), numa_bitmask_free);
  if (numa_node_to_cpus(node, cpus.get()) != 0) return ErrnoError(errno, "cannot list processors");
  for (unsigned cpu = 0; cpu < cpus->size; ++cpu) {
    if (numa_bitmask_isbitset(numa_all_cpus_ptr, cpu) == 0) numa_bitmask_clearbit(cpus.get(), cpu);
  }
  if ((numa_bitmask_weight(cpus.get()) > 0 && numa_sched_setaffinity(0, cpus.get()) < 0) ||
      set_mempolicy(MPOL_PREFERRED, nodes->maskp, nodes->size + 1) != 0) {
    return ErrnoError(errno, fmt::format("cannot run on NUMA node {}", node));
  }
  return absl::OkStatus();
}

absl::Status RunOnCpu(int cpu) {
  const Mask cpus(numa_bitmask_setbit(numa_allocate_cpumask(), cpu), numa_bitmask_free);
  if (numa_sched_setaffinity(0, cpus.get()) >= 0) return absl::OkStatus();
  return ErrnoError(errno, fmt::format("cannot run on processor {}; correct `cpus`", cpu));
}

CpuDealer::CpuDealer(const std::vector<int>& cpus) {
  for (const int cpu : cpus) cpus_.push_back({cpu, numa_node_of_cpu(cpu)});
}

std::optional<int> CpuDealer::Next(std::optional<int> numa_node) {
  if (cpus_.empty()) return std::nullopt;
  Cpu& best = *std::ranges::min_element(cpus_, {}, [&](const Cpu& cpu) {
    return std::pair(numa_node && cpu.numa_node != *numa_node, cpu.uses);
  });
  ++best.uses;
  return best.number;
}

}  // namespace redfs::store
