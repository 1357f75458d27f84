#include "server/store/device.h"

#include <new>

#include "base/loop.h"
#include "base/metrics.h"

namespace redfs::store {
namespace {

Counter registered_operations("store_registered_operations_total");

}  // namespace

absl::Status NoSpaceError(const std::string& message) {
  return WithErrno(absl::ResourceExhaustedError(message), ENOSPC);
}

Buffer AllocatePages(size_t pages) {
  static constexpr std::align_val_t kAlignment{kPageBytes};
  const size_t size = pages * kPageBytes;
  return {std::shared_ptr<char>(static_cast<char*>(operator new(size, kAlignment)),
                                [](char* data) { operator delete(data, kAlignment); }),
          size};
}

std::optional<uint16_t> RegisteredIndexOf(std::span<char> bytes) {
  const std::optional<uint16_t> index = Loop::Current().RegisteredIndexOf(bytes);
  if (index) registered_operations.Add();
  return index;
}

}  // namespace redfs::store
