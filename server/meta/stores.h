// The stores that hold the two namespaces, and which key lives in which.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "proto/ids.h"
#include "server/meta/kv_store.h"

namespace redfs::meta {

// No transaction spans two stores. Copies share the stores.
class Stores {
 public:
  // With no `files`, the flat namespace is in `names` too.
  explicit Stores(std::shared_ptr<KvStore> names, std::vector<std::shared_ptr<KvStore>> files = {});

  // The hierarchical namespace.
  KvStore& names() const { return *all_.front(); }

  // Holds all of a file's records, its entries in the index from devices to groups, and the dead
  // shards that its changes have queued.
  KvStore& FilesOf(InodeId inode) const;

  // The stores of the flat namespace. Each has a part of every device's index and queue.
  const std::vector<KvStore*>& files() const { return files_; }

  // Each store once, that of the names first.
  const std::vector<KvStore*>& all() const { return all_; }

  // Where a key belongs that comes from another set of stores.
  KvStore& HolderOf(std::string_view key) const;

  // All the stores as they are at one moment, read-only.
  Stores Snapshot() const;

  // How many copies there are and where, as a phrase for an operator.
  std::string DescribeRedundancy() const;

 private:
  std::vector<std::shared_ptr<KvStore>> owned_;
  std::vector<KvStore*> all_;
  std::vector<KvStore*> files_;
};

}  // namespace redfs::meta
