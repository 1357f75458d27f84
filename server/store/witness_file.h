// Where a node remembers how far the metadata had got, so that the metadata server can tell when
// its store has been lost, swapped or put back. The bytes mean nothing to the node.
#pragma once

#include <optional>
#include <string>

#include "base/fd.h"
#include "base/status.h"
#include "base/sync.h"
#include "base/threads.h"
#include "proto/store.pb.h"

namespace redfs::store {

// Belongs to one loop.
class WitnessFile {
 public:
  // Blocks. A missing or damaged file gives an empty witness; a newer format is refused.
  absl::Status Open(const std::string& state_directory);

  // Nothing unless it is open: a node that cannot remember is no witness.
  void AddTo(wire::Heartbeat& report) const {
    if (file_.valid()) report.set_witness(witness_);
  }

  // Stores it in the background.
  void Set(const std::string& witness);

  // Must be awaited before destruction.
  Task<> Stop() { return writing_.Join(); }

 private:
  Task<> Write();

  std::string path_;
  Fd file_;
  std::string witness_;
  std::string stored_;
  bool failing_ = false;
  std::optional<WorkerPool> thread_;
  TaskScope writing_;
};

}  // namespace redfs::store
