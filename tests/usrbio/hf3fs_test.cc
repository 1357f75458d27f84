// The C interface of 3FS, with the conventions that its callers rely on.
#include <hf3fs_usrbio.h>
#include <sys/wait.h>

#include <array>
#include <cstring>
#include <set>

#include "tests/usrbio/mounted.h"

namespace redfs::testing {
namespace {

constexpr int kIorEntries = 5;

struct Caller3fs {
  Caller3fs() {
    REQUIRE(hf3fs_iovcreate(&iov, MountPoint(), kMiB, kPageBytes, 0) == 0);
    REQUIRE(hf3fs_iorcreate3(&reads, MountPoint(), kIorEntries, true, 0, 1, 1, -1) == 0);
    REQUIRE(hf3fs_iorcreate(&writes, MountPoint(), kIorEntries, false, -2, -1) == 0);
    REQUIRE((handle = hf3fs_reg_fd(fd, 0)) < 0);
  }
  ~Caller3fs() {
    hf3fs_iovdestroy(&iov);
    hf3fs_iordestroy(&reads);
    hf3fs_iordestroy(&writes);
    hf3fs_dereg_fd(fd);
  }

  int64_t Run(const hf3fs_ior& ior, const hf3fs_iov& memory, size_t offset, uint64_t length) {
    const int index =
        hf3fs_prep_io(&ior, &memory, ior.for_read, memory.base, handle, offset, length, this);
    REQUIRE(index >= 0);
    REQUIRE(hf3fs_submit_ios(&ior) == 0);
    REQUIRE(hf3fs_wait_for_ios(&ior, results.data(), results.size(), 1, nullptr) == 1);
    CHECK(results[0].index == index);
    CHECK(results[0].userdata == this);
    return results[0].result;
  }

  std::string_view Bytes(size_t offset, size_t size) const {
    return {reinterpret_cast<char*>(iov.base) + offset, size};
  }

