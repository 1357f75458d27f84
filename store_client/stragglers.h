// Tells a device that has fallen behind from a cluster that is merely busy.
#pragma once

#include <cstdint>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "base/loop.h"
#include "proto/ids.h"

namespace redfs {

// Watches calls of one kind. A call is late once it has waited for a fixed allowance plus several
// times the longest that most other devices have lately taken, so load that slows them all makes
// no call late. Time is counted in ticks of a timer: a quick call never reads the clock, and a
// process that was itself frozen blames nobody. Belongs to one loop.
class Stragglers {
 public:
  // One call in flight.
  class Watch {
   public:
    // While the call is late `give_up` is asked, at each tick, to end it. It returns false if the
    // caller cannot do without this device, and must not resume a coroutine itself.
    Watch(Stragglers& owner, DeviceId device, std::function<bool()> give_up);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    bool given_up() const { return given_up_; }

   private:
    friend class Stragglers;

    const DeviceId device_;
    const uint64_t first_tick_;
    const std::function<bool()> give_up_;
    bool given_up_ = false;
    Watch* next_;
    Watch** link_;  // What points at this.
  };

  // A device that was given up on is slow for `first_penalty`, and for twice as long each time that
  // it is late again soon after, up to a limit.
  Stragglers(Duration allowance, Duration first_penalty);

  bool IsSlow(DeviceId device) const;
  void MarkSlow(DeviceId device);

  // For a stop on the right loop. REQUIRES: no call will be watched any more.
  void Stop() { timer_.Cancel(); }

 private:
  struct Penalty {
    Duration length{};
    Instant until;
  };
  // For each device that had a call in flight, the most ticks that one had waited.
  using Waits = absl::flat_hash_map<DeviceId, uint64_t>;

  void Tick();
  uint64_t UsualWait() const;

  const Duration tick_;
  const Duration first_penalty_;
  Timer timer_;
  uint64_t ticks_ = 0;
  uint64_t period_start_ = 0;
  Watch* watches_ = nullptr;
  Waits recent_waits_;
  Waits earlier_waits_;
  absl::flat_hash_map<DeviceId, Penalty> penalties_;
};

}  // namespace redfs
