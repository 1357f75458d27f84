// A regular file that is open on this mount, shared by all its handles.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "layout/committed_layout.h"
#include "layout/data_loop.h"
#include "layout/file_writer.h"
#include "readahead/readahead.h"

namespace redfs {

// Its tasks run on loop(). A `version` parameter is one that the file is known to have reached:
// the call sees that or a later one.
class OpenFile {
 public:
  enum class CommitReason : uint8_t {
    kRoutine,  // The tail goes to the redo.
    kSync,     // The same.
    kClose,    // The tail of a write-once file becomes a short stripe.
    kRelease,  // Any tail does, and the group is closed.
  };

  OpenFile(DataLoop& loop, InodeId inode);

  // These may be called on any thread.
  Loop& loop() const { return loop_.loop(); }
  Attributes WithLocalWrites(Attributes committed) const;
  bool has_local_writes() const;
  // How often written bytes have been lost, and why they last were.
  uint64_t losses() const { return losses_.load(); }
  absl::Status last_loss() const;

  // Counts a handle.
  Task<> Attach();
  // After the last handle, ends only when the delegation has gone back or a new handle has come.
  Task<> Detach();
  // Commits, and makes later calls fail. Must be awaited before destruction.
  Task<> Close();

  Task<absl::StatusOr<BufferList>> Read(DataVersion version, uint64_t offset, size_t size);
  Task<absl::StatusOr<size_t>> ReadInto(DataVersion version, uint64_t offset,
                                        std::span<char> destination);
  Task<absl::StatusOr<uint64_t>> Seek(DataVersion version, uint64_t offset, bool to_data);

  // With no offset, appends. Returns the offset. `losses` is the count that the caller has seen: a
  // write must not follow one that was lost.
  Task<absl::StatusOr<uint64_t>> Write(std::optional<uint64_t> offset, Buffer data,
                                       uint64_t losses);

  // These commit before they return.
  Task<absl::Status> Truncate(uint64_t size);
  // Punches `hole`, unless it is empty, and grows the file to `min_size`.
  Task<absl::Status> Reshape(ByteRange hole, uint64_t min_size);

  Task<absl::Status> Commit(CommitReason reason);

  // For a caller that is about to set the mtime. If the file has just been created and has had no
  // commit, its first will leave the mtime alone, so the two can be made side by side: returns
  // true. Should only the commit be made, the mtime is that of the creation; should only the
  // change, the file is empty. Any other file could pass for a finished copy, or for an unchanged
  // one.
  Task<bool> LeaveMtimeToCaller();

  // Commits, and gives the delegation back.
  Task<> ReleaseWriter();

  // Upkeep has moved some of the file's bytes.
  Task<> NoteMoved();

  // Give memory back.
  void Reclaim();
  void ForgetLayout() { committed_.Forget(); }

 private:
  struct LocalWrites {
    uint64_t size = 0;
    uint64_t bytes = 0;
    std::optional<Timestamp> mtime;
  };

  static constexpr ByteRange kWholeFile{0, kMaxFileBytes};
  static absl::Status ClosedError() { return absl::CancelledError("the mount is stopping"); }

  // The writer, unless its changes have been lost.
  FileWriter* live_writer() const { return writer_lost_ ? nullptr : writer_.get(); }
  uint64_t size() const;

  bool Knows(DataVersion version, ByteRange range) const;
  Task<absl::Status> Learn(DataVersion version, ByteRange range);
  Task<absl::Status> FetchLayout(uint64_t offset, bool fresh);
  Task<absl::Status> ReadOnce(uint64_t offset, std::span<char> destination);
  void SetState(FileState state);

  // These need `change_mutex_`.
  Task<absl::Status> EnsureWriter();
  Task<> AdoptTail();
  Task<absl::Status> RewriteCrowdedBlocks();
  Task<> DropWriter();
  void NoteChange(ByteRange range);

  // These need `layout_mutex_`.
  Task<absl::Status> SendCommit(bool requested);
  void LoseChanges(const absl::Status& cause);

  void Publish();
  void ReleaseWriterSoon();
  Task<> CommitInBackground();

  DataLoop& loop_;
  const InodeId inode_;
  CommittedLayout committed_;
  Readahead readahead_;
  std::unique_ptr<FileWriter> writer_;
  bool writer_lost_ = false;
  bool commit_in_doubt_ = false;
  uint64_t shrinks_ = 0;  // A read that overlaps one may hold zeros for what was cut off.
  bool releasing_ = false;
  bool closed_ = false;
  size_t handles_ = 0;

  Mutex change_mutex_;  // One change at a time; also guards making and dropping the writer.
  Mutex layout_mutex_;  // One commit or layout fetch at a time. Taken second.
  Condition lingering_;
  Timer commit_timer_;
  Timer idle_timer_;
  TaskScope background_;

  mutable std::mutex published_mutex_;
  std::optional<LocalWrites> published_;
  absl::Status last_loss_;
  std::atomic<uint64_t> losses_ = 0;
};

}  // namespace redfs
