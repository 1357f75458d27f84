// The C library, as a job uses it.
#include <poll.h>
#include <redfs.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>
#include <limits>
#include <numeric>
#include <thread>
#include <vector>

#include "tests/usrbio/mounted.h"

namespace redfs::testing {
namespace {

constexpr unsigned kEntries = 12;

redfs_file Register(const Fd& fd) {
  redfs_file file = 0;
  REQUIRE(redfs_file_register(fd.get(), &file) == 0);
  return file;
}

struct Job {
  Job() {
    REQUIRE(redfs_mount_open(MountPoint(), &mount) == 0);
    REQUIRE(redfs_buffer_create(mount, 2 * kMiB, &buffer) == 0);
    REQUIRE(redfs_ring_create(mount, kEntries, 0, &ring) == 0);
  }
  ~Job() {
    redfs_mount_close(mount);
    redfs_buffer_destroy(buffer);
    redfs_ring_destroy(ring);
  }

  char* data() const { return static_cast<char*>(redfs_buffer_data(buffer)); }

  redfs_request Read(uint64_t offset, size_t length, size_t buffer_offset = 0) const {
    return {REDFS_READ, key, offset, buffer, buffer_offset, length, offset};
  }

  int64_t Run(const redfs_request& request) const {
    redfs_completion completion{};
    REQUIRE(redfs_ring_submit(ring, &request, 1) == 0);
    REQUIRE(redfs_ring_wait(ring, &completion, 1, 1, nullptr) == 1);
    CHECK(completion.user_data == request.user_data);
    return completion.result;
  }

