#include "store_client/stragglers.h"

#include <algorithm>
#include <vector>

namespace redfs {
namespace {

constexpr uint64_t kTicksPerAllowance = 8;
// Waits are remembered for between one and two periods, which grow with the limit on a wait.
constexpr uint64_t kLimitsPerPeriod = 3;
constexpr uint64_t kUsualWaitFactor = 4;
constexpr int kMaxPenaltyFactor = 16;

}  // namespace

Stragglers::Watch::Watch(Stragglers& owner, DeviceId device, std::function<bool()> give_up)
    : device_(device),
      first_tick_(owner.ticks_),
      give_up_(std::move(give_up)),
      next_(std::exchange(owner.watches_, this)),
      link_(&owner.watches_) {
  if (next_ != nullptr) next_->link_ = &next_;
  owner.recent_waits_.try_emplace(device);
  if (!owner.timer_.is_set()) owner.timer_.Set(owner.tick_, [&owner] { owner.Tick(); });
}

Stragglers::Watch::~Watch() {
  *link_ = next_;
  if (next_ != nullptr) next_->link_ = link_;
}

Stragglers::Stragglers(Duration allowance, Duration first_penalty)
    : tick_(allowance / kTicksPerAllowance), first_penalty_(first_penalty) {}

bool Stragglers::IsSlow(DeviceId device) const {
  if (penalties_.empty()) return false;
  const auto found = penalties_.find(device);
  return found != penalties_.end() && Loop::Current().now() < found->second.until;
}

void Stragglers::MarkSlow(DeviceId device) {
  if (IsSlow(device)) return;
  const Instant now = Loop::Current().now();
  Penalty& penalty = penalties_[device];
  const bool relapse = now < penalty.until + (kMaxPenaltyFactor * first_penalty_);
  penalty.length = std::clamp(relapse ? 2 * penalty.length : first_penalty_, first_penalty_,
                              kMaxPenaltyFactor * first_penalty_);
  penalty.until = now + penalty.length;
}

void Stragglers::Tick() {
  if (watches_ == nullptr) return;
  ++ticks_;
  for (const Watch* watch = watches_; watch != nullptr; watch = watch->next_) {
    uint64_t& longest = recent_waits_[watch->device_];
    // A call that has met one tick may have begun just before it.
    longest = std::max(longest, ticks_ - watch->first_tick_ - 1);
  }
  const uint64_t limit = kTicksPerAllowance + (kUsualWaitFactor * UsualWait());
  for (Watch* watch = watches_; watch != nullptr; watch = watch->next_) {
    if (watch->given_up_ || ticks_ - watch->first_tick_ <= limit) continue;
    watch->given_up_ = watch->give_up_();
    if (watch->given_up_) MarkSlow(watch->device_);
  }
  if (ticks_ - period_start_ >= kLimitsPerPeriod * limit) {
    earlier_waits_ = std::exchange(recent_waits_, {});
    period_start_ = ticks_;
  }
  timer_.Set(tick_, [this] { Tick(); });
}

// The median of the devices' longest waits, without the worst device.
uint64_t Stragglers::UsualWait() const {
  Waits longest = earlier_waits_;
  for (const auto& [device, wait] : recent_waits_)
    longest[device] = std::max(longest[device], wait);
  if (longest.size() < 2) return 0;
  std::vector<uint64_t> waits;
  for (const auto& [device, wait] : longest) waits.push_back(wait);
  const auto median = waits.begin() + ((waits.size() - 2) / 2);
  std::ranges::nth_element(waits, median);
  return *median;
}

}  // namespace redfs