  TestFile file{RandomBytes(100000, 3)};
  int fd = file.fd.get();
  int handle = 0;
  hf3fs_iov iov{};
  hf3fs_ior reads{};
  hf3fs_ior writes{};
  std::array<hf3fs_cqe, 1024> results{};
};

TEST_CASE("the structs have 3FS's layout") {
  CHECK(std::vector{offsetof(hf3fs_iov, iovh), offsetof(hf3fs_iov, id),
                    offsetof(hf3fs_iov, mount_point), offsetof(hf3fs_iov, size),
                    offsetof(hf3fs_iov, block_size),
                    offsetof(hf3fs_iov, numa)} == std::vector<size_t>{8, 16, 32, 288, 296, 304});
  CHECK(std::vector{offsetof(hf3fs_ior, iorh), offsetof(hf3fs_ior, mount_point),
                    offsetof(hf3fs_ior, for_read), offsetof(hf3fs_ior, io_depth),
                    offsetof(hf3fs_ior, priority), offsetof(hf3fs_ior, timeout),
                    offsetof(hf3fs_ior, flags)} ==
        std::vector<size_t>{312, 320, 576, 580, 584, 588, 592});
  CHECK(std::vector{offsetof(hf3fs_cqe, result), offsetof(hf3fs_cqe, userdata)} ==
        std::vector<size_t>{8, 16});
}

TEST_CASE_METHOD(Caller3fs, "a full ring completes in prepared order, and its slots come back") {
  CHECK(hf3fs_io_entries(&reads) == kIorEntries);
  for (int round = 0; round < 3; ++round) {
    std::set<int> indices;
    for (size_t i = 0; i < kIorEntries; ++i) {
      uint8_t* place = iov.base + i * 9999;
      indices.insert(hf3fs_prep_io(&reads, &iov, true, place, fd, i * 9999, 9999, place));
    }
    CHECK(indices == std::set{0, 1, 2, 3, 4});
    CHECK(hf3fs_prep_io(&reads, &iov, true, iov.base, fd, 0, 1, nullptr) == -EAGAIN);
    REQUIRE(hf3fs_submit_ios(&reads) == 0);
    REQUIRE(hf3fs_wait_for_ios(&reads, results.data(), 1024, kIorEntries, nullptr) == kIorEntries);
    for (size_t i = 0; i < kIorEntries; ++i) {
      CHECK(results[i].userdata == iov.base + i * 9999);
      CHECK(results[i].result == 9999);
    }
  }
  CHECK(file.contents.starts_with(Bytes(0, kIorEntries * 9999)));
}

TEST_CASE_METHOD(Caller3fs, "a deadline in the past polls") {
  const timespec past = {.tv_sec = 1};
  CHECK(hf3fs_wait_for_ios(&reads, results.data(), 1024, 1, &past) == 0);
  CHECK(hf3fs_wait_for_ios(&reads, results.data(), 1024, -1, nullptr) == 0);
  REQUIRE(hf3fs_prep_io(&reads, &iov, true, iov.base, fd, 0, 1, nullptr) >= 0);
  REQUIRE(hf3fs_submit_ios(&reads) == 0);
  AwaitCondition([&] { return hf3fs_wait_for_ios(&reads, results.data(), 1024, 1, &past) == 1; });
}

TEST_CASE_METHOD(Caller3fs, "errors have 3FS's signs and values") {
  CHECK(hf3fs_reg_fd(fd, 0) == EINVAL);
  CHECK(hf3fs_reg_fd(-1, 0) == EBADF);
  CHECK(hf3fs_is_hf3fs(fd));
  const TempDirectory local;
  const Fd elsewhere(open(local.path().c_str(), O_RDONLY));
  CHECK_FALSE(hf3fs_is_hf3fs(elsewhere.get()));
  CHECK(hf3fs_reg_fd(elsewhere.get(), 0) == EBADF);

  CHECK(hf3fs_prep_io(&reads, &iov, false, iov.base, fd, 0, 1, nullptr) == -EINVAL);
  CHECK(hf3fs_prep_io(&reads, &iov, true, iov.base, fd, 0, 0, nullptr) == -EINVAL);
  CHECK(hf3fs_prep_io(&reads, &iov, true, iov.base + 1, fd, 0, kMiB, nullptr) == -EINVAL);
  const Fd reader = file.Open(O_RDONLY);
  CHECK(hf3fs_prep_io(&writes, &iov, false, iov.base, reader.get(), 0, 1, nullptr) == -EBADF);
  REQUIRE(hf3fs_reg_fd(reader.get(), 0) < 0);
  CHECK(hf3fs_prep_io(&writes, &iov, false, iov.base, reader.get(), 0, 1, nullptr) == -EACCES);
  hf3fs_dereg_fd(reader.get());
  CHECK(hf3fs_wait_for_ios(&reads, results.data(), 0, 0, nullptr) == -EINVAL);

  hf3fs_ior ior{};
  CHECK(hf3fs_iorcreate(&ior, MountPoint(), 0, true, 0, -1) == -EINVAL);
  CHECK(hf3fs_iorcreate(&ior, MountPoint(), 4, true, 5, -1) == -EINVAL);
  CHECK(hf3fs_iorcreate(&ior, "", 4, true, 0, -1) == -EINVAL);
  CHECK(hf3fs_iorcreate(&ior, std::string(256, '/').c_str(), 4, true, 0, -1) == -EINVAL);
  CHECK(hf3fs_iorcreate4(&ior, MountPoint(), 4, true, 0, -1, -1, 0) == -EINVAL);
  hf3fs_iordestroy(&ior);
  hf3fs_iordestroy(nullptr);
  hf3fs_iovdestroy(nullptr);
}

TEST_CASE_METHOD(Caller3fs, "another process opens an iov until its creator unlinks it") {
  const auto* id = reinterpret_cast<const uint8_t*>(iov.id);
  hf3fs_iov opened{};
  CHECK(hf3fs_iovopen(&opened, id, MountPoint(), kMiB, 0, -1) == -ENOENT);
  const pid_t child = fork();
  if (child == 0) {
    if (hf3fs_iovopen(&opened, id, MountPoint(), kMiB, kPageBytes, -1) != 0) _exit(1);
    std::memset(opened.base, 'c', 10);
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  hf3fs_iovunlink(&iov);
  CHECK(hf3fs_iovopen(&opened, id, MountPoint(), kMiB, kPageBytes, -1) == -ENOENT);
  CHECK(Run(writes, iov, 5, 10) == 10);
  CHECK((file.ReadAll() == file.contents.replace(5, 10, 10, 'c')));
}

TEST_CASE_METHOD(Caller3fs, "a wrapped iov works for as long as its id is registered") {
  hf3fs_iov wrapped{};
  const auto* id = reinterpret_cast<const uint8_t*>(iov.id);
  REQUIRE(hf3fs_iovwrap(&wrapped, iov.base, id, MountPoint(), kMiB, 100, -1) == 0);
  hf3fs_iovunlink(&wrapped);
  hf3fs_iovdestroy(&wrapped);
  CHECK(Run(reads, wrapped, 0, kMiB) == 100000);
  hf3fs_iovdestroy(&iov);
  CHECK(Run(reads, wrapped, 0, 1) == -EINVAL);
}

TEST_CASE_METHOD(Caller3fs, "a punched hole reads as zeros, or fails if holes are forbidden") {
  const size_t start = 8192;
  const size_t end = 16384;
  CHECK(hf3fs_punchhole(fd, 1, &end, &start, 0) == EINVAL);
  REQUIRE(hf3fs_punchhole(fd, 1, &start, &end, 0) == 0);
  CHECK(Run(reads, iov, 0, kMiB) == 100000);
  CHECK((Bytes(0, 100000) == file.contents.replace(start, end - start, end - start, '\0')));
  hf3fs_iordestroy(&reads);
  REQUIRE(hf3fs_iorcreate4(&reads, MountPoint(), 1, true, 0, 0, -1, HF3FS_IOR_FORBID_READ_HOLES) ==
          0);
  CHECK(Run(reads, iov, 0, start) == start);
  CHECK(Run(reads, iov, 0, start + 1) == -ENODATA);
  CHECK(Run(reads, iov, end, kMiB) == 100000 - end);
}

TEST_CASE_METHOD(Caller3fs, "the mount point is found from any path on it") {
  const std::string link = file.path + ".link";
  CHECK(hf3fs_hardlink(file.path.c_str(), link.c_str()) == 0);
  CHECK(hf3fs_hardlink(file.path.c_str(), link.c_str()) == EEXIST);
  const int needed = static_cast<int>(std::strlen(MountPoint())) + 1;
  std::array<char, 4096> found{};
  CHECK(hf3fs_extract_mount_point(found.data(), needed - 1, link.c_str()) == needed);
  CHECK(found[0] == '\0');
  CHECK(hf3fs_extract_mount_point(found.data(), needed, link.c_str()) == needed);
  CHECK(std::string(found.data()) == MountPoint());
  CHECK(hf3fs_extract_mount_point(found.data(), needed, (link + ".missing").c_str()) == -1);
  CHECK(hf3fs_extract_mount_point(found.data(), needed, TempDirectory().path().c_str()) == -1);
}

}  // namespace
}  // namespace redfs::testing
