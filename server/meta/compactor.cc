#include "server/meta/compactor.h"

#include <algorithm>

#include "proto/meta_wire.h"
#include "server/meta/chores.h"
#include "server/meta/file_table.h"
#include "server/meta/key_pager.h"
#include "server/meta/keys.h"
#include "server/meta/name_tree.h"

namespace redfs::meta {
namespace {

constexpr size_t kMaxActiveFiles = 16;

constexpr Duration kRestWhenShort = std::chrono::milliseconds(500);
constexpr Duration kRestPerLook = std::chrono::milliseconds(1);  // Bounds the cost of a long queue.
constexpr Duration kUsageLag = std::chrono::milliseconds(1200);  // Of the nodes' reports.

// A file that never comes to rest is walked all the same after this many looks.
constexpr uint32_t kLooksBeforeWalk = 60;
// After n failures running, a file sits out 2^n - 1 looks.
constexpr uint32_t kMaxCountedFailures = 5;

// In a file that is in use, only a group with at most one live byte in this many is worth copying.
constexpr uint64_t kBytesPerLiveByte = 4;
constexpr uint64_t kMaxEvacuationBytes = 256 * kMiB;

using FileEdit = std::function<void(Transaction&, wire::FileRecord&)>;

// ESTALE if the file has no record.
Task<absl::StatusOr<wire::FileRecord>> EditFile(Transaction& transaction, InodeId inode,
                                                const FileEdit& edit) {
  CO_ASSIGN_OR_RETURN(auto file,
                      co_await GetRecord<wire::FileRecord>(transaction, keys::File(inode)));
  if (!file || file->deleted()) co_return ErrnoError(ESTALE);
  edit(transaction, *file);
  PutRecord(transaction, keys::File(inode), *file);
  co_return *std::move(file);
}

// Does nothing if the file has left the queue.
Task<absl::Status> UpdateChore(Transaction& transaction, InodeId inode,
                               const wire::ChoreRecord& chore) {
  const std::string key = keys::Chore(kUntidyQueue, inode);
  CO_ASSIGN_OR_RETURN(const std::optional<std::string> value, co_await transaction.Get(key));
  if (value) PutRecord(transaction, key, chore);
  co_return absl::OkStatus();
}

bool IsWorthMoving(const wire::GroupRecord& record, uint32_t possible_k) {
  const wire::Group& group = record.group();
  return IsWasteful(record) ||
         (group.closed() && group.narrow() && group.geometry().k() < possible_k);
}

}  // namespace

Task<> Compactor::Stop() {
  files_.Spawn(passes_.Stop());
  co_await files_.Stop();
}

absl::Status Compactor::CheckRunning() const {
  return passes_.stopping() ? absl::CancelledError("the server is stopping") : absl::OkStatus();
}

Task<> Compactor::Run() {
  Instant rested_from = Clock::now();
  Duration least_rest{};
  while (true) {
    const bool running = co_await passes_.Sleep(std::min(delay_, kRestWhenShort));
    if (!running) co_return;
    const Duration rest = Clock::now() - rested_from;
    if (rest < least_rest || !context_.gate.open()) continue;
    if (rest < delay_ && !mover_.IsShortOfSpace()) continue;
    const absl::StatusOr<size_t> looks = co_await Pass();
    if (!looks.ok() && !passes_.stopping() && failure_log_.Allow()) {
      LogWarning("cannot read the queue of files to compact: {}", looks.status());
    }
    least_rest = kRestPerLook * looks.value_or(0);
    rested_from = Clock::now();
  }
}

// Groups that are as wide as the cluster can go no wider, so their queues are left unread.
uint8_t Compactor::CountQueues() const {
  return std::clamp<size_t>(mover_.CountDomainsUp(), 1, kMaxDataShards + kMaxParityShards);
}

Task<absl::StatusOr<size_t>> Compactor::Pass() {
  size_t looks = 0;
  // The narrow queues come first, since they feed the other.
  for (uint8_t queue = CountQueues(); queue-- > 0;) {
    for (KvStore* const store : context_.stores.files()) {
      KeyPager pager(*store, keys::Chores(queue));
      while (!pager.done()) {
        CO_ASSIGN_OR_RETURN(std::vector<KeyValue> page, co_await pager.Next());
        for (KeyValue& pair : page) {
          while (active_.size() >= kMaxActiveFiles) co_await file_done_.Wait();
          CO_RETURN_IF_ERROR(CheckRunning());
          const InodeId inode = *keys::FileOf(pair.key);
          if (queue == kUntidyQueue && active_.contains(inode)) continue;
          ++looks;
          if (queue != kUntidyQueue) {
            co_await Attend(inode, queue, {});
            continue;
          }
          active_.insert(inode);
          files_.Spawn(Attend(inode, queue, std::move(pair.value)));
        }
      }
    }
  }
  co_return looks;
}

Task<> Compactor::Attend(InodeId inode, uint8_t queue, std::string value) {
  absl::Status status;
  if (queue == kUntidyQueue) {
    status = co_await AttendToUntidy(inode, std::move(value));
    active_.erase(inode);
    file_done_.NotifyAll();
  } else {
    status = co_await AttendToNarrow(inode, queue);
  }
  const bool deleted = ErrnoOf(status) == ESTALE;
  if (!status.ok() && !deleted && !passes_.stopping() && failure_log_.Allow()) {
    LogWarning("cannot compact inode {} at present: {}", Raw(inode), status);
  }
}

Task<absl::Status> Compactor::AttendToUntidy(InodeId inode, std::string value) {
  KvStore& files = context_.stores.FilesOf(inode);
  CO_ASSIGN_OR_RETURN(auto chore, ParseRecord<wire::ChoreRecord>(value));
  CO_ASSIGN_OR_RETURN(const wire::FileRecord file, co_await Transact(files, ReadFile, inode));
  const bool at_rest = chore.seen_version() == file.version() || chore.looks() >= kLooksBeforeWalk;
  chore.set_seen_version(file.version());
  chore.set_looks(chore.looks() + 1);

  absl::Status status;
  if (chore.looks() >= 1U << chore.failures()) {
    status = co_await Work(inode, file, at_rest);
    CO_RETURN_IF_ERROR(CheckRunning());
    if (at_rest || !status.ok()) chore.set_looks(0);
    chore.set_failures(status.ok() ? 0 : std::min(chore.failures() + 1, kMaxCountedFailures));
  }
  if (chore.SerializeAsString() != value) {
    status.Update(co_await Transact(files, UpdateChore, inode, chore));
  }
  co_return status;
}

Task<absl::Status> Compactor::Work(InodeId inode, const wire::FileRecord& file, bool at_rest) {
  for (bool trimming = at_rest && file.trim_from() != 0; trimming;) {
    CO_RETURN_IF_ERROR(CheckRunning());
    DeviceSet freed;
    CO_ASSIGN_OR_RETURN(const wire::Content content,
                        co_await Transact(context_.stores.FilesOf(inode), TrimSome, inode, freed));
    context_.dead_shards.NoteQueued(freed);
    trimming = content.file().trim_from() != 0;
  }
  CO_ASSIGN_OR_RETURN(const Policy policy, co_await PolicyOf(inode));
  if (at_rest) {
    CO_ASSIGN_OR_RETURN(const bool had_room, co_await Walk(inode, policy));
    if (had_room) co_return absl::OkStatus();
  }
  co_return co_await Evacuate(inode, policy, at_rest);
}

// Returns false if it has stopped for lack of room. A later walk goes on from there.
Task<absl::StatusOr<bool>> Compactor::Walk(InodeId inode, const Policy& policy) {
  KvStore& files = context_.stores.FilesOf(inode);
  CO_ASSIGN_OR_RETURN(wire::FileRecord file, co_await Transact(files, ReadFile, inode));
  if (!file.has_tidying()) {
    const FileEdit begin = [](Transaction& /*transaction*/, wire::FileRecord& record) {
      *record.mutable_tidying() = record.untidy();
      record.clear_untidy();
    };
    CO_ASSIGN_OR_RETURN(file, co_await Transact(files, EditFile, inode, begin));
  }
  while (file.has_tidying()) {
    CO_RETURN_IF_ERROR(CheckRunning());
    const ExtentMover::Room room = mover_.RoomFor(policy);
    const Selection selection{[k = room.k](const auto& record) { return IsWorthMoving(record, k); },
                              /*defragment=*/true};
    CO_ASSIGN_OR_RETURN(const MovePlan plan,
                        co_await PlanMove(files, inode, file.tidying(), selection));
    if (!plan.extents.empty()) {
      if (room.k == 0 || room.is_short || room.bytes < plan.bytes) co_return false;
      const auto moved = co_await mover_.Move(inode, policy, plan, /*urgent=*/false);
      CO_RETURN_IF_ERROR(moved.status());
    }
    const FileEdit advance = [&](Transaction& transaction, wire::FileRecord& record) {
      record.mutable_tidying()->set_first(plan.next_block);
      if (plan.next_block < record.tidying().end()) return;
      record.clear_tidying();
      if (record.trim_from() != 0) record.mutable_untidy();
      if (!record.has_untidy()) transaction.Delete(keys::Chore(kUntidyQueue, inode));
    };
    CO_ASSIGN_OR_RETURN(file, co_await Transact(files, EditFile, inode, advance));
  }
  co_return true;
}

Task<absl::Status> Compactor::Evacuate(InodeId inode, const Policy& policy, bool at_rest) {
  for (bool more = true; more;) {
    // A round frees its victims only at its end, so rounds must not share the last of the room.
    const bool urgent = mover_.RoomFor(policy).is_short;
    Mutex::Guard alone;
    if (urgent) alone = co_await urgent_round_.Lock();
    CO_ASSIGN_OR_RETURN(more, co_await EvacuateSome(inode, policy, at_rest, urgent));
  }
  co_return absl::OkStatus();
}

// Returns whether another round is called for.
Task<absl::StatusOr<bool>> Compactor::EvacuateSome(InodeId inode, const Policy& policy,
                                                   bool at_rest, bool urgent) {
  KvStore& files = context_.stores.FilesOf(inode);
  const ExtentMover::Room room = mover_.RoomFor(policy);
  if (room.k == 0) co_return false;
  const GroupFilter filter = [&](const wire::GroupRecord& record) {
    if (at_rest || urgent) return IsWorthMoving(record, room.k);
    return IsWasteful(record) && record.live_bytes() * kBytesPerLiveByte <= record.group().length();
  };
  // Writers may take all but the reserve before the round ends.
  const uint64_t sure_bytes = at_rest && !urgent ? room.bytes : room.reserved_bytes;
  const uint64_t budget = std::min(sure_bytes - (sure_bytes / 16), kMaxEvacuationBytes);
  CO_ASSIGN_OR_RETURN(Victims victims, co_await ChooseVictims(files, inode, filter, budget));
  const Selection selection{[&](const wire::GroupRecord& record) {
    return std::ranges::binary_search(victims.groups, IdFromWire<GroupId>(record.group().id()));
  }};
  uint64_t bytes = 0;
  while (victims.blocks.first() < victims.blocks.end()) {
    CO_RETURN_IF_ERROR(CheckRunning());
    if (!urgent && mover_.RoomFor(policy).is_short) co_return true;
    CO_ASSIGN_OR_RETURN(const MovePlan plan,
                        co_await PlanMove(files, inode, victims.blocks, selection));
    victims.blocks.set_first(plan.next_block);
    if (plan.extents.empty()) continue;
    CO_ASSIGN_OR_RETURN(const uint64_t moved, co_await mover_.Move(inode, policy, plan, urgent));
    bytes += moved;
  }
  // The next round must not count on room that this one has only just taken.
  if (room.bytes < 4 * bytes) co_await files_.Sleep(kUsageLag);
  co_return bytes > 0;
}

// Hands the groups to a walk if they can be widened, and leaves the queue once they are gone.
Task<absl::Status> Compactor::AttendToNarrow(InodeId inode, uint8_t width) {
  KvStore& files = context_.stores.FilesOf(inode);
  CO_ASSIGN_OR_RETURN(const Policy policy, co_await PolicyOf(inode));
  CO_ASSIGN_OR_RETURN(const wire::FileRecord before, co_await Transact(files, ReadFile, inode));
  const uint32_t possible_k = mover_.RoomFor(policy).k;
  bool any = false;
  wire::BlockRange blocks;
  const std::function<void(const wire::GroupRecord&)> visit = [&](const auto& record) {
    const wire::Group& group = record.group();
    if (!group.closed() || !group.narrow() || group.devices_size() != width) return;
    any = true;
    if (group.geometry().k() < possible_k) Cover(blocks, record.blocks());
  };
  CO_RETURN_IF_ERROR(co_await ForEachGroup(files, inode, visit));
  if (any && blocks.end() == 0) co_return absl::OkStatus();

  const FileEdit edit = [&](Transaction& transaction, wire::FileRecord& file) {
    if (any) {
      QueueUntidy(transaction, inode, file, blocks);
    } else if (FromWire(file).stamp() == FromWire(before).stamp()) {
      file.set_narrow_widths(file.narrow_widths() & ~(1U << width));
      transaction.Delete(keys::Chore(width, inode));
    }
  };
  const auto edited = co_await Transact(files, EditFile, inode, edit);
  co_return edited.status();
}

Task<absl::StatusOr<Policy>> Compactor::PolicyOf(InodeId inode) {
  CO_ASSIGN_OR_RETURN(const wire::Inode found,
                      co_await Transact(context_.stores.names(), ReadInode, inode));
  co_return FromWire(found.record().policy());
}

Task<absl::Status> Compactor::Describe(wire::ReclaimStatus& status) {
  // Chores pass from the narrow queues to the other, so this order misses none.
  for (uint8_t queue = CountQueues(); queue-- > 0;) {
    for (KvStore* const store : context_.stores.files()) {
      CO_ASSIGN_OR_RETURN(const uint64_t count, co_await CountKeys(*store, keys::Chores(queue)));
      if (queue == kUntidyQueue) {
        status.set_queued_files(status.queued_files() + count);
      } else {
        status.set_narrow_files(status.narrow_files() + count);
      }
    }
  }
  mover_.Describe(status);
  if (status.queued_files() == 0) status.clear_failure();
  status.set_short_of_space(mover_.IsShortOfSpace());
  co_return absl::OkStatus();
}

}  // namespace redfs::meta
