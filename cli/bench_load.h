// One timed load on a mount, through FUSE or through rings.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "base/status.h"
#include "base/units.h"

namespace redfs::bench {

enum class Interface : uint8_t { kFuse, kRing };

enum class Pattern : uint8_t {
  kSequential,
  kRandom,      // FUSE uses O_DIRECT, so that the page cache cannot answer.
  kWholeFiles,  // Each request opens, moves and closes a file of its own.
};

struct Load {
  Interface interface = Interface::kFuse;
  Pattern pattern = Pattern::kSequential;
  bool write = false;  // A write's time includes making it durable.
  std::string path;    // For whole files, their folder.
  uint64_t file_bytes = 0;
  uint64_t block_bytes = 0;
  // It ends after this many requests, or when its time is up. Request n is always the same one.
  uint64_t requests = 0;
  Duration time_limit = std::chrono::years(1);
  uint32_t threads = 1;
  uint32_t depth = 1;  // Of each thread's ring.
  // What is written, and what reads are compared with, follows from it. Without one, no check.
  std::optional<uint64_t> seed;
};

// Counts latencies to within 2%.
class Histogram {
 public:
  void Add(Duration latency);
  void Merge(const Histogram& other);
  // The latency that `fraction` of the samples do not exceed.
  Duration Quantile(double fraction) const;
  uint64_t count() const { return count_; }

 private:
  static constexpr int kStepBits = 6;

  std::array<uint64_t, 64 << kStepBits> buckets_{};
  uint64_t count_ = 0;
};

struct Measurement {
  Duration elapsed{};
  Histogram latencies;
};

// Shared with whoever watches a load.
struct Progress {
  std::atomic<uint64_t> requests = 0;
  std::atomic<bool> stop = false;
};

// Blocks. A byte that differs from what was written is DataLoss.
absl::StatusOr<Measurement> Run(const Load& load, Progress& progress);

}  // namespace redfs::bench
