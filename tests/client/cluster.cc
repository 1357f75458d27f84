#include "tests/client/cluster.h"

#include <sys/stat.h>

#include <algorithm>

namespace redfs::testing {
namespace {

constexpr ClusterId kOwnCluster{42};

}  // namespace

Cluster::Cluster(size_t nodes, uint64_t node_bytes) : node_bytes_(node_bytes), nodes_(nodes) {
  meta_options_ = {.cluster = kOwnCluster,
                   .state_directory = directory_.path() + "/meta",
                   .listen = {"127.0.0.1", 0},
                   .transport = transport_};
  StartMeta();
  for (size_t node = 0; node < nodes; ++node) StartNode(node);
}

Cluster::~Cluster() {
  for (const auto& mount : mounts_) CHECK(Await(mount->Stop()) == absl::OkStatus());
  for (size_t node = 0; node < nodes_.size(); ++node) StopNode(node);
  StopMeta();
}

void Cluster::Unmount() {
  for (const auto& mount : std::exchange(mounts_, {})) Must(Await(mount->Stop()));
}

void Cluster::StopMeta() {
  if (meta_) Await(meta_->Stop());
  meta_.reset();
}

void Cluster::StartMeta() {
  meta_ = Must(Await(MetaServer::Start(meta_options_)));
  meta_options_.listen = meta_->address();
}

FileSystem& Cluster::Mount(FileSystemOptions options) {
  options.metadata_servers = {meta_->address()};
  options.transport = transport_;
  mounts_.push_back(Must(Await(FileSystem::Start(options))));
  const auto running = std::ranges::count_if(nodes_, [](const auto& node) { return !!node; });
  AwaitCondition(
      [&] { return std::ranges::count(Map().devices, true, &DeviceInfo::up) == running; });
  return *mounts_.back();
}

void Cluster::StopNode(size_t node) {
  if (nodes_[node]) Await(nodes_[node]->Stop());
  nodes_[node].reset();
}

void Cluster::StartNode(size_t node, const std::string& failure_domain) {
  const std::string name = fmt::format("node{}", node);
  nodes_[node] = Must(
      Await(StoreServer::Start({.cluster = kOwnCluster,
                                .name = name,
                                .failure_domain = failure_domain.empty() ? name : failure_domain,
                                .state_directory = directory_.path() + "/" + name,
                                .devices = {{DevicePath(node), node_bytes_}},
                                .listen = {"127.0.0.1", 0},
                                .metadata_servers = {meta_options_.listen},
                                .transport = transport_})));
}

std::string Cluster::DevicePath(size_t node) const {
  return fmt::format("{}/device{}", directory_.path(), node);
}

File Cluster::Create(FileSystem& mount, const std::string& name) {
  const NewInode inode{.mode = S_IFREG | 0644, .delegate = true};
  return Open(mount, Must(Await(mount.names().Create(kRootInode, name, inode))).attributes.inode);
}

File Cluster::Open(FileSystem& mount, InodeId inode, OpenMode mode) {
  return Must(Await(mount.Open(inode, mode)));
}

LayoutRange Cluster::Layout(const File& file) {
  return Must(Await(fs().names().FetchLayout(file->inode(), 0, /*fresh=*/true)));
}

ClusterMap Cluster::Map() { return Must(Await(fs().names().FetchClusterMap())); }

uint64_t Cluster::UsedBytes() {
  uint64_t used = 0;
  for (const DeviceInfo& device : Map().devices) used += device.used_bytes;
  return used;
}

absl::Status TryWrite(const File& file, uint64_t offset, std::string_view bytes) {
  for (size_t done = 0; done < bytes.size(); done += kMiB) {
    RETURN_IF_ERROR(
        Await(file->Write(offset + done, Buffer::CopyOf(bytes.substr(done, kMiB)))).status());
  }
  return absl::OkStatus();
}

void Write(const File& file, uint64_t offset, std::string_view bytes) {
  Must(TryWrite(file, offset, bytes));
}

std::string Read(const File& file, uint64_t offset, size_t size) {
  std::string bytes;
  for (size_t done = 0; done < size && bytes.size() == done; done += kMiB) {
    for (const Buffer& view : Must(Await(file->Read(offset + done, std::min(kMiB, size - done))))) {
      bytes += view.view();
    }
  }
  return bytes;
}

void RequireSame(std::string_view actual, std::string_view expected) {
  REQUIRE(actual.size() == expected.size());
  if (actual == expected) return;
  FAIL("the first difference is at byte "
       << std::ranges::mismatch(actual, expected).in1 - actual.begin());
}

}  // namespace redfs::testing
