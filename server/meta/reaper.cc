#include "server/meta/reaper.h"

#include "base/log.h"
#include "proto/meta_wire.h"
#include "server/meta/file_table.h"
#include "server/meta/keys.h"
#include "server/meta/name_tree.h"

namespace redfs::meta {
namespace {

// An open that looked the name up just before it went still finds the inode.
constexpr Duration kLinger = std::chrono::seconds(1);

// Inodes that fall due this close together share their recalls and syncs.
constexpr Duration kBatchWindow = std::chrono::milliseconds(50);
constexpr size_t kInodesPerBatch = 256;

}  // namespace

Task<absl::Status> Reaper::Load() {
  KeyRange range = keys::AllUnlinked();
  while (true) {
    CO_ASSIGN_OR_RETURN(const auto page, co_await ScanOnce(names_, range, kInodesPerBatch));
    if (page.empty()) co_return absl::OkStatus();
    for (const KeyValue& pair : page) NoteUnlinked(keys::InodeOfUnlinked(pair.key));
    range.SkipPast(page.back().key);
  }
}

void Reaper::NoteUnlinked(InodeId inode) {
  due_.push_back({Loop::Current().now() + kLinger, inode});
  if (work_.size() == 0 && !work_.stopping()) work_.Spawn(Work());
}

void Reaper::NoteReturned(InodeId inode) {
  if (open_.erase(inode) > 0) NoteUnlinked(inode);
}

void Reaper::NoteAllReturned() {
  for (const InodeId inode : std::exchange(open_, {})) NoteUnlinked(inode);
}

Task<> Reaper::Work() {
  while (!due_.empty()) {
    const Duration wait = due_.front().at + kBatchWindow - Loop::Current().now();
    if (wait > Duration::zero()) co_await work_.Sleep(wait);
    co_await sessions_.AwaitGraceEnd();
    if (sessions_.stopping()) co_return;
    std::vector<InodeId> batch;
    while (!due_.empty() && due_.front().at <= Loop::Current().now() &&
           batch.size() < kInodesPerBatch) {
      batch.push_back(due_.front().inode);
      due_.pop_front();
    }
    co_await Reap(std::move(batch));
  }
}

Task<> Reaper::Reap(std::vector<InodeId> inodes) {
  in_hand_ = inodes.size();
  co_await grants_.AskAboutPins(inodes);
  if (sessions_.stopping()) co_return;  // Silence does not mean that a mount has closed them.
  std::vector<InodeId> unused;
  for (const InodeId inode : inodes) {
    const Grants::PinState state = grants_.StateOfPins(inode);
    if (state == Grants::PinState::kFree) unused.push_back(inode);
    if (state == Grants::PinState::kOpen) open_.insert(inode);
    if (state == Grants::PinState::kUnknown) NoteUnlinked(inode);
  }
  in_hand_ = unused.size();
  if (unused.empty()) co_return;

  Grants::Change change(grants_, MountId{});
  for (const InodeId inode : unused) {
    change.Touch(inode, kAllRights);
    grants_.SetDoomed(inode, true);
    delegations_.Forget(inode);
  }
  const absl::Status erased = co_await Erase(unused);
  for (const InodeId inode : unused) grants_.SetDoomed(inode, false);
  in_hand_ = 0;
  if (erased.ok() || absl::IsUnavailable(erased) || sessions_.stopping()) co_return;
  LogError("{} unlinked files stay queued until the next start: {}", unused.size(), erased);
}

// No transaction spans the two namespaces, so each step can be repeated after a crash.
Task<absl::Status> Reaper::Erase(const std::vector<InodeId>& inodes) {
  CO_RETURN_IF_ERROR(co_await Transact(names_, EraseInodes, inodes));
  std::vector<Task<absl::Status>> purges;
  std::vector<std::string> deletes;
  for (const InodeId inode : inodes) {
    purges.push_back(PurgeFile(inode));
    deletes.push_back(keys::Unlinked(inode));
  }
  CO_RETURN_IF_ERROR(co_await AllOf(std::move(purges)));
  co_return co_await DeleteOnce(names_, std::move(deletes));
}

Task<absl::Status> Reaper::PurgeFile(InodeId inode) {
  Purge purge = Purge::Of(inode);
  while (!purge.done) {
    if (sessions_.stopping()) co_return absl::CancelledError("the server is stopping");
    DeviceSet freed;
    CO_ASSIGN_OR_RETURN(purge, co_await Transact(stores_.FilesOf(inode), PurgeSome, purge, freed));
    dead_shards_.NoteQueued(freed);
  }
  co_return absl::OkStatus();
}

}  // namespace redfs::meta
