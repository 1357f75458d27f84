// Sizes, alignment and time.
#pragma once

#include <chrono>
#include <cstdint>

namespace redfs {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;
inline constexpr uint64_t kGiB = 1024 * kMiB;

// The unit of checksums, device IO and buffer alignment.
inline constexpr uint64_t kPageBytes = 4 * kKiB;

constexpr uint64_t DivideUp(uint64_t value, uint64_t step) { return (value + step - 1) / step; }
constexpr uint64_t RoundUp(uint64_t value, uint64_t step) { return DivideUp(value, step) * step; }
constexpr uint64_t RoundDown(uint64_t value, uint64_t step) { return value - value % step; }

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Instant = Clock::time_point;

// A file time: any 64-bit second since 1970, as on ext4.
struct Timestamp {
  int64_t seconds = 0;
  uint32_t nanoseconds = 0;

  static Timestamp Now() {
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    const auto whole = std::chrono::floor<std::chrono::seconds>(now);
    return {whole.count(), static_cast<uint32_t>(std::chrono::nanoseconds(now - whole).count())};
  }

  friend auto operator<=>(const Timestamp&, const Timestamp&) = default;
};

}  // namespace redfs
