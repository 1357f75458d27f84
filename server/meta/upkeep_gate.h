// The one throttle that all background work on file data passes through.
//
// While the cluster is idle, about one job for each device runs at a time. While programs read or
// write, a sixth as many do, and each is followed by a rest that keeps upkeep to its share of time.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/sync.h"
#include "server/meta/guard.h"
#include "server/meta/node_table.h"

namespace redfs::meta {

enum class UpkeepPriority : uint8_t { kRepair, kRoutine };

class UpkeepGate {
 public:
  struct Leaver {
    void operator()(UpkeepGate* gate) const { gate->Leave(entered_at); }

    Instant entered_at;
  };
  using Turn = std::unique_ptr<UpkeepGate, Leaver>;

  // REQUIRES: 0 < busy_share <= 1.
  UpkeepGate(const NodeTable& nodes, const Guard& guard, double busy_share)
      : nodes_(nodes), guard_(guard), busy_share_(busy_share) {}

  // Whether the metadata is trusted enough for shards to be moved or deleted by it. No job enters
  // while this is false.
  bool open() const { return guard_.MayDelete(); }
  // Whether it stays shut until an operator acts.
  bool held() const { return guard_.hold().has_value(); }

  // Waits for the right to run one job, which should be of about one group's size and should hold
  // the turn only while it moves bytes. First come, first served within a priority. Null once the
  // gate has stopped.
  Task<Turn> Enter(UpkeepPriority priority);

  void Stop();

  // How many jobs may run at once while the cluster is idle.
  size_t width() const;

 private:
  bool HasRoom();
  void Leave(Instant entered_at);

  const NodeTable& nodes_;
  const Guard& guard_;
  const double busy_share_;
  std::array<Mutex, 2> queues_;  // By priority.
  size_t running_ = 0;
  std::vector<Instant> rests_;  // When each ends.
  bool stopped_ = false;
  Condition changed_;
};

}  // namespace redfs::meta
