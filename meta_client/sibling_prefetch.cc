#include "meta_client/sibling_prefetch.h"

#include "base/metrics.h"
#include "proto/names.h"

namespace redfs::meta_client {
namespace {

Counter prefetched("meta_client_prefetched_inodes_total");

constexpr uint32_t kMissesPerPage = 4;
constexpr size_t kMaxDirectories = 4096;
constexpr Duration kRest = std::chrono::seconds(30);

}  // namespace

void SiblingPrefetch::NoteMiss(InodeId directory) {
  // A directory that other mounts keep changing has no cached facts. In one that is too large for
  // the cache, pages would only push each other out.
  const InodeFacts* facts = cache_.Facts(directory);
  if (facts == nullptr || !cache_.HasRoomFor(facts->entries) || fetches_.stopping()) return;
  if (directories_.size() >= kMaxDirectories) {
    absl::erase_if(directories_, [](const auto& entry) { return !entry.second.fetching; });
  }
  Progress& progress = directories_[directory];
  if (Loop::Current().now() < progress.resting_until) return;
  if (++progress.misses < kMissesPerPage || progress.fetching) return;
  progress.misses = 0;
  progress.fetching = true;
  fetches_.Spawn(FetchPage(directory, progress.cookie));
}

Task<> SiblingPrefetch::FetchPage(InodeId directory, uint64_t cookie) {
  wire::ListRequest request;
  request.set_directory(Raw(directory));
  request.set_cookie(cookie);
  const Ticket ticket = cache_.recent().Begin();
  const CallOptions options{.background = true};
  const auto reply = co_await lease_.Call<wire::ListReply>(wire::META_LIST, request, options);
  Progress next{.resting_until = Loop::Current().now() + kRest};
  if (reply.ok()) {
    cache_.Put(ticket, reply->directory());
    bool granted = false;
    for (const wire::ListEntry& entry : reply->entries()) {
      cache_.PutEntry(ticket, directory, entry.name(), entry.inode());
      granted |= entry.inode().rights() != 0;
    }
    prefetched.Add(reply->entries_size());
    if (granted && !reply->last()) {
      next = {.misses = directories_[directory].misses,
              .cookie = NameCookie(reply->entries().rbegin()->name())};
    }
  }
  directories_[directory] = next;
}

}  // namespace redfs::meta_client
