#include "base/metrics.h"
#include "tests/meta/rig.h"

namespace redfs::testing {
namespace {

class RecordingKernel final : public KernelCache {
 public:
  virtual ~RecordingKernel() = default;

  Task<> InvalidateName(InodeId /*directory*/, std::string name) override {
    names.push_back(name);
    while (stuck) co_await unstuck.Wait();
  }
  Task<> InvalidateInode(InodeId inode, bool data) override {
    (data ? pages : attributes).push_back(inode);
    co_return;
  }
  Task<> FinishReleases(InodeId /*inode*/) override { co_return; }

  std::vector<std::string> names;
  std::vector<InodeId> attributes;
  std::vector<InodeId> pages;
  bool stuck = false;
  Condition unstuck;
};

template <typename T>
bool Suspends(Task<T> task) {
  Pending<T> call(std::move(task));
  const bool suspended = !call.done();
  call.Get().IgnoreError();
  return suspended;
}

TEST_CASE("create, write and close take two round trips, and leave everything cached") {
  Rig rig;
  MetaClient& mount = rig.Mount();
  const InodeId directory = MakeDirectory(mount, kRootInode, "d");
  RoundTrips trips;
  CHECK(Errno(mount.Lookup(directory, "f")) == ENOENT);
  const InodeId file = MakeFile(mount, directory, "f");
  CHECK_FALSE(Suspends(mount.Pin(file)));
  Write(mount, file, WholeFile(1, 100 * kKiB));
  CHECK(trips.Take() == 2);

  CHECK_FALSE(Suspends(mount.Lookup(directory, "f")));
  CHECK_FALSE(Suspends(mount.Lookup(directory, "other")));
  CHECK_FALSE(Suspends(mount.GetAttributes(file)));
  CHECK_FALSE(Suspends(mount.GetAttributes(directory)));
  CHECK_FALSE(Suspends(mount.GetXattr(file, "security.capability")));
  CHECK_FALSE(Suspends(mount.FetchLayout(file, 0, false)));
  CHECK_FALSE(Suspends(mount.ReadDirectory(directory, 0)));
  CHECK(Stat(mount, file).size == 100 * kKiB);
  CHECK(trips.Take() == 0);
  CHECK(Suspends(mount.FetchLayout(file, 0, true)));
}

TEST_CASE("a cold small file takes one round trip, and none after a listing") {
  Rig rig;
  MetaClient& writer = rig.Mount();
  Write(writer, MakeFile(writer, kRootInode, "striped"), WholeFile(1, 100 * kKiB));
  Write(writer, MakeFile(writer, kRootInode, "inline"), {.size = 2, .inline_data = "hi"});
  Await(writer.Stop());

  MetaClient& reader = rig.Mount();
  const auto read = [&](const std::string& name) {
    const InodeId file = Must(Await(reader.Lookup(kRootInode, name))).attributes.inode;
    Must(Await(reader.Pin(file)));
    Stat(reader, file);
    return Must(Await(reader.FetchLayout(file, 0, false)));
  };
  RoundTrips trips;
  CHECK(read("striped").groups == WholeFile(1, 100 * kKiB).groups);
  CHECK(trips.Take() == 1);
  for (int i = 0; i < 2; ++i) CHECK(Errno(reader.Lookup(kRootInode, "absent")) == ENOENT);
  CHECK(trips.Take() == 1);
  ListAll(reader, kRootInode);
  CHECK(read("inline").state.inline_data == "hi");
  CHECK(Errno(reader.Lookup(kRootInode, "never asked for")) == ENOENT);
  CHECK(trips.Take() == 1);
}

TEST_CASE("a reader sees each commit of a writer, and caches again once the writer is idle") {
  Rig rig;
  MetaClient& writer = rig.Mount();
  MetaClient& reader = rig.Mount();
  const InodeId file = MakeFile(writer, kRootInode, "f");
  const Epoch epoch = Must(Await(writer.AcquireDelegation(file))).epoch;
  writer.OnDelegationRecalled([](InodeId) { FAIL("a reader must not disturb the writer"); });
  for (uint64_t size = 1; size <= 3; ++size) {
    Must(Await(writer.Commit(file, epoch, WholeFile(size, size))));
    CHECK(Stat(reader, file).size == size);
    CHECK(WholeFile(size, size).extents == Must(Await(reader.FetchLayout(file, 0, false))).extents);
    CHECK_FALSE(Suspends(writer.GetAttributes(file)));
  }
  writer.ReleaseDelegation(file);
  AwaitCondition([&] { return !Suspends(reader.GetAttributes(file)); });
}

TEST_CASE("a reader that goes through new files makes their writer return them all") {
  Rig rig;
  MetaClient& writer = rig.Mount();
  MetaClient& reader = rig.Mount();
  std::vector<InodeId> files(40);
  for (size_t i = 0; i < files.size(); ++i) {
    const NewInode file{.mode = S_IFREG, .delegate = true};
    files[i] = Must(Await(writer.Create(kRootInode, std::to_string(i), file))).attributes.inode;
  }
  for (const InodeId file : std::span(files).first(files.size() - 1)) Stat(reader, file);
  for (int i = 0; i < 2; ++i) Must(Await(writer.FetchClusterMap()));  // It has answered by now.
  Stat(reader, files.back());
  CHECK_FALSE(Suspends(reader.GetAttributes(files.back())));
}

TEST_CASE("the kernel is told of exactly what another mount changes") {
  RecordingKernel kernel;
  Rig rig;
  MetaClient& a = rig.Mount();
  MetaClient& b = rig.Mount();
  b.SetKernelCache(&kernel);
  const InodeId file = MakeFile(b, kRootInode, "f");
  MakeFile(b, kRootInode, "bystander");
  const InodeView view = Must(Await(b.Lookup(kRootInode, "f")));
  CHECK(view.attributes_valid_for > Duration::zero());
  CHECK(view.name_valid_for > Duration::zero());
  CHECK(view.name_valid_for <= std::chrono::seconds(1));
  CHECK(Must(Await(a.Lookup(kRootInode, "f"))).name_valid_for == Duration::zero());

  Must(Await(a.AcquireDelegation(file)));
  CHECK(kernel.pages == std::vector{file});
  CHECK(Must(Await(b.GetAttributes(file))).attributes_valid_for == Duration::zero());

  // An invalidation that hangs holds the change up only until the kernel's timeout.
  kernel.stuck = true;
  const Instant trusted_until =
      Clock::now() + Must(Await(b.Lookup(kRootInode, "f"))).name_valid_for;
  Must(Await(a.Rename({kRootInode, "f", kRootInode, "g"})));
  CHECK(Clock::now() >= trusted_until);
  CHECK(kernel.names == std::vector<std::string>{"f"});
  CHECK(std::ranges::count(kernel.attributes, file) == 1);
  kernel.stuck = false;
  kernel.unstuck.NotifyAll();
}

TEST_CASE("concurrent creates in one directory share syncs, and all are seen") {
  Rig rig;
  const std::vector<MetaClient*> mounts = {&rig.Mount(), &rig.Mount(), &rig.Mount(), &rig.Mount()};
  for (MetaClient* const mount : mounts) CHECK(ListAll(*mount, kRootInode).empty());
  const uint64_t syncs = Counter::ValueOf("meta_syncs_total");
  std::vector<Pending<absl::StatusOr<InodeView>>> creates;
  creates.reserve(200);
  for (size_t i = 0; i < 200; ++i) {
    creates.emplace_back(mounts[i % 4]->Create(kRootInode, std::to_string(i), {.mode = S_IFDIR}));
  }
  for (auto& create : creates) Must(create.Get());
  CHECK(Counter::ValueOf("meta_syncs_total") - syncs <= 20);
  for (MetaClient* const mount : mounts) {
    CHECK(Stat(*mount, kRootInode).links == 202);
    CHECK(ListAll(*mount, kRootInode).size() == 200);
  }
}

TEST_CASE("mounts that take turns in a directory stop recalling each other") {
  Rig rig;
  const std::vector<MetaClient*> mounts = {&rig.Mount(), &rig.Mount()};
  const uint64_t recalls = Counter::ValueOf("meta_recalls_total");
  for (size_t i = 0; i < 100; ++i) {
    CHECK(Errno(mounts[i % 2]->Lookup(kRootInode, std::to_string(i))) == ENOENT);
    MakeFile(*mounts[i % 2], kRootInode, std::to_string(i));
  }
  CHECK(Counter::ValueOf("meta_recalls_total") - recalls < 30);
}

// Each mount raises its own file's uid and size, and checks that no call shows less than what had
// been completed, by anybody, when it began.
struct Race {
  std::vector<InodeId> files;
  std::vector<uint32_t> completed;
  int writers = 0;
  int stale = 0;
};

Task<absl::Status> RaceWriter(MetaClient& mount, Race& race, size_t index) {
  const InodeId file = race.files[index];
  for (uint32_t value = 1; value <= 60; ++value) {
    const AttributeChange change{.uid = value};
    CO_RETURN_IF_ERROR((co_await mount.SetAttributes(file, change)).status());
    CO_ASSIGN_OR_RETURN(const Delegation delegation, co_await mount.AcquireDelegation(file));
    const FileDelta delta{.size = value};
    CO_RETURN_IF_ERROR((co_await mount.Commit(file, delegation.epoch, delta)).status());
    mount.ReleaseDelegation(file);
    const NewInode marker{.mode = S_IFIFO};
    const std::string name = fmt::format("{}.{}", index, value);
    CO_RETURN_IF_ERROR((co_await mount.Create(kRootInode, name, marker)).status());
    race.completed[index] = value;
  }
  --race.writers;
  co_return absl::OkStatus();
}

Task<absl::Status> RaceReader(MetaClient& mount, Race& race, size_t index) {
  while (race.writers > 0) {
    const uint32_t floor = race.completed[index];
    CO_ASSIGN_OR_RETURN(const InodeView view, co_await mount.GetAttributes(race.files[index]));
    if (view.attributes.uid < floor || view.attributes.size < floor) ++race.stale;
    const std::string made = fmt::format("{}.{}", index, floor);
    const auto found = co_await mount.Lookup(kRootInode, made);
    if (floor > 0 && !found.ok()) ++race.stale;
    const std::string next = fmt::format("{}.{}", index, floor + 1);
    (co_await mount.Lookup(kRootInode, next)).IgnoreError();
    co_await Yield();
  }
  co_return absl::OkStatus();
}

TEST_CASE("no read that races with changes returns less than what was complete") {
  Rig rig;
  const std::vector<MetaClient*> mounts = {&rig.Mount(), &rig.Mount()};
  Race race{.completed = {0, 0}, .writers = 2};
  std::vector<Task<absl::Status>> tasks;
  for (size_t i = 0; i < mounts.size(); ++i) {
    race.files.push_back(MakeFile(*mounts[i], kRootInode, std::to_string(i)));
    tasks.push_back(RaceWriter(*mounts[i], race, i));
    for (MetaClient* const mount : mounts) tasks.push_back(RaceReader(*mount, race, i));
  }
  Must(Await(AllOf(std::move(tasks))));
  CHECK(race.stale == 0);
}

TEST_CASE("a cache that is over its budget forgets, but keeps what is open") {
  Rig rig;
  MetaClient& mount = rig.Mount({.cache_bytes = 16 * kKiB});
  const InodeId open = MakeFile(mount, kRootInode, "open");
  const InodeId closed = MakeFile(mount, kRootInode, "closed");
  Must(Await(mount.Pin(open)));
  for (int i = 0; i < 100; ++i) MakeFile(mount, kRootInode, std::to_string(i));
  CHECK_FALSE(Suspends(mount.GetAttributes(open)));
  CHECK(Suspends(mount.GetAttributes(closed)));
  CHECK(Errno(mount.Lookup(kRootInode, "0")) == 0);
  CHECK(ListAll(mount, kRootInode).size() == 102);
}

}  // namespace
}  // namespace redfs::testing
