// Simulated time and seeded randomness, for the whole of a test program that links this.
#pragma once

#include <cstdint>
#include <random>
#include <string>

namespace redfs::simulation {

// Draws for the simulation itself.
class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  uint64_t Any() { return random_(); }
  uint64_t Below(uint64_t limit) { return random_() % limit; }
  uint64_t Between(uint64_t low, uint64_t high) { return low + Below(high - low + 1); }
  bool OneIn(uint64_t chances) { return Below(chances) == 0; }

 private:
  std::mt19937_64 random_;
};

// Seeds the ids and the choices of servers and mounts, and empties the log. Hash tables are ordered
// by addresses, so a seed replays exactly only under `setarch -R`.
void Reseed(uint64_t seed);

// The last lines that were logged. With $REDFS_LOG set, all go to standard error as well.
std::string RecentLog();

}  // namespace redfs::simulation
