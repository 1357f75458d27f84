#include "tests/simulation/world.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <ctime>
#include <deque>

#include "base/simulator.h"

namespace redfs::simulation {
namespace {

constexpr size_t kRememberedLines = 60;

// Constant-initialised, since libraries ask for the time before main().
Duration elapsed = std::chrono::hours(1);

class World final : public Simulator {
 public:
  World() { current = this; }

  void Skip(Duration time) override { elapsed += time; }

  void Log(std::string_view line) override {
    lines.push_back(fmt::format("{:.4f} {}", std::chrono::duration<double>(elapsed).count(), line));
    if (verbose_) fmt::print(stderr, "{}\n", lines.back());
    if (lines.size() > kRememberedLines) lines.pop_front();
  }

  std::deque<std::string> lines;
  Dice entropy{0};

 private:
  const bool verbose_ = std::getenv("REDFS_LOG") != nullptr;
};

World world;

}  // namespace

void Reseed(uint64_t seed) {
  world.entropy = Dice(~seed);
  world.lines.clear();
}

std::string RecentLog() { return fmt::format("{}", fmt::join(world.lines, "\n")); }

}  // namespace redfs::simulation

// These two take the place of the C library's. Each look at the clock moves it on a little, so that
// polling ends.
extern "C" int clock_gettime(clockid_t clock, timespec* time) noexcept {
  using std::chrono::seconds;
  constexpr seconds kDate(1'700'000'000);
  const redfs::Duration now = redfs::simulation::elapsed += std::chrono::nanoseconds(100);
  const auto whole = std::chrono::floor<seconds>(now);
  const bool is_date = clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE;
  *time = {(is_date ? whole + kDate : whole).count(),
           std::chrono::nanoseconds(now - whole).count()};
  return 0;
}

extern "C" int getentropy(void* bytes, size_t size) {
  std::generate_n(static_cast<char*>(bytes), size,
                  [] { return static_cast<char>(redfs::simulation::world.entropy.Any()); });
  return 0;
}
