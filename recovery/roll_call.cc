#include "recovery/roll_call.h"

#include <algorithm>

#include "proto/recovery.pb.h"

namespace redfs::recovery {

absl::Status RollCall::Listen() {
  absl::Status status = transport_->Listen(options_.listen, *this).status();
  if (status.ok()) return status;
  return absl::FailedPreconditionError(fmt::format(
      "{}\nRun this on the metadata server's host, once that server has stopped.", status));
}

Task<> RollCall::Await(size_t nodes, Duration limit) {
  const Instant deadline = Clock::now() + limit;
  while (heard_.size() < nodes && Clock::now() < deadline) {
    co_await changed_.WaitFor(deadline - Clock::now());
  }
}

Task<absl::StatusOr<ClusterMap>> RollCall::Map() const {
  ClusterMap map{.geometry = options_.geometry};
  for (const auto& [name, heartbeat] : heard_) {
    for (const wire::DeviceReport& device : heartbeat.devices()) {
      map.devices.push_back({.id = DeviceId{device.id()},
                             .node = name,
                             .address = heartbeat.address(),
                             .failure_domain = heartbeat.failure_domain(),
                             .up = true});
    }
  }
  co_return map;
}

uint64_t RollCall::LastInode() const {
  uint64_t last = 0;
  for (const auto& [name, heartbeat] : heard_) {
    wire::Witness witness;
    if (witness.ParseFromString(heartbeat.witness())) last = std::max(last, witness.last_inode());
  }
  return last;
}

Task<absl::StatusOr<Reply>> RollCall::Handle(Request request) {
  wire::Heartbeat heartbeat;
  if (request.method == wire::NODE_HEARTBEAT && heartbeat.ParseFromString(request.message) &&
      heartbeat.cluster() == Raw(options_.cluster)) {
    heard_[heartbeat.node()] = heartbeat;
    changed_.NotifyAll();
  }
  co_return absl::UnavailableError("the metadata is being restored");
}

}  // namespace redfs::recovery
