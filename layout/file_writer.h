// What this mount has done to a file under one use of its delegation, and not yet committed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "ec/stream_writer.h"
#include "layout/data_loop.h"
#include "proto/file.h"

namespace redfs {

// Changes are two layers of extents over the committed layout: those that the commit in flight
// carries, and those made since. Their positions are the stream's.
class FileWriter {
 public:
  FileWriter(DataLoop& loop, InodeId inode, const Delegation& delegation);

  Epoch epoch() const { return epoch_; }
  StreamWriter& stream() { return stream_; }
  const StreamWriter& stream() const { return stream_; }

  // The file with the changes.
  uint64_t size() const { return size_; }
  const std::string& inline_data() const { return inline_data_; }
  const ExtentMap& newest() const { return newest_.extents; }
  const ExtentMap& committing() const { return committing_.extents; }

  bool dirty() const { return newest_.dirty || committing_.dirty; }
  std::optional<Timestamp> mtime() const {
    return newest_.mtime ? newest_.mtime : committing_.mtime;
  }
  uint64_t uncommitted_bytes() const { return newest_.bytes + committing_.bytes; }

  // Whether a commit must come before the next change, to keep its delta within the limits.
  bool needs_commit() const;

  // Whether this looks like a file that is written from empty, closed and left alone.
  bool write_once() const { return began_empty_ && !appended_ && commits_with_data_ <= 1; }
  bool is_first_commit() const { return commits_with_data_ == 0; }
  void NoteAppendMode() { appended_ = true; }

  // See OpenFile::LeaveMtimeToCaller().
  bool ForgoMtime();

  // One change at a time.
  Task<absl::Status> Write(uint64_t offset, Buffer data);
  void Truncate(uint64_t size);
  void Punch(uint64_t from, uint64_t to);

  // Stores bytes that the file already has once more, at the end of the stream.
  void Move(uint64_t offset, Buffer data);

  // Takes the changes so far, waits until their bytes are durable, and returns their delta: or
  // nothing, if there is nothing to record. `requested` is false for a commit in the background.
  Task<absl::StatusOr<std::optional<FileDelta>>> BeginCommit(bool requested);
  void EndCommit();

  // A delta that only frees what was written and never committed. REQUIRES: the stream is stopped.
  FileDelta Abandon(FileState committed);

 private:
  struct Layer {
    ExtentMap extents;
    std::optional<Timestamp> mtime;
    uint64_t bytes = 0;
    bool dirty = false;
  };

  void Touch();

  const Epoch epoch_;
  StreamWriter stream_;
  uint64_t size_;
  std::string inline_data_;
  bool may_have_extents_;
  Layer newest_;
  Layer committing_;

  bool began_empty_;
  bool appended_ = false;
  bool has_begun_commit_ = false;
  uint32_t commits_with_data_ = 0;
};

}  // namespace redfs
