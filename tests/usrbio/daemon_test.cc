// What the daemon does about a job that speaks the protocol itself, and breaks its rules.
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>
#include <random>
#include <vector>

#include "tests/usrbio/mounted.h"
#include "usrbio/lib/ring.h"

namespace redfs::testing {
namespace {

using job::Operation;
using usrbio::AddBuffer;
using usrbio::CreateRing;

Fd MakeMemory(uint64_t size, bool sealed = true) {
  Fd fd(memfd_create("test", MFD_ALLOW_SEALING));
  REQUIRE(ftruncate(fd.get(), static_cast<off_t>(size)) == 0);
  if (sealed) REQUIRE(fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK) == 0);
  return fd;
}

struct RawJob {
  RawJob() {
    REQUIRE(job::Connection::Open(MountPoint(), connection) == 0);
    REQUIRE(job::Ring::Create(connection, 8, 0, ring) == 0);
    REQUIRE(job::RegisterFile(file.fd.get(), key) == 0);
  }

  template <typename Message>
  int Send(Message message) const {
    return connection->Call(message);
  }

  int Add(const Fd& memory) const {
    return Send(AddBuffer{.id = job::RandomBufferId(), .memory_fd = memory.get()});
  }

  int64_t Run(Operation operation, const job::BufferId& buffer, uint64_t length) const {
    ring->Push({.operation = operation, .file = key, .buffer = buffer, .length = length});
    job::Completion completion;
    REQUIRE(ring->Submit() == 0);
    REQUIRE(ring->Wait({&completion, 1}, 1, job::kNoDeadline) == 1);
    return completion.result;
  }

  // Closes the connection, and waits until the daemon has dropped what it had made.
  void Reconnect() {
    ring.reset();
    REQUIRE(job::Connection::Open(MountPoint(), connection) == 0);
    AwaitCondition([&] { return job::Ring::Create(connection, 8, 0, ring) == 0; });
  }

