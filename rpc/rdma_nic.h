// The host's RDMA NICs, and the memory that is registered with them. They are opened once for the
// process and never closed. Thread-safe.
#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <span>
#include <string>

#include "base/buffer.h"

namespace redfs {

struct RdmaNic {
  // Opens every NIC that can be used, and registers every MemoryRegion with each.
  static absl::Status OpenAll();

  // Null if that NIC cannot be used. These two REQUIRE that OpenAll() has succeeded.
  static const RdmaNic* Find(const ibv_context* context);
  // Registered memory, to stand in for memory that is not.
  static BufferPool& staging();

  // No registration gives a peer any access: only a window that is bound to one does.
  absl::StatusOr<std::shared_ptr<ibv_mr>> Register(std::span<char> memory) const;

  // The registration of the MemoryRegion that holds `memory`, or null.
  std::shared_ptr<ibv_mr> RegistrationOf(std::span<const char> memory) const;

  std::string name;
  size_t index = 0;
  int numa_node = -1;  // If unknown.
  ibv_context* context = nullptr;
  ibv_pd* domain = nullptr;
  ibv_device_attr limits{};
};

// The failure of a call that makes something on a NIC, with the remedy if memory was short.
absl::Status RdmaResourceError(int error_number, std::string_view what);

}  // namespace redfs
