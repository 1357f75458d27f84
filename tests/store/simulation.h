// A machine with a device and an index in memory, whose power can be cut and whose IO can fail.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "server/store/device.h"
#include "server/store/index.h"

namespace redfs::store {

// Thread-safe. It must outlive the devices and indexes that it makes.
class SimulatedMachine {
 public:
  // The moments at which the power can go. IO takes a random few turns of the loop between them.
  enum class Step : uint8_t { kWrite, kWritten, kFlush, kCommit, kCommitted, kTrim };

  // Change these only while no call is in progress.
  struct Faults {
    bool skip_flushes = false;
    bool fail_flushes = false;
    bool fail_reads = false;
    int writes_to_fail = 0;
    bool host_full = false;
    // These two may be cleared at any time.
    bool hang_reads = false;
    bool hang_growth = false;
  };

  SimulatedMachine(uint64_t data_pages, uint64_t seed);

  std::unique_ptr<Device> NewDevice();
  std::unique_ptr<Index> NewIndex();

  // After this many further steps, every call fails.
  void CutPowerAfter(uint64_t steps);

  // Brings the power back. Each page that was not flushed is kept, lost or torn. Returns the step
  // that the cut prevented, if it came to that.
  std::optional<Step> Restart();

  size_t CountKeys(std::string_view prefix);

  // Asked before each step whether the power has gone. It must not call this machine.
  std::function<bool(Step)> cuts_power;
  Faults faults;
  std::vector<Extent> trims;
  std::map<uint64_t, PageOwner> owners;  // By device page, as last written. Reads must match.
  uint64_t rewritten_pages = 0;          // Those that went from one shard to another.

 private:
  class SimulatedDevice;
  class SimulatedIndex;

  // These need the mutex.
  absl::Status Take(Step step);
  absl::Status CheckPower() const;

  Task<> Delay();

  const std::thread::id loop_thread_ = std::this_thread::get_id();
  std::mutex mutex_;
  std::mt19937_64 random_;
  uint64_t capacity_pages_;
  std::optional<uint64_t> steps_left_;
  std::optional<Step> cut_at_;
  std::map<uint64_t, std::string> flushed_pages_;
  std::map<uint64_t, std::string> cached_pages_;
  std::map<std::string, std::string, std::less<>> records_;
};

}  // namespace redfs::store
