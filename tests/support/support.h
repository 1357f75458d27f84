// What most test programs need. Tests are plain functions that drive coroutines with Await().
#pragma once

#include <catch2/catch.hpp>
#include <cstdint>
#include <functional>
#include <string>

#include "base/loop.h"
#include "base/status.h"

namespace redfs::testing {

// The main thread's loop, made on first use.
Loop& TestLoop();

template <typename T>
T Await(Task<T> task) {
  return TestLoop().Run(std::move(task));
}

// Turns the loop until `condition` holds, and fails the test if a minute passes first.
void AwaitCondition(const std::function<bool()>& condition);

// Fail the test, with the error's message, unless there is none.
void Must(const absl::Status& status);
template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// The same bytes for the same seed.
std::string RandomBytes(size_t size, uint64_t seed);

// A new directory under $TMPDIR or /var/tmp, which is deleted with all that it holds.
class TempDirectory {
 public:
  TempDirectory();
  TempDirectory(const TempDirectory&) = delete;
  TempDirectory& operator=(const TempDirectory&) = delete;
  ~TempDirectory();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace redfs::testing
