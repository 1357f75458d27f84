// The clock for leases.
#pragma once

#include <ctime>

#include "base/units.h"

namespace redfs {

// Unlike the loop's clock, this one runs on while the machine is suspended.
inline Duration BootTime() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

}  // namespace redfs