  TestFile file{RandomBytes(kMiB, 2)};
  job::FileKey key{};
  std::shared_ptr<job::Connection> connection;
  std::unique_ptr<job::Ring> ring;
};

TEST_CASE_METHOD(RawJob, "a ring's memory must be sealed, and large enough") {
  CHECK(Send(CreateRing{MakeMemory(kMiB, /*sealed=*/false).get(), 8}) == -EINVAL);
  CHECK(Send(CreateRing{MakeMemory(kPageBytes).get(), 64}) == -EINVAL);
  CHECK(Send(CreateRing{MakeMemory(kMiB).get(), 0}) == -EINVAL);
  CHECK(Send(CreateRing{MakeMemory(kMiB).get(), ~0U}) == -EINVAL);
  CHECK(Send(CreateRing{MakeMemory(kMiB).get(), 8, 1U << 20}) == -EINVAL);
  CHECK(Send(CreateRing{-1, 8}) == -EBADF);
}

TEST_CASE_METHOD(RawJob, "only the caller's own writable tmpfs files can be buffers") {
  CHECK(Add(file.fd) == -EINVAL);
  CHECK(Add(Fd(open("/dev/zero", O_RDWR))) == -EINVAL);
  CHECK(Add(MakeMemory(0)) == -EINVAL);
  const Fd memory = MakeMemory(kPageBytes);
  REQUIRE(fchmod(memory.get(), S_IRUSR) == 0);
  CHECK(Add(memory) == -EACCES);
  REQUIRE(fchmod(memory.get(), S_IRWXU) == 0);
  if (fchown(memory.get(), geteuid() + 1, -1) == 0) CHECK(Add(memory) == -EACCES);
}

TEST_CASE_METHOD(RawJob, "a ring answers only to the open that made it") {
  const Fd memory = MakeMemory(kMiB);
  CreateRing made = {memory.get(), 8};
  REQUIRE(connection->Call(made) == 0);
  CHECK(Send(usrbio::AttachPipe{made.ring, memory.get()}) == -EINVAL);
  usrbio::RemoveRing removal = {made.ring};
  CHECK(job::Call(file.fd.get(), removal) == -EBADF);
  CHECK(Send(removal) == 0);
  CHECK(Send(usrbio::WakeRing{made.ring}) == -EBADF);
}

TEST_CASE_METHOD(RawJob, "a buffer that shrinks fails its own requests and nothing else") {
  const Fd memory = MakeMemory(kMiB, /*sealed=*/false);
  const job::BufferId id = job::RandomBufferId();
  REQUIRE(Send(AddBuffer{id, memory.get()}) == 0);
  CHECK(Send(AddBuffer{id, memory.get()}) == -EEXIST);
  REQUIRE(ftruncate(memory.get(), kPageBytes) == 0);
  CHECK(Run(Operation::kRead, id, kMiB) == -EFAULT);
  CHECK(Run(Operation::kWrite, id, kMiB) == -EFAULT);
  CHECK(Run(Operation::kRead, id, kPageBytes) == kPageBytes);
  CHECK((file.ReadAll() == file.contents));
}

TEST_CASE_METHOD(RawJob, "a user's rings, buffers and memory are limited, and come back") {
  const Fd memory = MakeMemory(kPageBytes);
  SECTION("rings") {
    for (int count = 1; count < 1024; ++count) REQUIRE(Send(CreateRing{memory.get(), 1}) == 0);
    CHECK(Send(CreateRing{memory.get(), 1}) == -EDQUOT);
  }
  SECTION("buffers") {
    for (int count = 1; count < 8192; ++count) REQUIRE(Add(memory) == 0);
    CHECK(Add(memory) == -EDQUOT);
  }
  SECTION("memory") {
    const uint64_t machine = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    CHECK(Add(MakeMemory(uint64_t{1} << 60)) == -EDQUOT);
    CHECK(Add(MakeMemory(machine / 3)) == 0);
    CHECK(Add(MakeMemory(machine / 3)) == -EDQUOT);
    Reconnect();
    AwaitCondition([&] { return Add(MakeMemory(machine / 3)) == 0; });
  }
  Reconnect();
  CHECK(Add(memory) == 0);
}

TEST_CASE_METHOD(RawJob, "scribbling over a ring harms neither another ring nor the file") {
  constexpr uint32_t kEntries = 64;
  const uint64_t seed = RandomId();
  CAPTURE(seed);
  std::mt19937_64 random(seed);
  std::unique_ptr<job::SharedBuffer> buffer;
  REQUIRE(job::SharedBuffer::Create(connection, kMiB, buffer) == 0);
  const Fd reader = file.Open(O_RDONLY);
  job::FileKey read_only{};
  REQUIRE(job::RegisterFile(reader.get(), read_only) == 0);

  for (int round = 0; round < 10; ++round) {
    job::PrivateFd fd;
    job::Mapping memory;
    REQUIRE(memory.Create("test", usrbio::RingLayout::BytesFor(kEntries), fd) == 0);
    const usrbio::RingLayout layout(memory.data(), kEntries);
    CreateRing made = {fd.get(), kEntries};
    REQUIRE(connection->Call(made) == 0);
    // Nothing is ever collected, and the daemon reads the entries while they change.
    for (int step = 0; step < 200; ++step) {
      layout.submission(layout.header().submitted++) = {.operation = Operation(random() % 4),
                                                        .file = read_only,
                                                        .file_offset = random() % kMiB,
                                                        .buffer = buffer->id(),
                                                        .buffer_offset = random() % kMiB,
                                                        .length = random() % 20000};
      for (int i = 0; i < 4; ++i) memory.data()[random() % memory.size()] = char(random());
      if (step % 16 == 0) REQUIRE(Send(usrbio::WakeRing{made.ring}) == 0);
    }
    AwaitCondition([&] {
      layout.header().submitted += 1U << 30;
      return Send(usrbio::WakeRing{made.ring}) == 0 && layout.header().broken != 0;
    });
  }
  std::unique_ptr<job::SharedBuffer> clean;
  REQUIRE(job::SharedBuffer::Create(connection, kMiB, clean) == 0);
  CHECK(Run(Operation::kRead, clean->id(), kMiB) == kMiB);
  CHECK((std::string_view(clean->data(), kMiB) == file.contents));
}

}  // namespace
}  // namespace redfs::testing
