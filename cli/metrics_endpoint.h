// Serves /metrics and /health over HTTP. Anybody who reaches the port may ask, so nothing here may
// come from a file's name or contents.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "base/task.h"
#include "rpc/address.h"

namespace redfs {

// Where to serve them; nothing for "off".
using MetricsAddress = std::optional<Address>;

// A free port on loopback.
MetricsAddress DefaultMetricsAddress();
// "off", PORT (on loopback) or HOST:PORT.
absl::StatusOr<MetricsAddress> ParseMetricsAddress(const std::string& text);

// What a process finds out about itself when it is asked, beyond base/metrics.h.
struct Checkup {
  struct Sample {
    std::string name;  // Of a gauge, without "redfs_".
    double value = 0;
    std::map<std::string, std::string> labels;
  };

  absl::Status health;
  std::vector<Sample> samples;
};

// Belongs to the loop that started it. There is at most one in a process.
class MetricsEndpoint {
 public:
  using Examine = std::function<Task<Checkup>()>;

  // `role` is "meta", "store" or "mount". `examine` runs on this loop, at most once a second, and
  // the process is unhealthy while it does not return. REQUIRES: the stop signals are blocked.
  static absl::StatusOr<std::unique_ptr<MetricsEndpoint>> Start(const Address& address,
                                                                std::string role, Examine examine);
  ~MetricsEndpoint();

  // With the port that was chosen, if 0 was asked for.
  const Address& address() const { return address_; }

  // From here on the process is unhealthy. Must be awaited before destruction.
  Task<> Stop();

  class Examiner;

 private:
  MetricsEndpoint(Address address, std::shared_ptr<Examiner> examiner);

  Address address_;
  std::shared_ptr<Examiner> examiner_;
};

}  // namespace redfs
