// Keeps the kernel's names, attributes and pages in step with changes that it does not see: those
// of other mounts, of rings, and of opens that bypass the page cache.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>
#include <utility>

#include "base/threads.h"
#include "layout/front_end.h"
#include "meta_client/meta_client.h"

namespace redfs::fuse {

struct KernelInode;
struct MountState;

// A notification can wait for a lock that the kernel holds until a request is answered. So the loop
// never sends one itself, and each kind has threads of its own, which the others cannot hold up.
// A request may await one only if it holds no locked page: any but cached READs and WRITEs.
class Coherence final : public KernelCache, public PageCache {
 public:
  explicit Coherence(MountState& mount) : mount_(mount) {}

  Task<> InvalidateName(InodeId directory, std::string name) override;
  Task<> InvalidateInode(InodeId inode, bool data) override;
  Task<> FinishReleases(InodeId inode) override;

  Task<> WriteBack(InodeId inode, uint64_t offset, uint64_t length) override;
  void BeginWrite(const WrittenRange& range) override { writes_.emplace(&range, false); }
  Task<> FinishWrite(const WrittenRange& range) override;

  // FinishWrite() for a write that came through the kernel, which takes the size from the reply.
  Task<> FinishDirectWrite(const WrittenRange& range, bool drop_pages);

  // For a write-back of [begin, end): the first run of bytes that no unfinished write has changed.
  // It is empty if there is none.
  std::pair<uint64_t, uint64_t> NextRunToWriteBack(InodeId inode, uint64_t begin, uint64_t end);

  // Makes the kernel's size at least `size`, if the file is still that long. Unlike a reply, this
  // cannot be ignored. It drops no page, so stale ones must be gone.
  Task<> RaiseSize(InodeId inode, uint64_t size);

  // Keeps RaiseSize() from undoing a truncation, until `known.truncations` is decremented.
  Task<> BeginTruncation(KernelInode& known);

  // Drops the file's pages unless they are known to be of `version`.
  Task<> Revalidate(InodeId inode, DataVersion version);

  // For an open that is about to be counted: 0 if the kernel may keep the file's pages. Otherwise
  // the open drops them, and its first request confirms that with the id returned here.
  uint64_t PlanDropAtOpen(KernelInode& known, DataVersion version, bool writes_directly);

  // Waits for the notifications under way, and ignores later ones. Requests must be served until
  // then.
  Task<> Stop();

 private:
  Task<> Invalidate(InodeId inode, uint64_t offset, uint64_t length);
  // Returns what `send` does: 0 or a negated errno.
  Task<int> Notify(WorkerPool& threads, std::function<int()> send);
  // Drops the attributes, and the pages in the range unless `length` is 0.
  Task<> NotifyInode(InodeId inode, uint64_t offset, uint64_t length);

  MountState& mount_;
  WorkerPool name_threads_{"fuse-names", 2};
  WorkerPool attribute_thread_{"fuse-attributes", 1};
  WorkerPool page_threads_{"fuse-pages", 4};
  // The unfinished writes, and whether each has kept bytes from being written back.
  std::unordered_map<const WrittenRange*, bool> writes_;
  uint64_t drops_planned_ = 0;
  size_t under_way_ = 0;
  bool stopped_ = false;
  Condition finished_;
};

}  // namespace redfs::fuse
