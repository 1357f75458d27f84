// Real servers in the test's own process, on real files and TCP, and file systems on them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "layout/file_system.h"
#include "server/meta/meta_server.h"
#include "server/store/store_server.h"
#include "tests/support/growth.h"
#include "tests/support/support.h"

namespace redfs::testing {

using File = std::shared_ptr<FileHandle>;

class Cluster {
 public:
  explicit Cluster(size_t nodes = 6, uint64_t node_bytes = 1 * kGiB);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  // A further client. The first is `fs()`.
  FileSystem& Mount(FileSystemOptions options = {});
  FileSystem& fs() { return mounts_.empty() ? Mount() : *mounts_.front(); }

  // Stops and destroys every client. REQUIRES: their files have been dropped.
  void Unmount();

  // It comes back at the same address, with the options as they then are.
  void StopMeta();
  void StartMeta();
  MetaOptions& meta_options() { return meta_options_; }

  void StopNode(size_t node);
  // The failure domain is the node's name unless one is given.
  void StartNode(size_t node, const std::string& failure_domain = "");
  std::string DevicePath(size_t node) const;

  File Create(const std::string& name) { return Create(fs(), name); }
  static File Create(FileSystem& mount, const std::string& name);
  static File Open(FileSystem& mount, InodeId inode, OpenMode mode = {true, true});

  LayoutRange Layout(const File& file);
  uint64_t UsedBytes();

 private:
  ClusterMap Map();

  Loop& loop_ = TestLoop();
  TempDirectory directory_;
  const TransportOptions transport_{.key = ClusterKey::Generate()};
  const uint64_t node_bytes_;
  MetaOptions meta_options_;
  std::unique_ptr<MetaServer> meta_;
  std::vector<std::unique_ptr<StoreServer>> nodes_;
  std::vector<std::unique_ptr<FileSystem>> mounts_;
};

// In calls of 1 MiB.
absl::Status TryWrite(const File& file, uint64_t offset, std::string_view bytes);
void Write(const File& file, uint64_t offset, std::string_view bytes);
std::string Read(const File& file, uint64_t offset, size_t size);

// Compares without printing megabytes.
void RequireSame(std::string_view actual, std::string_view expected);

}  // namespace redfs::testing
