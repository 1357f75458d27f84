#include "tests/support/support.h"

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <random>

namespace redfs::testing {

Loop& TestLoop() {
  static const std::unique_ptr<Loop> loop = Must(Loop::Create());
  return *loop;
}

void AwaitCondition(const std::function<bool()>& condition) {
  const Instant deadline = Clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (Clock::now() > deadline) FAIL("the condition did not come true in a minute");
    Await(Sleep(std::chrono::milliseconds(2)));
  }
}

void Must(const absl::Status& status) {
  if (!status.ok()) FAIL(status.ToString());
}

std::string RandomBytes(size_t size, uint64_t seed) {
  std::string bytes(RoundUp(size, sizeof(uint64_t)), '\0');
  std::mt19937_64 random(seed);
  for (size_t i = 0; i < bytes.size(); i += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(&bytes[i], &word, sizeof word);
  }
  bytes.resize(size);
  return bytes;
}

TempDirectory::TempDirectory() {
  // Not /tmp, which is often a tmpfs, and older kernels refuse O_DIRECT there.
  const char* parent = std::getenv("TMPDIR");
  path_ = std::string(parent != nullptr ? parent : "/var/tmp") + "/redfs-test-XXXXXX";
  REQUIRE(mkdtemp(path_.data()) != nullptr);
}

TempDirectory::~TempDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace redfs::testing
