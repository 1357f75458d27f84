// Keeps metadata that is empty, foreign, old or restored from causing any shard to be deleted.
//
// Each run of the server has a random id, and a mark that rises while files change. Each store
// keeps the last mark of every run, and each data node keeps the last run and mark that it was
// told, which is its witness. A witness that the store cannot account for shows that the store is
// not the one the node worked with, and deletions are then held until an operator confirms.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/sync.h"
#include "proto/recovery.pb.h"
#include "server/meta/node_table.h"
#include "server/meta/stores.h"

namespace redfs::meta {

// Makes new inode numbers start well past `used`, which a lost history has reached.
Task<absl::Status> SkipInodes(Transaction& transaction, uint64_t used);

class Guard {
 public:
  Guard(const Stores& stores, const NodeTable& nodes, uint64_t store_id)
      : stores_(stores), names_(stores.names()), nodes_(nodes) {
    witness_.set_store(store_id);
  }

  // Begins a run. REQUIRES: the node table has loaded.
  Task<absl::Status> Load();

  // Checks the node's witness and gives it a new one. Nothing may be done with a node whose
  // heartbeat has not passed through here.
  Task<absl::Status> Serve(const wire::Heartbeat& heartbeat, wire::HeartbeatReply& reply);

  // Says that names or files are changing, so that the mark should rise.
  void NoteChange() { ++changes_; }
  uint64_t changes() const { return changes_; }

  // Whether shards may be deleted or moved. False during a hold, and at the start of a run until
  // every known node has reported or has had time to.
  bool MayDelete() const {
    return !hold_ && (unheard_.empty() || Clock::now() >= stop_waiting_at_);
  }
  const std::optional<wire::HoldRecord>& hold() const { return hold_; }

  // Ends the hold, if there is one.
  Task<absl::StatusOr<wire::Empty>> Confirm(const wire::Empty& request);

  uint64_t run() const { return witness_.run(); }
  // Whether this store's history includes the run.
  Task<absl::StatusOr<bool>> Remembers(uint64_t run);

 private:
  Task<absl::StatusOr<uint64_t>> LastMarkOf(uint64_t run);
  Task<absl::Status> Check(const wire::Heartbeat& heartbeat);
  Task<absl::Status> Hold(wire::HoldRecord::Reason reason, std::string node, uint64_t last_inode);
  Task<absl::Status> RaiseMark();
  void NoteUsage(const wire::Heartbeat& heartbeat);

  const Stores& stores_;
  KvStore& names_;
  const NodeTable& nodes_;
  wire::Witness witness_;  // Durable.
  std::optional<wire::HoldRecord> hold_;
  Mutex changing_hold_;
  std::set<std::string> unheard_;
  Instant stop_waiting_at_;
  std::map<uint64_t, uint64_t> used_bytes_;  // By device.
  uint64_t changes_ = 0;
  uint64_t marked_changes_ = 0;
  Instant marked_at_;
  Mutex marking_;
};

// What happened and what to do, for an operator.
std::string Describe(const wire::HoldRecord& hold);

}  // namespace redfs::meta
