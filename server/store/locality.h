// Keeps threads and memory near the devices that they serve.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace redfs::store {

bool HasSeveralNumaNodes();

// "0-7,16". Fails for a processor that the machine does not have.
absl::StatusOr<std::vector<int>> ParseCpuList(const std::string& text);

// Keeps the calling thread, and the threads that it starts later, on the node's processors, and
// takes their memory from that node while it has some.
absl::Status RunOnNumaNode(int node);

absl::Status RunOnCpu(int cpu);

// Deals out processors in turn, each from the wanted NUMA node if the list has some there.
class CpuDealer {
 public:
  explicit CpuDealer(const std::vector<int>& cpus);

  // None if the list is empty.
  std::optional<int> Next(std::optional<int> numa_node);

 private:
  struct Cpu {
    int number = 0;
    int numa_node = 0;
    int uses = 0;
  };

  std::vector<Cpu> cpus_;
};

}  // namespace redfs::store
