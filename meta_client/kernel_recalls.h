// Passes a recall on to the kernel, and waits until the kernel can no longer act on what it knew.
#pragma once

#include <memory>
#include <vector>

#include "base/sync.h"
#include "meta_client/inode_cache.h"

namespace redfs::meta_client {

class KernelRecalls {
 public:
  explicit KernelRecalls(const InodeCache& cache) : cache_(cache) {}

  void SetKernel(KernelCache* kernel) { kernel_ = kernel; }
  bool has_kernel() const { return kernel_ != nullptr; }

  // An invalidation can block behind a local call that itself waits for the server, so this also
  // ends when the kernel's timeouts have passed.
  Task<> PassOn(const wire::RecallRequest& request);

  Task<> Stop() { return calls_.Stop(); }

 private:
  struct Progress {
    size_t unfinished = 0;
    Instant deadline;
    Condition finished;
  };

  void Start(Task<> call, Instant deadline, const std::shared_ptr<Progress>& progress);
  static Task<> Track(Task<> call, std::shared_ptr<Progress> progress);

  const InodeCache& cache_;
  KernelCache* kernel_ = nullptr;
  TaskScope calls_;
};

}  // namespace redfs::meta_client
