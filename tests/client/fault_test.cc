// Files through layout/, while data nodes stop, fill up and return bad bytes.
#include <fstream>

#include "tests/client/cluster.h"

namespace redfs::testing {
namespace {

// One file for each way of storing a tail.
struct Samples {
  explicit Samples(Cluster& cluster) {
    for (const size_t size : {5 * kKiB, 100 * kKiB, kMiB + 77, (2 * kMiB) + (70 * kKiB)}) {
      for (const bool redo : {false, true}) {
        files.push_back(cluster.Create(std::to_string(files.size())));
        contents.push_back(RandomBytes(size, files.size()));
        Write(files.back(), 0, contents.back());
        Must(Await(redo ? files.back()->Sync() : files.back()->Flush()));
      }
    }
  }

  void Verify(FileSystem& mount) const {
    for (size_t i = 0; i < files.size(); ++i) {
      const File file = Cluster::Open(mount, files[i]->inode());
      const std::string_view content = contents[i];
      RequireSame(Read(file, content.size() / 3, 9), content.substr(content.size() / 3, 9));
      RequireSame(Read(file, 0, content.size() + 1), content);
    }
  }

  std::vector<File> files;
  std::vector<std::string> contents;
};

TEST_CASE_METHOD(Cluster, "files read back with each pair of nodes stopped") {
  const Samples samples(*this);
  FileSystem& reader = Mount();
  const Growth rebuilt("client_rebuilt_bytes_total");
  for (size_t first = 0; first < 6; ++first) {
    StopNode(first);
    for (size_t second = first + 1; second < 6; ++second) {
      CAPTURE(first, second);
      StopNode(second);
      samples.Verify(reader);
      StartNode(second);
    }
    StartNode(first);
  }
  CHECK(rebuilt() > 0);
}

TEST_CASE_METHOD(Cluster, "no reader sees the flipped bytes of two devices") {
  const Samples samples(*this);
  for (const size_t node : {1, 4}) {
    std::fstream device(DevicePath(node), std::ios::in | std::ios::out | std::ios::binary);
    const std::streamoff size = device.seekg(0, std::ios::end).tellg();
    // The superblock is spared, and so are the pages that were never written.
    for (std::streamoff offset = kPageBytes + 9; offset < size; offset += kPageBytes) {
      const int byte = device.seekg(offset).get();
      if (byte != 0) device.seekp(offset).put(static_cast<char>(~byte));
    }
  }
  const Growth damaged("client_damaged_shard_reads_total");
  samples.Verify(Mount());
  CHECK(damaged() > 0);
}

TEST_CASE_METHOD(Cluster, "every device may have bad pages, while no row has more than two") {
  const std::string content = RandomBytes(kMiB, 1);
  const File writer = Create("f");
  Write(writer, 0, content);
  Must(Await(writer->Flush()));
  for (size_t node = 0; node < 6; ++node) {
    std::fstream device(DevicePath(node), std::ios::in | std::ios::out | std::ios::binary);
    const std::streamoff offset = kMiB + (node / 2 * 7 * kPageBytes);  // In the only shard.
    const int byte = device.seekg(offset).get();
    device.seekp(offset).put(static_cast<char>(~byte));
  }
  const Growth damaged("client_damaged_shard_reads_total");
  RequireSame(Read(Open(Mount(), writer->inode()), 0, kMiB), content);
  CHECK(damaged() >= 6);
}

TEST_CASE_METHOD(Cluster, "with three nodes stopped a read fails, and works once they are back") {
  const std::string content = RandomBytes(kMiB, 1);
  const File writer = Create("f");
  Write(writer, 0, content);
  Must(Await(writer->Flush()));
  const File file = Open(Mount({.io_timeout = std::chrono::seconds(2)}), writer->inode());
  for (const size_t node : {0, 1, 2}) StopNode(node);
  CHECK(ErrnoOf(Await(file->Read(0, kMiB)).status()) == EIO);
  for (const size_t node : {0, 1, 2}) StartNode(node);
  AwaitCondition([&] { return Await(file->Read(0, kMiB)).ok(); });
  RequireSame(Read(file, 0, kMiB), content);
}

TEST_CASE_METHOD(Cluster, "a writer carries on through two deaths, keeping two parity shards") {
  const std::string content = RandomBytes((12 * kMiB) + 5, 1);
  const std::string_view bytes = content;
  const File file = Create("f");
  Write(file, 0, bytes.substr(0, 100'000));
  Must(Await(file->Sync()));
  Write(file, 100'000, bytes.substr(100'000, (6 * kMiB) - 100'000));
  StopNode(2);
  Write(file, 6 * kMiB, bytes.substr(6 * kMiB, 3 * kMiB));
  RequireSame(Read(file, 0, 9 * kMiB), bytes.substr(0, 9 * kMiB));
  StopNode(5);
  Write(file, 9 * kMiB, bytes.substr(9 * kMiB));
  Must(Await(file->Sync()));
  const LayoutRange layout = Layout(file);
  const auto last = std::ranges::find(layout.groups, layout.extents.back().group, &Group::id);
  CHECK(last->geometry == Geometry{2, 2});

  StartNode(2);
  StartNode(5);
  StopNode(0);
  StopNode(1);
  RequireSame(Read(Open(Mount(), file->inode()), 0, content.size()), content);
}

TEST_CASE("a full cluster loses the write aloud, keeps what was synced, and leaks nothing") {
  Cluster cluster(6, 8 * kMiB);
  const std::string kept = RandomBytes(kMiB, 1);
  File file = cluster.Create("f");
  Write(file, 0, kept);
  Must(Await(file->Sync()));
  absl::Status status = TryWrite(file, kMiB, RandomBytes(40 * kMiB, 2));
  status.Update(Await(file->Sync()));
  CHECK(ErrnoOf(status) == ENOSPC);
  CHECK(ErrnoOf(TryWrite(file, 0, "x")) == ENOSPC);
  CHECK(ErrnoOf(Await(file->Flush())) == ENOSPC);
  CHECK(ErrnoOf(Await(cluster.fs().Rename({kRootInode, "f", kRootInode, "good"}))) == ENOSPC);
  file = Cluster::Open(cluster.fs(), file->inode());
  RequireSame(Read(file, 0, kMiB), kept);

  file.reset();
  Must(Await(cluster.fs().names().Unlink(kRootInode, "f")));
  AwaitCondition([&] { return cluster.UsedBytes() == 0; });
  file = cluster.Create("g");
  Write(file, 0, RandomBytes(16 * kMiB, 3));
  Must(Await(file->Flush()));
}

}  // namespace
}  // namespace redfs::testing
