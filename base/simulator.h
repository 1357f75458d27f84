// Lets a test run whole servers on one thread and on simulated time.
#pragma once

#include <string_view>

#include "base/units.h"

namespace redfs {

// While there is one, a loop skips to its next timer instead of sleeping, and a WorkerPool has no
// threads: its work runs on the caller's loop, between two short pauses.
class Simulator {
 public:
  // Null, except in tests, which set it before they make a loop.
  static inline Simulator* current = nullptr;

  // Moves the clocks on.
  virtual void Skip(Duration time) = 0;
  // Takes the lines that would go to the log.
  virtual void Log(std::string_view line) = 0;

 protected:
  ~Simulator() = default;
};

}  // namespace redfs