  TestFile file{RandomBytes(kMiB + 123, 1)};
  redfs_file key = Register(file.fd);
  redfs_mount* mount = nullptr;
  redfs_buffer* buffer = nullptr;
  redfs_ring* ring = nullptr;
  std::array<redfs_completion, kEntries> completions{};
};

TEST_CASE_METHOD(Job, "reads need no alignment, and touch only their part of the buffer") {
  std::memset(data(), '#', 2 * kMiB);
  CHECK(Run(Read(4093, 300001, 7)) == 300001);
  CHECK((std::string_view(data(), 300009) == "#######" + file.contents.substr(4093, 300001) + "#"));
  CHECK(Run(Read(kMiB, 4096, kMiB)) == 123);
  CHECK(std::string_view(data() + kMiB, 124) == file.contents.substr(kMiB) + "#");
  CHECK(Run(Read(5 * kMiB, 10)) == 0);
  CHECK(Run(Read(0, 0)) == 0);
}

TEST_CASE_METHOD(Job, "a file takes its writes in order, and a sync follows them") {
  std::vector<redfs_request> batch;
  for (size_t i = 0; i + 1 < kEntries; ++i) {
    std::memset(data() + i * 100000, static_cast<int>('a' + i), 100000);
    batch.push_back({REDFS_WRITE, key, i * 999, buffer, i * 100000, 100000, i});
    file.contents.replace(i * 999, 100000, data() + i * 100000, 100000);
  }
  batch.push_back({.operation = REDFS_SYNC, .file = key, .user_data = kEntries});
  REQUIRE(redfs_ring_submit(ring, batch.data(), kEntries) == 0);
  REQUIRE(redfs_ring_wait(ring, completions.data(), kEntries, kEntries, nullptr) == kEntries);
  for (const redfs_completion& completion : completions) {
    CHECK(completion.result == (completion.user_data == kEntries ? 0 : 100000));
  }
  CHECK((file.ReadAll() == file.contents));
}

TEST_CASE_METHOD(Job, "a bad request fails by itself") {
  constexpr uint64_t kMax = std::numeric_limits<uint64_t>::max();
  CHECK(Run(Read(0, 2 * kMiB + 1)) == -EINVAL);
  CHECK(Run(Read(0, 2, kMax)) == -EINVAL);
  CHECK(Run(Read(kMax / 2, 1)) == -EINVAL);
  CHECK(Run({redfs_operation{}, key, 0, buffer, 0, 1}) == -EINVAL);
  CHECK(Run({REDFS_READ, key, 0, nullptr, 0, 1}) == -EINVAL);
  CHECK(Run({REDFS_READ, key + 1, 0, buffer, 0, 1}) == -EBADF);
  CHECK(Run(Read(0, 1)) == 1);
}

TEST_CASE_METHOD(Job, "a registered file allows what its descriptor does, until that is closed") {
  Fd reader = file.Open(O_RDONLY);
  const Fd writer = file.Open(O_WRONLY | O_APPEND);
  CHECK(Run({REDFS_WRITE, Register(reader), 0, buffer, 0, 1}) == -EBADF);
  CHECK(Run({REDFS_READ, Register(writer), 0, buffer, 0, 1}) == -EBADF);
  CHECK(Run({REDFS_WRITE, Register(writer), 0, buffer, 0, 1}) == 1);
  CHECK((file.ReadAll() == file.contents + '\0'));

  key = Register(reader);
  CHECK(Register(reader) == key);
  reader = Fd();
  AwaitCondition([&] { return Run(Read(0, 1)) == -EBADF; });
}

TEST_CASE_METHOD(Job, "a ring holds exactly its entries until they are collected") {
  const std::vector<redfs_request> batch(kEntries + 1, Read(0, 100));
  CHECK(redfs_ring_submit(ring, batch.data(), kEntries + 1) == -EINVAL);
  REQUIRE(redfs_ring_submit(ring, batch.data(), kEntries - 1) == 0);
  CHECK(redfs_ring_submit(ring, batch.data(), 2) == -EAGAIN);
  REQUIRE(redfs_ring_wait(ring, completions.data(), 1, 1, nullptr) == 1);
  CHECK(redfs_ring_submit(ring, batch.data(), 2) == 0);
  CHECK(redfs_ring_wait(ring, completions.data(), kEntries, 100, nullptr) == kEntries);
}

TEST_CASE_METHOD(Job, "a wait ends at its deadline with what is there") {
  timespec deadline{};
  CHECK(redfs_ring_wait(ring, completions.data(), 2, 1, &deadline) == 0);
  const redfs_request request = Read(0, 1);
  REQUIRE(redfs_ring_submit(ring, &request, 1) == 0);
  AwaitCondition([&] {
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_nsec += 20'000'000;
    const int count = redfs_ring_wait(ring, completions.data(), 2, 2, &deadline);
    CHECK(Clock::now().time_since_epoch() >=
          std::chrono::seconds(deadline.tv_sec) + std::chrono::nanoseconds(deadline.tv_nsec));
    return count == 1;
  });
}

TEST_CASE_METHOD(Job, "the descriptor becomes readable for every completion") {
  pollfd watched = {.fd = redfs_ring_poll_fd(ring), .events = POLLIN};
  REQUIRE(watched.fd >= 0);
  CHECK(redfs_ring_poll_fd(ring) == watched.fd);
  CHECK(poll(&watched, 1, 0) == 0);
  for (uint64_t round = 0; round < 200; ++round) {
    const redfs_request request = Read(round, 1);
    REQUIRE(redfs_ring_submit(ring, &request, 1) == 0);
    do {
      REQUIRE(poll(&watched, 1, 60'000) == 1);
    } while (redfs_ring_wait(ring, completions.data(), kEntries, 0, nullptr) == 0);
    CHECK(completions[0].user_data == round);
  }
}

// Hidden, since it needs a mount of its own.
TEST_CASE_METHOD(Job, "pollers, waiters and submitters learn of the daemon's death", "[.death]") {
  const char* daemon = std::getenv("REDFS_TEST_DAEMON");
  REQUIRE(daemon != nullptr);
  redfs_ring* polled = nullptr;
  REQUIRE(redfs_ring_create(mount, 1, 0, &polled) == 0);
  pollfd watched = {.fd = redfs_ring_poll_fd(polled), .events = POLLIN};
  REQUIRE(kill(std::stoi(daemon), SIGKILL) == 0);

  CHECK(poll(&watched, 1, 60'000) == 1);
  CHECK(redfs_ring_wait(polled, completions.data(), 1, 0, nullptr) == -ENOTCONN);
  CHECK(redfs_ring_wait(ring, completions.data(), 1, 1, nullptr) == -ENOTCONN);
  const redfs_request request = Read(0, 1);
  CHECK(redfs_ring_submit(ring, &request, 1) == -ENOTCONN);
  redfs_ring_destroy(polled);
}

TEST_CASE_METHOD(Job, "one thread submits while another waits") {
  std::vector<uint64_t> offsets(2000);
  std::iota(offsets.begin(), offsets.end(), 0);
  std::vector<uint64_t> finished;
  std::thread submitter([&] {
    for (const uint64_t offset : offsets) {
      const redfs_request request = Read(offset, 1, offset);
      while (redfs_ring_submit(ring, &request, 1) == -EAGAIN) usleep(100);
    }
  });
  while (finished.size() < offsets.size()) {
    const int count = redfs_ring_wait(ring, completions.data(), kEntries, 1, nullptr);
    for (int i = 0; i < count; ++i) finished.push_back(completions[i].user_data);
  }
  submitter.join();
  std::ranges::sort(finished);
  CHECK(finished == offsets);
  CHECK(file.contents.starts_with(std::string_view(data(), offsets.size())));
}

TEST_CASE_METHOD(Job, "a forked child can neither use its parent's ring nor destroy it") {
  const redfs_request request = Read(0, 10);
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = redfs_ring_submit(ring, &request, 1) == -ECHILD &&
                         redfs_ring_wait(ring, completions.data(), 1, 0, nullptr) == -ECHILD;
    redfs_ring_destroy(ring);
    const bool own_ring_works = redfs_mount_open(MountPoint(), &mount) == 0 &&
                                redfs_ring_create(mount, 1, 0, &ring) == 0 &&
                                redfs_ring_submit(ring, &request, 1) == 0 &&
                                redfs_ring_wait(ring, completions.data(), 1, 1, nullptr) == 1;
    redfs_buffer_destroy(buffer);
    _exit(refused && own_ring_works ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(std::string_view(data(), 10) == file.contents.substr(0, 10));
  CHECK(Run(request) == 10);
}

TEST_CASE_METHOD(Job, "bad arguments, and paths that are not RedFS, are refused") {
  const TempDirectory local;
  redfs_mount* other = nullptr;
  CHECK(redfs_mount_open(local.path().c_str(), &other) == -ENOTTY);
  CHECK(redfs_mount_open((local.path() + "/missing").c_str(), &other) == -ENOENT);
  const Fd plain(open((local.path() + "/plain").c_str(), O_RDWR | O_CREAT, 0600));
  CHECK(redfs_file_register(plain.get(), &key) == -ENOTTY);
  CHECK_THAT(redfs_strerror(-ENOTTY), Catch::Contains("RedFS"));
  CHECK(redfs_file_register(Fd(open(MountPoint(), O_RDONLY)).get(), &key) == -EISDIR);
  CHECK(redfs_file_register(file.Open(O_PATH).get(), &key) == -EBADF);
  CHECK(redfs_ring_create(mount, 0, 0, &ring) == -EINVAL);
  CHECK(redfs_ring_create(mount, REDFS_MAX_RING_ENTRIES + 1, 0, &ring) == -EINVAL);
  CHECK(redfs_ring_create(mount, 1, 2, &ring) == -EINVAL);
  CHECK(redfs_buffer_create(mount, 0, &buffer) == -EINVAL);
}

}  // namespace
}  // namespace redfs::testing
