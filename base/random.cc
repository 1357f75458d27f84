#include "base/random.h"

#include <unistd.h>

#include "base/check.h"

namespace redfs {

void FillRandom(std::span<char> bytes) { REDFS_CHECK(getentropy(bytes.data(), bytes.size()) == 0); }

uint64_t RandomId() {
  uint64_t id = 0;
  while (id == 0) FillRandom({reinterpret_cast<char*>(&id), sizeof id});
  return id;
}

}  // namespace redfs
