// A loop that serves a data node's network, its devices, or both.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/buffer.h"
#include "base/threads.h"

namespace redfs::store {

class StoreThread {
 public:
  // Uses the caller's loop, and leaves its thread where it is.
  StoreThread() = default;

  // Starts a thread. What it allocates, and the threads that it starts, stay on `numa_node`.
  static Task<absl::StatusOr<std::unique_ptr<StoreThread>>> Start(std::string name,
                                                                  std::optional<int> numa_node);

  Loop& loop() const { return loop_; }
  std::optional<int> numa_node() const { return numa_node_; }

  // Calls `work` on the loop.
  Task<absl::Status> Run(std::function<absl::Status()> work) const;

  // Registers the pool with the loop's io_uring, if the locked-memory limit allows.
  Task<> Register(BufferPool& pool);

  // Must be awaited before destruction, once no IO is in flight.
  Task<> Stop();

 private:
  StoreThread(std::unique_ptr<LoopThread> thread, std::optional<int> numa_node)
      : thread_(std::move(thread)), loop_(thread_->loop()), numa_node_(numa_node) {}

  std::unique_ptr<LoopThread> thread_;
  Loop& loop_ = Loop::Current();
  std::optional<int> numa_node_;
  bool registered_ = false;
};

}  // namespace redfs::store
