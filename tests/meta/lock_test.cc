#include <array>
#include <random>

#include "proto/meta_wire.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

constexpr LockWaitId kNoWait{};
constexpr InodeId kLockedFile{100};

FileLock Range(LockType type, uint64_t first, uint64_t last, uint64_t owner = 1) {
  return {.type = type, .owner = owner, .pid = 42, .first = first, .last = last};
}

FileLock Flock(LockType type) { return {.kind = LockKind::kFlock, .type = type, .owner = 1}; }

// Returns once the server has taken in the calls that the mount has begun.
void Settle(MetaClient& mount) { Must(Await(mount.FetchClusterMap())); }

TEST_CASE("a lock set matches a model of single bytes") {
  std::mt19937_64 random(PickSeed());
  constexpr uint64_t kBytes = 24;
  std::array<std::array<LockType, kBytes>, 3> model{};
  LockSet locks;
  for (int step = 0; step < 3000; ++step) {
    const uint64_t owner = random() % model.size();
    const uint64_t first = random() % kBytes;
    const uint64_t last = first + random() % (kBytes - first) / 2;
    const FileLock lock = Range(static_cast<LockType>(random() % 3), first, last, owner);
    bool conflict = false;
    for (uint64_t other = 0; other < model.size(); ++other) {
      for (uint64_t at = first; at <= last && other != owner; ++at) {
        conflict |= Raw(lock.type) + Raw(model[other][at]) > Raw(LockType::kExclusive);
      }
    }
    REQUIRE(locks.Conflicts(MountId{1}, lock).empty() == !conflict);
    if (conflict) continue;
    locks.Apply(MountId{1}, lock);
    std::fill(&model[owner][first], &model[owner][last] + 1, lock.type);

    size_t runs = 0;
    for (const auto& bytes : model) {
      for (uint64_t at = 0; at < kBytes; ++at) {
        runs += bytes[at] != LockType::kUnlock && (at == 0 || bytes[at - 1] != bytes[at]);
      }
    }
    REQUIRE(locks.held().size() == runs);
  }
}

TEST_CASE("locks hold across mounts and across a restart") {
  Rig rig;
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  Must(Await(a.SetLock(kLockedFile, Range(LockType::kExclusive, 10, 19), kNoWait)));
  Must(Await(b.SetLock(kLockedFile, Flock(LockType::kExclusive), kNoWait)));
  rig.Restart();
  CHECK(Errno(b.SetLock(kLockedFile, Range(LockType::kShared, 19, 30), kNoWait)) == EAGAIN);
  CHECK(Errno(b.SetLock(kLockedFile, Range(LockType::kShared, 20, 30), kNoWait)) == 0);
  CHECK(Errno(a.SetLock(kLockedFile, Flock(LockType::kShared), kNoWait)) == EAGAIN);
  CHECK(Errno(a.SetLock(kLockedFile, Range(LockType::kShared, 5, 4), kNoWait)) == EINVAL);

  FileLock in_the_way = Range(LockType::kExclusive, 10, 19);
  CHECK(Must(Await(a.TestLock(kLockedFile, Range(LockType::kShared, 0, 15, 2)))) == in_the_way);
  in_the_way.pid = 0;
  CHECK(Must(Await(b.TestLock(kLockedFile, Range(LockType::kShared, 0, 15)))) == in_the_way);

  RoundTrips trips;
  Must(Await(a.SetLock(kLockedFile, Flock(LockType::kUnlock), kNoWait)));
  CHECK(trips.Take() == 0);
  Await(a.Stop());
  CHECK_FALSE(Must(Await(b.TestLock(kLockedFile, Range(LockType::kExclusive, 0, 99)))).has_value());
}

TEST_CASE("a wait for a lock") {
  Rig rig;
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  Must(Await(a.SetLock(kLockedFile, Range(LockType::kExclusive, 0, 0), kNoWait)));
  Must(Await(b.SetLock(kLockedFile, Range(LockType::kExclusive, 1, 1), kNoWait)));
  Pending wait(b.SetLock(kLockedFile, Range(LockType::kExclusive, 0, 0), LockWaitId{5}));
  Settle(b);

  SECTION("outlasts a restart, and ends with the unlock") {
    rig.Restart();
    Settle(b);
    CHECK_FALSE(wait.done());
    Must(Await(a.SetLock(kLockedFile, Range(LockType::kUnlock, 0, 0), kNoWait)));
    Must(wait.Get());
  }
  SECTION("can be interrupted") {
    b.InterruptLockWait(LockWaitId{5});
    CHECK(ErrnoOf(wait.Get()) == EINTR);
  }
  SECTION("can be interrupted while the server is down") {
    rig.StopServer();
    b.InterruptLockWait(LockWaitId{5});
    CHECK(ErrnoOf(wait.Get()) == EINTR);
  }
  SECTION("makes a wait in the other direction a deadlock") {
    CHECK(Errno(a.SetLock(kLockedFile, Range(LockType::kShared, 1, 1), LockWaitId{5})) == EDEADLK);
  }
}

TEST_CASE("two holders of a shared flock can both convert it") {
  Rig rig;
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  Must(Await(a.SetLock(kLockedFile, Flock(LockType::kShared), kNoWait)));
  Must(Await(b.SetLock(kLockedFile, Flock(LockType::kShared), kNoWait)));
  Pending first(a.SetLock(kLockedFile, Flock(LockType::kExclusive), LockWaitId{1}));
  Pending second(b.SetLock(kLockedFile, Flock(LockType::kExclusive), LockWaitId{1}));
  AwaitCondition([&] { return first.done() || second.done(); });
  CHECK(first.done() != second.done());
  Must(Await((first.done() ? a : b).SetLock(kLockedFile, Flock(LockType::kUnlock), kNoWait)));
  Must(first.Get());
  Must(second.Get());
}

// A kernel that has closed the file, and not yet said so.
class LateKernel final : public KernelCache {
 public:
  virtual ~LateKernel() = default;

  Task<> InvalidateName(InodeId /*directory*/, std::string /*name*/) override { co_return; }
  Task<> InvalidateInode(InodeId /*inode*/, bool /*data*/) override { co_return; }
  Task<> FinishReleases(InodeId inode) override {
    (co_await mount->SetLock(inode, Flock(LockType::kUnlock), kNoWait)).IgnoreError();
  }

  MetaClient* mount = nullptr;
};

TEST_CASE("a conflict first has the holder work through its releases") {
  LateKernel kernel;
  Rig rig;
  kernel.mount = &rig.Mount();
  kernel.mount->SetKernelCache(&kernel);
  Must(Await(kernel.mount->SetLock(kLockedFile, Flock(LockType::kExclusive), kNoWait)));
  CHECK(Errno(rig.Mount().SetLock(kLockedFile, Flock(LockType::kExclusive), kNoWait)) == 0);
}

TEST_CASE("a silent holder's lock passes on when its lease runs out") {
  Rig rig(kShortLease);
  const Instant expires_after = Clock::now() + kShortLease;
  wire::AttachRequest claims;
  *claims.add_locks() = ToWire(kLockedFile, Flock(LockType::kExclusive));
  rig.Connect().Attach(MountId{7}, 1, claims);
  Must(Await(rig.Mount().SetLock(kLockedFile, Flock(LockType::kExclusive), LockWaitId{1})));
  CHECK(Clock::now() >= expires_after);
  CHECK(rig.Connect().Attach(MountId{7}, 2, claims).fenced());
}

}  // namespace
}  // namespace redfs::testing
