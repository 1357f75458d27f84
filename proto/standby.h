// How a metadata server that is not the active one says so.
#pragma once

#include "base/status.h"
#include "base/units.h"

namespace redfs {

// How long somebody who finds only standbys waits for one of them to take over.
inline constexpr Duration kLongestTakeover = std::chrono::seconds(10);

inline absl::Status StandingBy() {
  return WithErrno(absl::UnavailableError("no metadata server that answers is active; each is "
                                          "starting, or waits for its database: see their logs"),
                   EINPROGRESS);
}

inline bool IsStandingBy(const absl::Status& status) {
  return absl::IsUnavailable(status) && ErrnoOf(status) == EINPROGRESS;
}

// Of two servers' failures, the one to report: a refusal, or else a standby's answer.
inline absl::Status MoreTelling(const absl::Status& first, const absl::Status& second) {
  if (!absl::IsUnavailable(first)) return first;
  return IsStandingBy(first) && absl::IsUnavailable(second) ? first : second;
}

}  // namespace redfs
