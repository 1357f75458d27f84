#include "fuse/coherence.h"

#include "base/metrics.h"
#include "fuse/mount_state.h"

namespace redfs::fuse {
namespace {

Counter notifications("fuse_notifications_total");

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
