// Assertions on invariants. They stay on in optimised builds: bad input gets a Status instead.
#pragma once

namespace redfs {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace redfs

#define REDFS_CHECK(condition)                 \
  (__builtin_expect(!!(condition), 1) ? void() \
                                      : ::redfs::CheckFailed(#condition, __FILE__, __LINE__))
