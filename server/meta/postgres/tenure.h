// How long this server may go on being the active one.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/boot_time.h"
#include "base/sync.h"

namespace redfs::meta::postgres {

// Each commit to a database renews the lease on it, and the first lease to run out ends the term.
// A standby waits a whole lease from when it has seen a commit; the holder counts from before it
// sent it, and stops a tenth early, in case their clocks run at different rates.
class Tenure {
 public:
  // `claimed_at` is a BootTime() from before the claim was sent.
  Tenure(Duration lease, size_t databases, Duration claimed_at)
      : lease_(lease), renewed_at_(databases, claimed_at) {}

  Duration lease() const { return lease_; }
  bool valid() const { return ending_.ok() && time_left() > Duration::zero(); }

  void Renew(size_t database, Duration sent_at) {
    if (valid()) renewed_at_[database] = sent_at;
  }

  // The first reason stays.
  void End(const std::string& reason) {
    ending_.Update(absl::UnavailableError("this metadata server's term has ended: " + reason));
    ended_.NotifyAll();
  }

  // Unavailable, once it is not valid.
  const absl::Status& Check() {
    if (ending_.ok() && !valid()) End("a database has not answered in time");
    return ending_;
  }

  Task<> AwaitEnd() {
    while (Check().ok()) co_await ended_.WaitFor(time_left());
  }

 private:
  Duration time_left() const {
    return std::ranges::min(renewed_at_) + lease_ - lease_ / 10 - BootTime();
  }

  const Duration lease_;
  std::vector<Duration> renewed_at_;
  absl::Status ending_;
  Condition ended_;
};

}  // namespace redfs::meta::postgres
