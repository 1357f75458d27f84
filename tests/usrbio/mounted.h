// For the tests that tests/mount/test_usrbio_library.py runs on a real mount.
#pragma once

#include <fcntl.h>

#include <cstdlib>
#include <string>

#include "base/fd.h"
#include "base/random.h"
#include "tests/support/support.h"

namespace redfs::testing {

inline const char* MountPoint() {
  const char* path = std::getenv("REDFS_TEST_MOUNT");
  if (path == nullptr) FAIL("REDFS_TEST_MOUNT must name a RedFS mount");
  return path;
}

// A new file on the mount.
struct TestFile {
  explicit TestFile(std::string bytes = {}) : contents(std::move(bytes)) {
    REQUIRE(fd.valid());
    REQUIRE(pwrite(fd.get(), contents.data(), contents.size(), 0) == std::ssize(contents));
    REQUIRE(fsync(fd.get()) == 0);
  }

  Fd Open(int flags) const { return Fd(open(path.c_str(), flags)); }

  std::string ReadAll() const {
    std::string bytes(lseek(fd.get(), 0, SEEK_END), '\0');
    REQUIRE(pread(fd.get(), bytes.data(), bytes.size(), 0) == std::ssize(bytes));
    return bytes;
  }

  std::string contents;
  std::string path = fmt::format("{}/{:x}", MountPoint(), RandomId());
  Fd fd{open(path.c_str(), O_RDWR | O_CREAT, 0644)};
};

}  // namespace redfs::testing
