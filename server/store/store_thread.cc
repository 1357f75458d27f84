#include "server/store/store_thread.h"

#include <sys/resource.h>

#include "base/log.h"
#include "server/store/locality.h"

namespace redfs::store {
namespace {

Task<absl::Status> Call(std::function<absl::Status()> work) { co_return work(); }

// The kernel lets root pass the limit. It is obeyed all the same, so that it stays the one switch
// that makes a whole pool resident.
bool MayLock(size_t bytes) {
  rlimit limit{};
  return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur >= bytes;
}

}  // namespace

Task<absl::StatusOr<std::unique_ptr<StoreThread>>> StoreThread::Start(
    std::string name, std::optional<int> numa_node) {
  CO_ASSIGN_OR_RETURN(auto thread, LoopThread::Start(name));
  std::unique_ptr<StoreThread> self(new StoreThread(std::move(thread), numa_node));
  if (numa_node) {
    auto move = self->Run([&] { return RunOnNumaNode(*numa_node); });
    CO_RETURN_IF_ERROR(co_await move);
  }
  co_return self;
}

Task<absl::Status> StoreThread::Run(std::function<absl::Status()> work) const {
  return RunOn(loop_, Call(std::move(work)));
}

Task<> StoreThread::Register(BufferPool& pool) {
  if (!MayLock(pool.budget_bytes())) co_return;
  auto registration = Run([&] { return loop_.RegisterMemory(pool.RegionToPin()); });
  const absl::Status status = co_await registration;
  registered_ = status.ok();
  if (!registered_) LogInfo("{}; each IO will pin its own pages", status);
}

Task<> StoreThread::Stop() {
  if (!std::exchange(registered_, false)) co_return;
  auto release = Run([this] {
    loop_.UnregisterMemory();
    return absl::OkStatus();
  });
  (co_await release).IgnoreError();
}

}  // namespace redfs::store
