#include "server/store/deferred_pages.h"

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "server/store/format.h"

namespace redfs::store {

DeferredPages::DeferredPages(Device& device, Committer& committer, size_t budget_bytes,
                             Duration delay)
    : device_(device),
      committer_(committer),
      budget_pages_(budget_bytes / kPageBytes),
      delay_(delay) {}

absl::Status DeferredPages::Replay(Index& index) {
  RETURN_IF_ERROR(index.Scan(kDeferredKeyPrefix, [&](std::string_view key, std::string_view value) {
    const absl::StatusOr<uint64_t> page = DecodeDeferredKey(key);
    if (!page.ok()) return page.status();
    if (*page < kFirstDataPage || *page >= device_.capacity_pages()) {
      return DamagedIndexError("a deferred page lies outside the device");
    }
    const absl::StatusOr<PageOwner> owner = DecodeDeferredOwner(value);
    if (!owner.ok()) return owner.status();
    const Buffer image = AllocatePages(1);
    value.copy(image.data(), kPageBytes);
    images_[*page] = {image, *owner};
    return absl::OkStatus();
  }));
  StartWriter();
  return absl::OkStatus();
}

void DeferredPages::Put(uint64_t page, Buffer image, const PageOwner& owner, IndexBatch& batch) {
  batch.push_back({DeferredKey(page), EncodeDeferredPage(image.view(), owner)});
  images_[page] = {std::move(image), owner, committer_.next_number()};
  StartWriter();
  if (IsBatchFull()) wake_writer_.NotifyAll();
}

void DeferredPages::Drop(Extent extent, IndexBatch& batch) {
  auto image = images_.lower_bound(extent.first);
  while (image != images_.end() && image->first < extent.end()) {
    batch.push_back({DeferredKey(image->first), std::nullopt});
    image = images_.erase(image);
  }
}

Task<absl::Status> DeferredPages::Read(Extents extents, PageOwner owner, std::span<char> bytes) {
  absl::InlinedVector<DeviceIo, 2> pieces;
  for (const Extent& extent : extents) {
    auto image = images_.lower_bound(extent.first);
    for (uint64_t page = extent.first; page < extent.end();) {
      const uint64_t next_image = image == images_.end() ? extent.end() : image->first;
      uint64_t pages = 1;
      if (next_image == page) {
        (image++)->second.bytes.view().copy(bytes.data(), kPageBytes);
      } else {
        pages = std::min(next_image, extent.end()) - page;
        pieces.push_back({page, bytes.first(pages * kPageBytes), owner});
      }
      page += pages;
      owner = owner.After(pages);
      bytes = bytes.subspan(pages * kPageBytes);
    }
  }
  if (pieces.empty()) co_return absl::OkStatus();
  co_return co_await device_.Read(pieces);
}

Task<absl::Status> DeferredPages::AwaitRoom() {
  while (images_.size() > budget_pages_) CO_RETURN_IF_ERROR(co_await WriteBack());
  co_return absl::OkStatus();
}

Task<> DeferredPages::AwaitWrites() { const Mutex::Guard guard = co_await writing_.Lock(); }

Task<> DeferredPages::Stop() {
  stopping_ = true;
  wake_writer_.NotifyAll();
  co_await writer_.Stop();
}

void DeferredPages::StartWriter() {
  if (writer_.size() == 0 && !images_.empty()) writer_.Spawn(WriteBackWhileNeeded());
}

Task<> DeferredPages::WriteBackWhileNeeded() {
  co_await Yield();  // Whoever started this has yet to queue its commit.
  bool failing = false;
  while (!images_.empty() && committer_.failure().ok()) {
    if (!stopping_ && (failing || !IsBatchFull())) co_await wake_writer_.WaitFor(delay_);
    const absl::Status status = co_await WriteBack();
    if (!status.ok() && !failing) LogWarning("{}; deferred pages stay in the index", status);
    failing = !status.ok();
    if (failing && stopping_) break;
  }
}

Task<absl::Status> DeferredPages::WriteBack() {
  const Mutex::Guard guard = co_await writing_.Lock();
  CO_RETURN_IF_ERROR(committer_.failure());
  if (images_.empty()) co_return absl::OkStatus();
  std::vector<DeviceIo> pieces;
  std::vector<Image> written;
  for (const auto& [page, image] : images_) {
    if (!committer_.IsDurable(image.commit)) continue;
    pieces.push_back({page, image.bytes.span(), image.owner});
    written.push_back(image);
  }
  CO_RETURN_IF_ERROR(co_await device_.Write(pieces));

  IndexBatch batch;
  for (size_t i = 0; i < pieces.size(); ++i) {
    // A page that was appended to meanwhile has a newer record, which must stay.
    const auto image = images_.find(pieces[i].page);
    if (image != images_.end() && image->second.commit == written[i].commit) {
      Drop({pieces[i].page, 1}, batch);
    }
  }
  // Even with nothing to drop, this waits until the images that were skipped are durable.
  co_return co_await committer_.Commit(std::move(batch), FlushDevice::kFirst);
}

}  // namespace redfs::store
