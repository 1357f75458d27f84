// Starting a server for each input would be too slow, so one takes a round of them.
#pragma once

#include <memory>
#include <span>

#include "tests/fuzz/harness.h"

namespace redfs::fuzz {

inline constexpr int kInputsPerRound = 200;

// At the end of a round the server must stop, and start again from what the inputs left stored.
// A Target has Start(), Stop() and Run(bytes), which are all tasks.
template <typename Target>
Task<> RunInRounds(std::span<const uint8_t> bytes) {
  static Target* target = nullptr;  // Not destroyed at exit, when it is running.
  static int inputs = 0;
  if (target == nullptr) {
    target = new Target;
    co_await target->Start();
  }
  co_await target->Run(bytes);
  if (++inputs % kInputsPerRound != 0) co_return;
  co_await target->Stop();
  co_await target->Start();
  co_await target->Stop();
  delete std::exchange(target, nullptr);
}

}  // namespace redfs::fuzz
