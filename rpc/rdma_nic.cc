#include "rpc/rdma_nic.h"

#include <rdma/rdma_cma.h>
#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <vector>

#include "base/log.h"
#include "base/memory_region.h"
#include "base/metrics.h"

namespace redfs {
namespace {

Counter registrations("rdma_region_registrations_total");

using Registrations = std::vector<std::shared_ptr<ibv_mr>>;  // By the NIC's index.

struct Host {
  std::mutex opening;
  std::vector<RdmaNic> nics;
  std::unique_ptr<BufferPool> staging;
};

Host& ThisHost() {
  static auto* const host = new Host;
  return *host;
}

// Returns why the NIC cannot be used, if it cannot.
std::string_view Shortcoming(const RdmaNic& nic) {
  // iWARP needs remote access to the memory that an RDMA READ fills.
  if (nic.context->device->transport_type != IBV_TRANSPORT_IB) {
    return "is neither InfiniBand nor RoCE";
  }
  constexpr unsigned kWindows = IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  if ((nic.limits.device_cap_flags & kWindows) == 0) return "has no memory windows of type 2";
  return {};
}

absl::StatusOr<std::vector<RdmaNic>> FindNics() {
  int count = 0;
  const std::unique_ptr<ibv_context*, decltype(&rdma_free_devices)> contexts(
      rdma_get_devices(&count), rdma_free_devices);
  std::vector<RdmaNic> nics;
  std::string unusable;
  for (ibv_context* context : std::span(contexts.get(), contexts ? count : 0)) {
    RdmaNic nic{.name = ibv_get_device_name(context->device), .index = nics.size()};
    nic.context = context;
    if (const int error = ibv_query_device(context, &nic.limits); error != 0) {
      return RdmaResourceError(error, "query " + nic.name);
    }
    if (const std::string_view reason = Shortcoming(nic); !reason.empty()) {
      unusable += fmt::format(" ({} {})", nic.name, reason);
      continue;
    }
    std::ifstream(std::string(context->device->ibdev_path) + "/device/numa_node") >> nic.numa_node;
    nic.domain = ibv_alloc_pd(context);
    if (nic.domain == nullptr) return RdmaResourceError(errno, "make a protection domain");
    nics.push_back(std::move(nic));
  }
  if (!nics.empty()) return nics;
  return absl::FailedPreconditionError(fmt::format(
      "this host has no usable RDMA device{}. Load the NIC's driver and `modprobe rdma_ucm`, "
      "install ibverbs-providers, give a container /dev/infiniband, and check with `rdma link`; or "
      "use the transport tcp",
      unusable));
}

absl::StatusOr<MemoryRegion::Pin> RegisterEverywhere(std::span<char> memory) {
  auto all = std::make_shared<Registrations>();
  for (const RdmaNic& nic : ThisHost().nics) {
    ASSIGN_OR_RETURN(all->emplace_back(), nic.Register(memory));
    registrations.Add();
  }
  return all;
}

}  // namespace

absl::Status RdmaResourceError(int error_number, std::string_view what) {
  absl::Status status = ErrnoError(error_number, fmt::format("RDMA cannot {}", what));
  rlimit limit{};
  if (error_number != ENOMEM || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
      limit.rlim_cur == RLIM_INFINITY) {
    return status;
  }
  return WithErrno(
      absl::ResourceExhaustedError(fmt::format(
          "{}. The limit on locked memory is {} KiB: raise it with `ulimit -l unlimited`, "
          "LimitMEMLOCK=infinity in a systemd unit, or --ulimit memlock=-1 for a container",
          status, limit.rlim_cur / kKiB)),
      ENOMEM);
}

absl::Status RdmaNic::OpenAll() {
  Host& host = ThisHost();
  const std::lock_guard lock(host.opening);
  if (MemoryRegion::AllPinned()) return absl::OkStatus();
  if (host.nics.empty()) {
    ASSIGN_OR_RETURN(host.nics, FindNics());
  }
  if (!host.staging) {
    ASSIGN_OR_RETURN(host.staging, BufferPool::Create(BufferPool::kMinBudgetBytes));
  }
  RETURN_IF_ERROR(MemoryRegion::PinAll(RegisterEverywhere));
  return absl::OkStatus();
}

const RdmaNic* RdmaNic::Find(const ibv_context* context) {
  const std::vector<RdmaNic>& nics = ThisHost().nics;
  const auto found = std::ranges::find(nics, context, &RdmaNic::context);
  return found != nics.end() ? &*found : nullptr;
}

BufferPool& RdmaNic::staging() { return *ThisHost().staging; }

absl::StatusOr<std::shared_ptr<ibv_mr>> RdmaNic::Register(std::span<char> memory) const {
  constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
  ibv_mr* registration = ibv_reg_mr(domain, memory.data(), memory.size(), kAccess);
  if (registration == nullptr) {
    const int error = errno;
    return RdmaResourceError(error, fmt::format("pin {} KiB for {}", memory.size() / kKiB, name));
  }
  return std::shared_ptr<ibv_mr>(registration, [](ibv_mr* done) {
    if (const int error = ibv_dereg_mr(done); error != 0) {
      LogError("{}", RdmaResourceError(error, "unpin memory"));
    }
  });
}

std::shared_ptr<ibv_mr> RdmaNic::RegistrationOf(std::span<const char> memory) const {
  const MemoryRegion::Pin pin = MemoryRegion::PinOf(memory);
  return pin ? (*static_cast<const Registrations*>(pin.get()))[index] : nullptr;
}

}  // namespace redfs
