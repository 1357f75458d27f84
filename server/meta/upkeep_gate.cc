#include "server/meta/upkeep_gate.h"

#include <algorithm>

namespace redfs::meta {
namespace {

constexpr size_t kMinWidth = 4;
constexpr size_t kMaxWidth = 256;
constexpr size_t kDevicesPerJob = 6;  // About as many as one job keeps busy.

// A job that took very long was waiting for a dead node, and not using the living ones.
constexpr Duration kLongestCharge = std::chrono::seconds(2);

constexpr Duration kRecheckPeriod = std::chrono::milliseconds(20);

}  // namespace

Task<UpkeepGate::Turn> UpkeepGate::Enter(UpkeepPriority priority) {
  const Mutex& repairs = queues_[Raw(UpkeepPriority::kRepair)];
  const Mutex::Guard first_in_line = co_await queues_[Raw(priority)].Lock();
  while (!stopped_) {
    const bool outranked = priority != UpkeepPriority::kRepair && repairs.locked();
    if (!outranked && open() && HasRoom()) {
      ++running_;
      co_return Turn(this, Leaver{Clock::now()});
    }
    co_await changed_.WaitFor(kRecheckPeriod);
  }
  co_return nullptr;
}

void UpkeepGate::Stop() {
  stopped_ = true;
  changed_.NotifyAll();
}

size_t UpkeepGate::width() const { return std::clamp(nodes_.device_count(), kMinWidth, kMaxWidth); }

bool UpkeepGate::HasRoom() {
  std::erase_if(rests_, [now = Clock::now()](Instant end) { return end <= now; });
  if (!nodes_.foreground_busy()) return running_ < width();
  return running_ + rests_.size() < std::max<size_t>(1, width() / kDevicesPerJob);
}

void UpkeepGate::Leave(Instant entered_at) {
  --running_;
  if (nodes_.foreground_busy()) {
    const Instant now = Clock::now();
    const auto rest = std::min(now - entered_at, kLongestCharge) * (1 / busy_share_ - 1);
    rests_.push_back(now + std::chrono::duration_cast<Duration>(rest));
  }
  changed_.NotifyAll();
}

}  // namespace redfs::meta
