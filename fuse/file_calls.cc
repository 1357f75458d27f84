// Calls that open, read, write and close regular files.
#include <fcntl.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "base/metrics.h"
#include "fuse/calls.h"

namespace redfs::fuse {
namespace {

// copy_file_range may be short, and its caller cannot be signalled meanwhile.
constexpr size_t kMaxCopyBytes = 256 * kMiB;

constexpr uint64_t kLongRunPages = 8;
constexpr Duration kMaxRunGap = std::chrono::milliseconds(10);

Counter direct_opens("fuse_direct_opens_total");
Counter cached_opens("fuse_cached_opens_total");
Counter direct_read_bytes("fuse_direct_read_bytes_total");
Counter cache_fill_bytes("fuse_cache_fill_bytes_total");
Counter written_bytes("fuse_written_bytes_total");
Counter flushes("fuse_flushes_total");
Histogram read_latency("fuse_read_seconds");
Histogram write_latency("fuse_write_seconds");
Histogram sync_latency("fuse_sync_seconds");

void NoteTransfer(const Call& call, InodeId inode, Direction direction, uint64_t bytes) {
  call.mount.activity.Note({call.caller.pid, call.caller.uid}, inode, direction, bytes);
}

// O_SYNC is not among them: every WRITE says whether it must be committed.
OpenMode ModeOf(int flags) {
  const int access = flags & O_ACCMODE;
  return {
      .read = access != O_WRONLY, .write = access != O_RDONLY, .append = (flags & O_APPEND) != 0};
}

// The kernel names a lock owner for IO to and from a program's memory, and none for IO on its
// cache.
bool IsDirect(const fuse_file_info& info) { return info.lock_owner != 0; }

// Registers the open, and answers its OPEN, or with an `entry` its CREATE.
bool ReplyWithOpen(Call& call, std::shared_ptr<FileHandle> file, int flags, const InodeView& view,
                   const fuse_entry_param* entry) {
  MountState& mount = call.mount;
  const Attributes attributes = mount.files.WithLocalWrites(view.attributes);
  KernelInode& known = *mount.inodes.Find(attributes.inode);
  const OpenMode mode = file->mode();
  const OpenFacts facts{.thread = call.caller.pid,
                        .flags = flags,
                        .file_bytes = attributes.size,
                        .changing_elsewhere = view.attributes_valid_for == Duration{},
                        .kernel_maps_direct_files = mount.channel.maps_direct_files()};
  const bool direct = BypassesPageCache(facts, known.history, mount.small_readers);
  const uint64_t drop =
      mount.coherence.PlanDropAtOpen(known, attributes.data_version, direct && mode.write);
  (direct ? direct_opens : cached_opens).Add();

  const OpenRef open = mount.AddOpen(attributes.inode);
  open->file = std::move(file);
  open->direct = direct;
  open->drop = drop;
  open->sync = (flags & O_DSYNC) != 0;
  open->mappable_writer = mode.read && mode.write && (!direct || facts.kernel_maps_direct_files);
  if (open->mappable_writer) ++known.mappable_writers;
  open->reader = mode.read;
  if (mode.read) ++known.readers;
  if (mode.read && !direct) ++known.cached_readers;

  fuse_file_info info{};
  info.fh = Raw(open->id);
  info.direct_io = direct;
  info.keep_cache = drop == 0;
  info.noflush = !mode.write && !known.had_record_lock;
  if (direct) mount.channel.AllowParallelWrites();
  const bool taken = entry != nullptr ? call.Reply(fuse_reply_create, entry, &info)
                                      : call.Reply(fuse_reply_open, &info);
  if (!taken) mount.opens.erase(open->id);
  return taken;
}

// Whether direct IO through this open would overtake stores to a shared mapping.
bool MustWriteBackFirst(const MountState& mount, const Open& open) {
  return open.direct && !mount.channel.maps_direct_files() && open.known.MayBeDirty();
}

void ReplyWithBytes(Call& call, const BufferList& buffers) {
  if (buffers.size() >= IOV_MAX) {
    std::string joined;
    for (const Buffer& buffer : buffers) joined += buffer.view();
    call.Reply(fuse_reply_buf, joined.data(), joined.size());
    return;
  }
  std::vector<iovec> parts;
  parts.reserve(buffers.size());
  for (const Buffer& buffer : buffers) parts.push_back({buffer.data(), buffer.size()});
  if (!parts.empty()) call.Reply(fuse_reply_iov, parts.data(), static_cast<int>(parts.size()));
}

// For a read that went around the page cache by the daemon's choice.
void NoteHabits(const Call& call, Open& open, uint64_t offset, size_t count) {
  open.known.history.NoteDirectRead(count);
  if (open.small_reads.Extend(offset, count)) call.mount.small_readers.Note(call.caller.pid);
}

// munmap writes pages back and sends no FSYNC, so a write-back is committed before it is answered.
// The exception is the kernel emptying its cache: it sends one page and waits, page after page.
bool CommitsWriteBack(PageRun& run, uint64_t offset, size_t size) {
  const bool continues = size <= kPageBytes && offset > run.last_offset &&
                         Loop::Current().now() - run.last_answered < kMaxRunGap;
  run = {.pages = continues ? run.pages + 1 : 0, .last_offset = offset};
  return run.pages < kLongRunPages;
}

// Writes back the mapped pages that `data` is about to replace, and returns it. Those pages need
// memory from the pool, so `data` gives its own up meanwhile.
Task<Buffer> WriteBackUnder(Call& call, uint64_t offset, Buffer data) {
  const std::string bytes(std::exchange(data, {}).view());
  co_await call.mount.coherence.WriteBack(call.inode, offset, bytes.size());
  data = co_await call.mount.files.pool().Acquire(bytes.size(), MemoryLevel::kRequest);
  CopyPayload(bytes, data.data());
  co_return data.Slice(0, bytes.size());
}

Outcome OpenWithAppendFlipped(MountState& mount, Open& open) {
  OpenMode mode = open.file->mode();
  mode.append = !mode.append;
  CO_ASSIGN_OR_RETURN(auto file, co_await mount.files.Open(open.inode, mode));
  if (!open.file_with_append_flipped) open.file_with_append_flipped = std::move(file);
  co_return absl::OkStatus();
}

// A mapped page may have been read before a write around the cache, which it must not undo.
Outcome WriteMappedPages(Coherence& coherence, FileHandle& file, uint64_t offset, Buffer data) {
  const uint64_t end = offset + data.size();
  for (uint64_t done = offset; done < end;) {
    const auto run = coherence.NextRunToWriteBack(file.inode(), done, end);
    if (run.first == run.second) break;
    Buffer bytes = data.Slice(run.first - offset, run.second - run.first);
    CO_RETURN_IF_ERROR((co_await file.Write(run.first, std::move(bytes))).status());
    done = run.second;
  }
  co_return absl::OkStatus();
}

Outcome WriteAroundCache(Coherence& coherence, const Open& open, FileHandle& file, uint64_t offset,
                         Buffer data) {
  const size_t size = data.size();
  WrittenRange range{.inode = open.inode};
  if (!file.mode().append) range.Add(offset, size);
  coherence.BeginWrite(range);
  const absl::StatusOr<uint64_t> written_at = co_await file.Write(offset, std::move(data));
  if (written_at.ok()) range.Add(*written_at, size);
  // After O_DIRECT the kernel drops pages itself, but too late to keep dirty ones off the range.
  const bool drop_pages = open.direct ? open.known.has_pages : open.known.MayBeDirty();
  co_await coherence.FinishDirectWrite(range, drop_pages);
  co_return written_at.status();
}

// Only WRITE says whether its caller may keep setuid and setgid bits.
Outcome PrepareToModify(Call& call, Open& open) {
  CO_RETURN_IF_ERROR(CheckLocksHeld(call.mount, open));
  co_return co_await DropPrivileges(call.mount, open, call.caller.uid != 0);
}

}  // namespace

Outcome OpenFile(Call& call, int flags) {
  MountState& mount = call.mount;
  CO_ASSIGN_OR_RETURN(auto file, co_await mount.files.Open(call.inode, ModeOf(flags)));
  CO_ASSIGN_OR_RETURN(const InodeView view, co_await mount.names.GetAttributes(call.inode));
  if (call.answered() || !mount.channel.connected()) co_return ErrnoError(ENOTCONN);
  ReplyWithOpen(call, std::move(file), flags, view, nullptr);
  co_return absl::OkStatus();
}

Outcome CreateFile(Call& call, std::string name, uint32_t mode, int flags) {
  MountState& mount = call.mount;
  NewInode inode = NewInodeFor(call, mode);
  inode.delegate = ModeOf(flags).write;
  absl::StatusOr<InodeView> view =
      co_await mount.names.Create(call.inode, std::move(name), std::move(inode));
  // Another mount came first. ESTALE has the kernel look again, check permissions and open.
  if (ErrnoOf(view.status()) == EEXIST && (flags & O_EXCL) == 0) co_return ErrnoError(ESTALE);
  CO_RETURN_IF_ERROR(view.status());

  const InodeId created = view->attributes.inode;
  const uint64_t changes = mount.inodes.changes();
  CO_ASSIGN_OR_RETURN(auto file, co_await mount.files.Open(created, ModeOf(flags)));
  if (call.answered()) co_return absl::OkStatus();
  if (mount.inodes.changes() != changes) view->attributes_valid_for = view->name_valid_for = {};
  const fuse_entry_param entry = mount.inodes.Tell(*view);
  if (!ReplyWithOpen(call, std::move(file), flags, *view, &entry)) {
    mount.inodes.Forget(created, 1);
  }
  co_return absl::OkStatus();
}

Outcome Read(Call& call, OpenRef open, uint64_t offset, size_t size, fuse_file_info info) {
  const Histogram::Timer timer(read_latency);
  MountState& mount = call.mount;
  CO_RETURN_IF_ERROR(CheckLocksHeld(mount, *open));
  call.direct_read = IsDirect(info);
  if (!IsDirect(info)) {
    open->known.has_pages = true;
  } else if (MustWriteBackFirst(mount, *open)) {
    co_await mount.coherence.WriteBack(call.inode, offset, size);
  }
  CO_ASSIGN_OR_RETURN(const BufferList buffers, co_await open->file->Read(offset, size));

  const size_t count = TotalSize(buffers);
  NoteTransfer(call, call.inode, Direction::kRead, count);
  if (IsDirect(info)) {
    direct_read_bytes.Add(count);
    if ((info.flags & O_DIRECT) == 0 && count > 0) NoteHabits(call, *open, offset, count);
  } else {
    cache_fill_bytes.Add(count);
    open->known.history.NoteCacheFill(count, open->direct);
  }
  ReplyWithBytes(call, buffers);
  co_return absl::OkStatus();
}

Outcome Write(Call& call, OpenRef open, uint64_t offset, IncomingWrite write, fuse_file_info info) {
  const Histogram::Timer timer(write_latency);
  MountState& mount = call.mount;
  const bool direct = IsDirect(info);
  const bool from_mapping = info.writepage != 0;
  const bool kill_setid = write.kill_setid;
  const size_t size = write.data.size();
  if (!direct) open->known.has_pages = true;
  // Writes through other opens are followed by an FSYNC if they need one.
  bool commits = open->direct && (info.flags & O_DSYNC) != 0;
  if (from_mapping) commits = CommitsWriteBack(open->written_back, offset, size);

  Buffer data = co_await mount.channel.inbox().Admit(std::move(write));
  CO_RETURN_IF_ERROR(CheckLocksHeld(mount, *open));
  if (!from_mapping && MayHavePrivileges(*open, kill_setid)) {
    CO_RETURN_IF_ERROR(co_await DropPrivileges(mount, *open, kill_setid));
  }
  if (direct && size > 0 && MustWriteBackFirst(mount, *open)) {
    data = co_await WriteBackUnder(call, offset, std::move(data));
  }
  FileHandle* file = open->file.get();
  if (file->mode().append != (!from_mapping && (info.flags & O_APPEND) != 0)) {
    // An empty write reports a write that was lost before the other handle was opened.
    CO_RETURN_IF_ERROR((co_await file->Write(offset, Buffer())).status());
    if (!open->file_with_append_flipped) {
      CO_RETURN_IF_ERROR(co_await OpenWithAppendFlipped(mount, *open));
    }
    file = open->file_with_append_flipped.get();
  }
  if (call.answered()) co_return absl::OkStatus();

  uint64_t written_at = offset;
  if (from_mapping) {
    CO_RETURN_IF_ERROR(co_await WriteMappedPages(mount.coherence, *file, offset, std::move(data)));
  } else if (direct && (open->direct || !file->mode().append)) {
    CO_RETURN_IF_ERROR(
        co_await WriteAroundCache(mount.coherence, *open, *file, offset, std::move(data)));
  } else {
    CO_ASSIGN_OR_RETURN(written_at, co_await file->Write(offset, std::move(data)));
  }
  written_bytes.Add(size);
  NoteTransfer(call, call.inode, Direction::kWrite, size);
  if (commits) CO_RETURN_IF_ERROR(co_await file->Sync());
  call.Reply(fuse_reply_write, size);

  if (from_mapping) open->written_back.last_answered = Clock::now();
  // Another mount had appended, so the kernel has cached these bytes in the wrong place.
  if (!open->direct && written_at != offset)
    co_await mount.coherence.InvalidateInode(call.inode, true);
  co_return absl::OkStatus();
}

Outcome PrepareForeignWrite(MountState& mount, OpenRef open, bool kill_setid) {
  CO_RETURN_IF_ERROR(CheckLocksHeld(mount, *open));
  if (!MayHavePrivileges(*open, kill_setid)) co_return absl::OkStatus();
  co_return co_await DropPrivileges(mount, *open, kill_setid);
}

// The kernel writes back both ranges beforehand, and drops the target's pages afterwards.
Outcome CopyRange(Call& call, OpenRef from, uint64_t from_offset, OpenRef to, uint64_t to_offset,
                  size_t length) {
  const Resizes::Scope resize(call.mount.resizes, to->known, call.caller.pid);
  absl::Status status = co_await PrepareToModify(call, *to);
  length = std::min(length, kMaxCopyBytes);
  size_t copied = 0;
  while (status.ok() && copied < length && !call.answered()) {
    const size_t step = std::min(length - copied, kMaxRequestBytes);
    absl::StatusOr<BufferList> buffers = co_await from->file->Read(from_offset + copied, step);
    status = buffers.status();
    if (!status.ok() || TotalSize(*buffers) == 0) break;
    for (Buffer& buffer : *buffers) {
      const size_t size = buffer.size();
      const auto written = co_await to->file->Write(to_offset + copied, std::move(buffer));
      status = written.status();
      if (!status.ok()) break;
      copied += size;
    }
  }
  if (copied == 0) CO_RETURN_IF_ERROR(status);
  NoteTransfer(call, from->inode, Direction::kRead, copied);
  NoteTransfer(call, to->inode, Direction::kWrite, copied);
  call.Reply(fuse_reply_write, copied);
  co_return absl::OkStatus();
}

Outcome Allocate(Call& call, OpenRef open, int flags, uint64_t offset, uint64_t length) {
  const Resizes::Scope resize(call.mount.resizes, open->known, call.caller.pid);
  CO_RETURN_IF_ERROR(co_await PrepareToModify(call, *open));
  co_return co_await open->file->Allocate(flags, offset, length);
}

Outcome Seek(Call& call, OpenRef open, uint64_t offset, int whence) {
  if (offset > kMaxFileBytes) co_return ErrnoError(ENXIO);
  co_await call.mount.coherence.WriteBack(call.inode, offset, kMaxFileBytes);
  CO_ASSIGN_OR_RETURN(const uint64_t found, co_await open->file->Seek(offset, whence));
  call.Reply(fuse_reply_lseek, found);
  co_return absl::OkStatus();
}

Outcome Sync(Call& call, OpenRef open) {
  const Histogram::Timer timer(sync_latency);
  CO_RETURN_IF_ERROR(co_await open->file->Sync());
  co_return CheckLocksHeld(call.mount, *open);
}

Outcome Flush(Call& call, OpenRef open, uint64_t lock_owner) {
  flushes.Add();
  absl::Status status;
  if (open->file->mode().write) status = co_await open->file->Flush();
  status.Update(CheckLocksHeld(call.mount, *open));
  if (open->known.had_record_lock) {
    const FileLock all{.owner = lock_owner};
    status.Update(co_await UnlockAll(call.mount, call.inode, all));
  }
  co_return status;
}

Outcome Release(Call& call, OpenRef open) {
  MountState& mount = call.mount;
  mount.opens.erase(open->id);
  mount.activity.Release(open->id);
  call.Reply(fuse_reply_err, 0);
  if (open->controlled && mount.control != nullptr) mount.control->OnReleased(open->id);
  if (open->took_lock) co_await ReleaseLocks(mount, *open);
  co_return absl::OkStatus();
}

}  // namespace redfs::fuse
