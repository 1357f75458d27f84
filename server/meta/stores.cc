#include "server/meta/stores.h"

#include "absl/strings/ascii.h"
#include "server/meta/keys.h"

namespace redfs::meta {

Stores::Stores(std::shared_ptr<KvStore> names, std::vector<std::shared_ptr<KvStore>> files)
    : owned_(std::move(files)) {
  owned_.insert(owned_.begin(), std::move(names));
  for (const std::shared_ptr<KvStore>& store : owned_) all_.push_back(store.get());
  files_.assign(all_.begin() + (all_.size() > 1 ? 1 : 0), all_.end());
}

KvStore& Stores::FilesOf(InodeId inode) const {
  return *files_[keys::BucketOf(inode) % files_.size()];
}

KvStore& Stores::HolderOf(std::string_view key) const {
  if (key.empty() || !absl::ascii_isupper(key.front())) return names();
  const std::optional<InodeId> file = keys::FileOf(key);
  return file ? FilesOf(*file) : *files_.front();
}

Stores Stores::Snapshot() const {
  std::vector<std::shared_ptr<KvStore>> files;
  for (size_t i = 1; i < all_.size(); ++i) files.push_back(all_[i]->Snapshot());
  return Stores(names().Snapshot(), std::move(files));
}

std::string Stores::DescribeRedundancy() const {
  if (all_.size() == 1) return names().DescribeRedundancy();
  std::string text = "names: " + names().DescribeRedundancy();
  for (size_t i = 0; i < files_.size(); ++i) {
    text += fmt::format("; files {}: {}", i + 1, files_[i]->DescribeRedundancy());
  }
  return text;
}

}  // namespace redfs::meta
