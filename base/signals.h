// Turns the signals that ask a process to end into an event on its loop.
#pragma once

#include <functional>
#include <memory>

#include "base/status.h"

namespace redfs {

// Calls `action` on the current loop for each SIGINT, SIGTERM or SIGHUP, for as long as the
// returned token lives. REQUIRES: the process has not started a second thread yet.
absl::StatusOr<std::shared_ptr<void>> OnStopSignal(std::function<void()> action);

}  // namespace redfs
