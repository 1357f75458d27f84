#include "fuse/coherence.h"

#include <linux/fuse.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/metrics.h"
#include "fuse/mount_state.h"

namespace redfs::fuse {
namespace {

Counter notifications("fuse_notifications_total");

// A raise sets the size and then locks a page, whose write-back a truncation may be holding up.
constexpr Duration kMaxRaiseWait = std::chrono::milliseconds(200);

// Only a store of at least one byte raises the kernel's size, but any byte could overwrite a newer
// one in a cached page. So this stores the last byte from a null pointer: the kernel raises the
// size before it copies, and then fails with EFAULT, which libfuse would log.
int NotifySize(int device, fuse_ino_t node, uint64_t size) {
  fuse_notify_store_out store{.nodeid = node, .offset = size - 1, .size = 1};
  fuse_out_header header{.len = sizeof(header) + sizeof(store) + 1, .error = FUSE_NOTIFY_STORE};
  const std::array<iovec, 3> parts{
      {{&header, sizeof(header)}, {&store, sizeof(store)}, {nullptr, 1}}};
  return writev(device, parts.data(), parts.size()) >= 0 || errno == EFAULT ? 0 : -errno;
}

bool MayCacheAttributes(const KernelInode& known) {
  return Loop::Current().now() < known.attributes_cached_until;
}

}  // namespace

Task<int> Coherence::Notify(WorkerPool& threads, std::function<int()> send) {
  if (stopped_ || !mount_.channel.connected()) co_return -ENODEV;
  notifications.Add();
  int result = 0;
  std::function<void()> work = [&] { result = send(); };
  ++under_way_;
  co_await threads.Run(std::move(work));
  --under_way_;
  finished_.NotifyAll();
  co_return result;
}

Task<> Coherence::NotifyInode(InodeId inode, uint64_t offset, uint64_t length) {
  const bool pages = length > 0 && offset < kMaxFileBytes;
  WorkerPool& threads = pages ? page_threads_ : attribute_thread_;
  // To the kernel a negative offset means no pages, and no length means all the rest.
  const off_t from = pages ? static_cast<off_t>(offset) : -1;
  const off_t count = pages && length < kMaxFileBytes - offset ? static_cast<off_t>(length) : 0;
  const std::function<int()> send = [=, node = mount_.inodes.NodeOf(inode),
                                     session = mount_.channel.session()] {
    return fuse_lowlevel_notify_inval_inode(session, node, from, count);
  };

  const Instant began = Clock::now();
  for (;;) {
    const int result = co_await Notify(threads, send);
    KernelInode* known = mount_.inodes.Find(inode);
    if (known == nullptr) break;
    if (result == 0 && known->told_at < began) known->attributes_cached_until = {};
    // ENOENT may mean that the kernel has yet to make the inode, out of a reply that is now stale.
    if (result != -ENOENT || !MayCacheAttributes(*known) || stopped_) break;
    ++under_way_;
    co_await Sleep(std::chrono::milliseconds(1));
    --under_way_;
    finished_.NotifyAll();
  }
}

Task<> Coherence::InvalidateName(InodeId directory, std::string name) {
  mount_.inodes.NoteChange();
  if (mount_.inodes.Find(directory) == nullptr) co_return;
  std::function<int()> send = [&name, node = mount_.inodes.NodeOf(directory),
                               session = mount_.channel.session()] {
    return fuse_lowlevel_notify_inval_entry(session, node, name.c_str(), name.size());
  };
  co_await Notify(name_threads_, std::move(send));
}

Task<> Coherence::InvalidateInode(InodeId inode, bool data) {
  return Invalidate(inode, 0, data ? kMaxFileBytes : 0);
}

Task<> Coherence::Invalidate(InodeId inode, uint64_t offset, uint64_t length) {
  mount_.inodes.NoteChange();
  const KernelInode* known = mount_.inodes.Find(inode);
  if (known == nullptr) co_return;
  if (!known->has_pages) length = 0;
  if (length > 0 || MayCacheAttributes(*known)) co_await NotifyInode(inode, offset, length);
}

Task<> Coherence::WriteBack(InodeId inode, uint64_t offset, uint64_t length) {
  const KernelInode* known = mount_.inodes.Find(inode);
  // The kernel writes a dirty page back before it drops it.
  if (known != nullptr && known->MayBeDirty()) co_await NotifyInode(inode, offset, length);
}

Task<> Coherence::FinishWrite(const WrittenRange& range) {
  co_await FinishDirectWrite(range, true);
  const KernelInode* known = mount_.inodes.Find(range.inode);
  // Only an open that can read can be mapped or copied from, and a later one refreshes the size.
  if (known != nullptr && known->readers > 0 && range.end > known->raised_size) {
    co_await RaiseSize(range.inode, range.end);
  }
}

Task<> Coherence::FinishDirectWrite(const WrittenRange& range, bool drop_pages) {
  if (drop_pages && range.begin < range.end) {
    co_await Invalidate(range.inode, range.begin, range.end - range.begin);
  }
  // A page that was read again meanwhile may hold stores that were kept from the file.
  const bool kept_bytes_back = writes_.extract(&range).mapped();
  if (kept_bytes_back) co_await Invalidate(range.inode, range.begin, range.end - range.begin);
}

std::pair<uint64_t, uint64_t> Coherence::NextRunToWriteBack(InodeId inode, uint64_t begin,
                                                            uint64_t end) {
  for (;;) {
    const uint64_t from = begin;
    uint64_t run_end = end;
    for (auto& [range, kept_bytes_back] : writes_) {
      if (range->inode != inode || range->end <= begin || range->begin >= end) continue;
      kept_bytes_back = true;
      run_end = std::min(run_end, range->begin);
      if (range->begin <= begin) begin = range->end;
    }
    if (begin >= end) return {end, end};
    if (begin == from) return {begin, run_end};
  }
}

Task<> Coherence::RaiseSize(InodeId inode, uint64_t size) {
  const absl::StatusOr<InodeView> view = co_await mount_.names.GetAttributes(inode);
  KernelInode* known = mount_.inodes.Find(inode);
  if (!view.ok() || known == nullptr || known->truncations > 0) co_return;
  size = std::min(size, mount_.files.WithLocalWrites(view->attributes).size);
  if (size == 0) co_return;
  std::function<int()> send = [size, node = mount_.inodes.NodeOf(inode),
                               device = fuse_session_fd(mount_.channel.session())] {
    return NotifySize(device, node, size);
  };
  ++known->lookups;
  ++known->raises;
  const Instant began = Clock::now();
  const int result = co_await Notify(page_threads_, std::move(send));
  if (result == 0 && known->truncations == 0 &&
      (known->told_at < began || known->told.size >= size)) {
    known->raised_size = std::max(known->raised_size, size);
  }
  --known->raises;
  mount_.inodes.Forget(inode, 1);
  finished_.NotifyAll();
}

Task<> Coherence::BeginTruncation(KernelInode& known) {
  ++known.truncations;
  const Instant deadline = Clock::now() + kMaxRaiseWait;
  while (known.raises > 0 && Clock::now() < deadline) co_await finished_.WaitFor(kMaxRaiseWait);
  known.raised_size = 0;
}

Task<> Coherence::Revalidate(InodeId inode, DataVersion version) {
  KernelInode* known = mount_.inodes.Find(inode);
  if (known != nullptr && known->has_pages &&
      (known->pages_version != version || known->pending_drop != 0)) {
    co_await NotifyInode(inode, 0, kMaxFileBytes);
    known = mount_.inodes.Find(inode);
  }
  if (known == nullptr) co_return;
  known->pages_version = version;
  known->told.data_version = version;
}

uint64_t Coherence::PlanDropAtOpen(KernelInode& known, DataVersion version, bool writes_directly) {
  const bool unused = known.opens == 0;
  // One drop now spares a direct writer a notification for each write.
  if (known.has_pages && (version != known.pages_version || (unused && writes_directly))) {
    known.pending_drop = ++drops_planned_;
    if (unused) known.has_pages = false;
  }
  known.pages_version = version;
  return known.pending_drop;
}

Task<> Coherence::FinishReleases(InodeId inode) {
  co_await mount_.channel.CatchUp();
  co_await mount_.locks.AwaitReleases(inode);
}

Task<> Coherence::Stop() {
  stopped_ = true;
  while (under_way_ > 0) co_await finished_.Wait();
}

}  // namespace redfs::fuse
