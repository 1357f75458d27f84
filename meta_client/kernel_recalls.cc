#include "meta_client/kernel_recalls.h"

#include <algorithm>

namespace redfs::meta_client {
namespace {

// A release may have data to commit before it unlocks.
constexpr Duration kReleaseLimit = std::chrono::seconds(3);

// How long an invalidation is awaited within kWakeUpAllowance.
constexpr Duration kLateInvalidationWait = std::chrono::milliseconds(200);

}  // namespace

Task<> KernelRecalls::PassOn(const wire::RecallRequest& request) {
  if (kernel_ == nullptr) co_return;
  const auto progress = std::make_shared<Progress>();
  const Instant now = Loop::Current().now();
  for (const wire::Revocation& revocation : request.revoked()) {
    const InodeId inode{revocation.inode()};
    const Instant until = cache_.KernelTrustsUntil(inode);
    const bool data = (revocation.rights() & wire::RIGHT_CONTENT) != 0;
    // Pages and ACLs have no timeout, so those of an inode that was ever shown are dropped.
    if (until != Instant{}) Start(kernel_->InvalidateInode(inode, data), until, progress);
  }
  for (const wire::Name& name : request.removed()) {
    const Instant until = cache_.KernelTrustsUntil(InodeId{name.inode()});
    if (until + kWakeUpAllowance <= now) continue;
    Start(kernel_->InvalidateName(InodeId{name.directory()}, name.name()), until, progress);
  }
  if (request.finish_releases() != 0) {
    const InodeId inode{request.finish_releases()};
    Start(kernel_->FinishReleases(inode), now + kReleaseLimit, progress);
  }
  if (progress->unfinished > 0 && progress->deadline > now) {
    co_await progress->finished.WaitFor(progress->deadline - now);
  }
}

void KernelRecalls::Start(Task<> call, Instant deadline,
                          const std::shared_ptr<Progress>& progress) {
  ++progress->unfinished;
  const Instant late =
      std::min(deadline + kWakeUpAllowance, Loop::Current().now() + kLateInvalidationWait);
  progress->deadline = std::max({progress->deadline, deadline, late});
  calls_.Spawn(Track(std::move(call), progress));
}

Task<> KernelRecalls::Track(Task<> call, std::shared_ptr<Progress> progress) {
  co_await call;
  if (--progress->unfinished == 0) progress->finished.NotifyAll();
}

}  // namespace redfs::meta_client
