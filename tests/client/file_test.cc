// Files through layout/, on a healthy cluster.
#include <fcntl.h>

#include <random>

#include "base/sync.h"
#include "tests/client/cluster.h"

namespace redfs::testing {
namespace {

constexpr uint64_t kStripe = Geometry{}.stripe_bytes();

void Truncate(FileSystem& mount, const File& file, uint64_t size) {
  Must(Await(mount.SetAttributes(file->inode(), size, {})));
}

uint64_t SizeOf(FileSystem& mount, const File& file) {
  return mount.WithLocalWrites(Must(Await(mount.names().GetAttributes(file->inode()))).attributes)
      .size;
}

Task<> MustSync(File file) {
  const absl::Status status = co_await file->Sync();
  CHECK(status == absl::OkStatus());
}

TEST_CASE("random writes, truncates, syncs and reads agree with a byte array") {
  const uint64_t seed = GENERATE(range(1, 9)) + (100 * Catch::rngSeed());
  CAPTURE(seed);
  std::mt19937_64 random(seed);
  Cluster cluster;
  // Odd seeds run the data path on threads of its own.
  FileSystem& mount = cluster.Mount({.threads = seed % 2 == 1 ? 3U : 1U});
  FileSystem& other = cluster.Mount();
  File file = cluster.Create("f");
  std::string model;
  TaskScope syncs;
  // Sizes of every magnitude, often on the edges of pages, units and stripes.
  const auto pick = [&](int bits) {
    const uint64_t value = random() % (uint64_t{2} << (random() % bits));
    return random() % 3 == 0 ? RoundDown(value, kPageBytes << (random() % 7)) : value;
  };
  for (int step = 0; step < 400; ++step) {
    const uint64_t action = random() % 20;
    const uint64_t offset = random() % 3 == 0 ? model.size() % (9 * kMiB) : pick(23);
    const uint64_t size = 1 + pick(20) - (random() % 2);
    CAPTURE(step, action, offset, size);
    if (action < 8 && size > 0) {
      const std::string bytes = RandomBytes(size, random());
      Write(file, offset, bytes);
      model.resize(std::max(model.size(), offset + size));
      model.replace(offset, size, bytes);
    } else if (action == 8) {
      model.resize(random() % 4 == 0 ? 0 : offset);
      Truncate(mount, file, model.size());
    } else if (action == 9 && offset < model.size()) {
      Must(Await(file->Allocate(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size)));
      const uint64_t punched = std::min(size, model.size() - offset);
      model.replace(offset, punched, punched, '\0');
    } else if (action == 10) {
      syncs.Spawn(MustSync(file));  // Later steps overlap this commit.
    } else if (action == 11) {
      Must(Await(file->Sync()));
      RequireSame(Read(Cluster::Open(other, file->inode()), 0, SIZE_MAX / 2), model);
    } else if (action == 12) {
      Must(Await(file->Flush()));
      const InodeId inode = std::exchange(file, nullptr)->inode();
      if (random() % 2 == 0) Await(Sleep(std::chrono::milliseconds(5)));
      file = Cluster::Open(mount, inode);
    } else if (action < 16) {
      std::string bytes(size, 'x');
      bytes.resize(Must(Await(file->ReadInto(offset, bytes))));
      RequireSame(bytes, model.substr(std::min(offset, model.size()), size));
    } else {
      RequireSame(Read(file, offset, size), model.substr(std::min(offset, model.size()), size));
    }
    REQUIRE(SizeOf(mount, file) == model.size());
  }
  Await(syncs.Join());
  RequireSame(Read(file, 0, SIZE_MAX / 2), model);

  // Every shard that was ever made is deleted in the end.
  file.reset();
  Must(Await(mount.names().Unlink(kRootInode, "f")));
  if (seed % 100 == 1) AwaitCondition([&] { return cluster.UsedBytes() == 0; });
}

TEST_CASE_METHOD(Cluster, "a large file moves each byte once, and copies none") {
  const std::string content = RandomBytes(72 * kMiB, 1);  // More than one group.
  const File file = Create("f");
  const Growth copied("client_copied_bytes_total");
  const Growth appended("client_shard_appended_bytes_total");
  Write(file, 0, content);
  Must(Await(file->Flush()));
  CHECK(appended() == content.size() * 3 / 2);
  CHECK(Layout(file).groups.size() == 2);

  const File reader = Open(Mount(), file->inode());
  const Growth fetched("client_shard_read_bytes_total");
  SECTION("read in sequence") {
    RequireSame(Read(reader, 0, content.size()), content);
    CHECK(fetched() == content.size());
  }
  SECTION("read at random") {
    const Growth requests("client_shard_reads_total");
    std::mt19937_64 random(1);
    for (int i = 0; i < 500; ++i) {
      const uint64_t offset = (random() % (64 * kMiB / kPageBytes) * kPageBytes) + 100;
      RequireSame(Read(reader, offset, 1000), std::string_view(content).substr(offset, 1000));
    }
    CHECK(fetched() == 500 * kPageBytes);
    CHECK(requests() == 500);
  }
  SECTION("read into the caller's memory") {
    const Growth requests("client_shard_reads_total");
    std::string bytes(kMiB, '\0');
    CHECK(Must(Await(reader->ReadInto(kMiB + 5, bytes))) == kMiB);
    RequireSame(bytes, std::string_view(content).substr(kMiB + 5, kMiB));
    CHECK(requests() == 4);
  }
  CHECK(copied() == 0);
}

TEST_CASE_METHOD(Cluster, "a synced tail grows in the redo, then becomes a stripe") {
  const bool reopen = GENERATE(false, true);
  const OpenMode append{.read = true, .write = true, .append = true};
  File file = Open(fs(), Create("log")->inode(), append);
  const std::string content = RandomBytes(kStripe, 1);
  for (uint64_t size = 64 * kKiB; size <= kStripe; size += 64 * kKiB) {
    Write(file, 0, content.substr(size - (64 * kKiB), 64 * kKiB));
    Must(Await(file->Sync()));
    const std::vector<Group> groups = Layout(file).groups;
    REQUIRE(groups.size() == 1);
    CHECK(groups[0].length == size);
    CHECK(groups[0].striped_length == RoundDown(size, kStripe));
    CHECK(groups[0].redo.has_value() == (size < kStripe));
    // With `reopen`, each step comes from another mount, which adopts the tail.
    if (reopen) file = Open(Mount(), file->inode(), append);
  }
  RequireSame(Read(file, 0, kMiB), content);
  AwaitCondition([&] { return UsedBytes() == kStripe * 3 / 2; });
}

TEST_CASE_METHOD(Cluster, "a small file is one short stripe, for two metadata calls") {
  Write(Create("warm-up"), 0, RandomBytes(kStripe, 1));
  AwaitCondition([&] { return UsedBytes() == kStripe * 3 / 2; });
  const Growth calls("meta_client_calls_total");
  const Growth appends("client_shard_appends_total");
  const File file = Create("f");
  Write(file, 0, RandomBytes(100 * kKiB, 1));
  Must(Await(file->Flush()));
  CHECK(calls() == 2);
  CHECK(appends() == 6);
  AwaitCondition([&] { return UsedBytes() == (kStripe * 3 / 2) + (156 * kKiB); });
}

TEST_CASE_METHOD(Cluster, "a tiny file lives in its record until it outgrows it") {
  const File file = Create("f");
  std::string content = RandomBytes(kMaxInlineBytes, 1);
  Write(file, 0, content);
  Must(Await(file->Sync()));
  CHECK(Layout(file).groups.empty());
  RequireSame(Layout(file).state.inline_data, content);
  Write(file, kMaxInlineBytes, "!");
  Must(Await(file->Sync()));
  CHECK(Layout(file).state.inline_data.empty());
  RequireSame(Read(Open(Mount(), file->inode()), 0, kMiB), content + "!");
}

TEST_CASE_METHOD(Cluster, "a file of exabytes is mostly holes") {
  constexpr uint64_t kFar = uint64_t{1} << 61;
  const File writer = Create("f");
  Write(writer, 8 * kKiB, "near");
  Write(writer, kFar, "far");
  CHECK(ErrnoOf(TryWrite(writer, kMaxFileBytes, "x")) == EFBIG);
  Must(Await(writer->Sync()));
  const File file = Open(Mount(), writer->inode());
  CHECK(Read(file, kFar - 2, 100) == std::string("\0\0far", 5));
  CHECK(Read(file, kFar / 2, 3) == std::string(3, '\0'));
  CHECK(Must(Await(file->Seek(0, SEEK_DATA))) == 8 * kKiB);
  CHECK(Must(Await(file->Seek(8 * kKiB, SEEK_HOLE))) == (8 * kKiB) + 4);
  CHECK(Must(Await(file->Seek(9 * kKiB, SEEK_DATA))) == kFar);
  CHECK(Must(Await(file->Seek(kFar, SEEK_HOLE))) == kFar + 3);
  CHECK(ErrnoOf(Await(file->Seek(kFar + 3, SEEK_DATA)).status()) == ENXIO);
  Truncate(fs(), writer, (8 * kKiB) + 2);
  CHECK(Read(file, 8 * kKiB, 100) == "ne");
}

TEST_CASE_METHOD(Cluster, "unsynced data reaches other mounts by itself, and before a rename") {
  const File file = Create("f");
  const File reader = Open(Mount(), file->inode());
  Write(file, 0, "first");
  AwaitCondition([&] { return Read(reader, 0, 100) == "first"; });
  Write(file, 0, "second");
  Must(Await(fs().Rename({kRootInode, "f", kRootInode, "g"})));
  CHECK(Read(reader, 0, 100) == "second");
}

TEST_CASE_METHOD(Cluster, "more pending tails than the memory holds are finished early") {
  FileSystem& mount = Mount({.memory_bytes = FileSystem::kMinMemoryBytes});
  const std::string content = RandomBytes(130 * kKiB, 1);
  const Growth waits("memory_waits_total");
  std::vector<File> files;
  for (int i = 0; i < 450; ++i) {
    files.push_back(Create(mount, std::to_string(i)));
    Write(files.back(), 0, content);
  }
  CHECK(waits() > 0);
  for (const File& file : files) RequireSame(Read(file, 0, kMiB), content);
}

TEST_CASE_METHOD(Cluster, "a write made of very many extents is committed in parts") {
  const File file = Create("f");
  std::string model(2 * (kMaxDeltaExtents + 100), '\0');
  for (size_t offset = 1; offset < model.size(); offset += 2) {
    model[offset] = static_cast<char>(offset);
    Write(file, offset, std::string_view(model).substr(offset, 1));
  }
  Must(Await(file->Flush()));
  const uint64_t from = model.size() - 5000;
  RequireSame(Read(Open(Mount(), file->inode()), from, kMiB), model.substr(from));
}

}  // namespace
}  // namespace redfs::testing
