// Serves one ring: takes its submissions, runs them side by side, and posts their completions.
#pragma once

#include <cstdint>
#include <memory>

#include "base/fd.h"
#include "base/sync.h"
#include "base/threads.h"
#include "usrbio/ring_reader.h"
#include "usrbio/shared_memory.h"
#include "usrbio/user.h"

namespace redfs::usrbio {

// A busy ring is looked at whenever a request completes, and by the clock in between, so its job
// makes no system call to submit. A quiet one sleeps until Wake().
class Ring {
 public:
  // `memory` is sealed, and large enough for `request`. `notifier` writes to pipes, whose readers
  // can make a write block.
  Ring(User& user, std::shared_ptr<const SharedMemory> memory, const CreateRing& request,
       WorkerPool& notifier);
  ~Ring();

  // Runs until Close() has been called and the last request has ended.
  Task<> Serve();

  void Wake() { changed_.NotifyAll(); }
  void Close();

  // EBUSY if the ring has a pipe already.
  absl::Status AttachPipe(std::shared_ptr<Fd> pipe);

 private:
  struct Pipe;

  bool HasRoom() const;
  // Starts one turn's share of the submissions, and returns whether there were any.
  bool StartRequests();
  Task<> Run(Submission request);
  Task<absl::StatusOr<size_t>> Execute(const Submission& request);
  void Publish();

  User& user_;
  std::shared_ptr<const SharedMemory> memory_;
  RingReader reader_;
  uint64_t flags_;
  WorkerPool& notifier_;
  std::shared_ptr<Pipe> pipe_;

  uint32_t in_flight_ = 0;
  bool closing_ = false;
  Condition changed_;
};

}  // namespace redfs::usrbio
