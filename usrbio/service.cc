#include "usrbio/service.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/metrics.h"
#include "base/random.h"
#include "base/threads.h"
#include "usrbio/ring.h"
#include "usrbio/user.h"

namespace redfs::usrbio {
namespace {

// Passing one of these, or half of the machine's memory, is EDQUOT.
constexpr uint32_t kRingsPerUser = 1024;
constexpr uint32_t kMappingsPerUser = 8192;  // Rings and buffers together.
constexpr uint32_t kMappings = 32768;        // Of all users: half of what Linux allows a process.

constexpr int kHelperThreads = 2;
constexpr Duration kProcessCheckInterval = std::chrono::seconds(2);

Counter daemon_wakeups("usrbio_daemon_wakeups_total");

Caller CallerOf(const ControlRequest& request) { return {.pid = request.pid, .uid = request.uid}; }

class RingService final : public Service {
 public:
  RingService(FileSystem& file_system, PageCache& page_cache)
      : file_system_(file_system), page_cache_(page_cache) {}

  Task<absl::StatusOr<std::string>> Control(ControlRequest request) override {
    switch (request.command) {
      case kCommand<Hello>:
        return Answer<Hello>(std::move(request));
      case kCommand<RegisterFile>:
        return Answer<RegisterFile>(std::move(request));
      case kCommand<CreateRing>:
        return Answer<CreateRing>(std::move(request));
      case kCommand<WakeRing>:
        return Answer<WakeRing>(std::move(request));
      case kCommand<AttachPipe>:
        return Answer<AttachPipe>(std::move(request));
      case kCommand<RemoveRing>:
        return Answer<RemoveRing>(std::move(request));
      case kCommand<AddBuffer>:
        return Answer<AddBuffer>(std::move(request));
      case kCommand<FindBuffer>:
        return Answer<FindBuffer>(std::move(request));
      case kCommand<RemoveBuffer>:
        return Answer<RemoveBuffer>(std::move(request));
      default:
        return Refuse();
    }
  }

  void OnReleased(OpenId id) override {
    const auto released = opens_.extract(id);
    if (released.empty()) return;
    Open& open = *released.mapped();
    open.released = true;
    for (const auto& [uid, key] : open.file_keys) users_[uid].files.erase(key);
    for (const auto& [ring_id, ring] : std::exchange(open.rings, {})) ring->Close();
    if (open.added_buffers) {
      DropBuffersIf([id](const RegisteredBuffer& buffer) {
        return buffer.process == 0 && buffer.open == id;
      });
    }
  }

  Task<absl::Status> LinkBuffer(Caller caller, BufferLink link) override {
    RegisteredBuffer buffer = {.origin = {.block_size = link.block_size}};
    if (link.target.size() >= buffer.origin.path.size()) co_return ErrnoError(ENAMETOOLONG);
    std::ranges::copy(link.target, buffer.origin.path.begin());
    Locate locate = [&]() -> absl::StatusOr<Fd> {
      ASSIGN_OR_RETURN(buffer.process, ProcessOf(caller));
      return LocateShmFile(caller, link.target);
    };
    CO_ASSIGN_OR_RETURN(buffer.memory, co_await Map(caller, std::move(locate)));
    CO_RETURN_IF_ERROR(Insert(caller.uid, link.id, std::move(buffer)));
    if (!process_check_.is_set()) DropBuffersOfDeadProcesses();
    co_return absl::OkStatus();
  }

  absl::Status UnlinkBuffer(uid_t uid, const BufferId& id) override {
    return users_[uid].buffers.erase(id) > 0 ? absl::OkStatus() : ErrnoError(ENOENT);
  }

  std::optional<BufferLink> FindBufferLink(uid_t uid, const BufferId& id) override {
    const auto found = users_[uid].buffers.find(id);
    if (found == users_[uid].buffers.end()) return std::nullopt;
    const BufferOrigin& origin = found->second.origin;
    if (origin.path.front() == '\0') return std::nullopt;
    return BufferLink{.id = id, .block_size = origin.block_size, .target = origin.path.data()};
  }

  std::vector<BufferLink> ListBufferLinks(uid_t uid) override {
    std::vector<BufferLink> links;
    for (const auto& [id, buffer] : users_[uid].buffers) {
      if (std::optional<BufferLink> link = FindBufferLink(uid, id)) links.push_back(*link);
    }
    return links;
  }

  void Close() override {
    closed_ = true;
    process_check_.Cancel();
    while (!opens_.empty()) OnReleased(opens_.begin()->first);
    DropBuffersIf([](const RegisteredBuffer&) { return true; });
  }

  Task<> Join() override {
    co_await rings_.Join();
    while (helper_calls_ > 0) co_await helpers_idle_.Wait();
  }

 private:
  using Locate = std::function<absl::StatusOr<Fd>()>;

  // What goes away with one open of a file or a directory.
  struct Open {
    std::vector<std::pair<uid_t, FileKey>> file_keys;
    absl::flat_hash_map<RingId, std::shared_ptr<Ring>> rings;
    bool added_buffers = false;
    bool released = false;  // A call that was interrupted can outlive its descriptor.
  };

  static Task<absl::StatusOr<std::string>> Refuse() { co_return ErrnoError(ENOTTY); }

  template <typename Message>
  Task<absl::StatusOr<std::string>> Answer(ControlRequest request) {
    if (closed_) co_return ErrnoError(ENOTCONN);
    Message message;
    if (request.input.size() != sizeof message) co_return ErrnoError(EINVAL);
    std::memcpy(&message, request.input.data(), sizeof message);
    if constexpr (std::is_same_v<decltype(Handle(request, message)), absl::Status>) {
      CO_RETURN_IF_ERROR(Handle(request, message));
    } else {
      CO_RETURN_IF_ERROR(co_await Handle(request, message));
    }
    std::memcpy(request.input.data(), &message, sizeof message);
    co_return std::move(request.input);
  }

  static absl::Status Handle(const ControlRequest& /*request*/, Hello& message) {
    message = {.magic = kMagic, .version = kProtocolVersion};
    return absl::OkStatus();
  }

  absl::Status Handle(const ControlRequest& request, RegisterFile& message) {
    if (request.file == nullptr) return ErrnoError(EISDIR);
    auto& keys = OpenOf(request)->file_keys;
    const auto known = std::ranges::find(keys, request.uid, &std::pair<uid_t, FileKey>::first);
    if (known != keys.end()) {
      message.key = known->second;
      return absl::OkStatus();
    }
    message.key = FileKey{RandomId()};
    keys.emplace_back(request.uid, message.key);
    users_[request.uid].files[message.key] =
        std::make_shared<RegisteredFile>(file_system_, page_cache_, request);
    return absl::OkStatus();
  }

  Task<absl::Status> Handle(const ControlRequest& request, CreateRing& message) {
    if (message.entries == 0 || message.entries > kMaxRingEntries ||
        (message.flags & ~uint64_t{kWriteThrough | kForbidHoles}) != 0) {
      co_return ErrnoError(EINVAL);
    }
    const std::shared_ptr<Open> open = OpenOf(request);
    CO_ASSIGN_OR_RETURN(auto memory, co_await MapDescriptor(request, message.memory_fd));
    if (open->released) co_return ErrnoError(EBADF);
    if (!memory->sealed() || memory->size() < RingLayout::BytesFor(message.entries)) {
      co_return ErrnoError(EINVAL);
    }
    User& user = users_[request.uid];
    if (user.rings >= kRingsPerUser) co_return ErrnoError(EDQUOT);
    message.ring = RingId{++rings_made_};
    auto ring = std::make_shared<Ring>(user, std::move(memory), message, notifier_);
    open->rings[message.ring] = ring;
    rings_.Spawn(Serve(std::move(ring)));
    co_return absl::OkStatus();
  }

  absl::Status Handle(const ControlRequest& request, WakeRing& message) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Ring> ring, FindRing(request, message.ring));
    daemon_wakeups.Add();
    ring->Wake();
    return absl::OkStatus();
  }

  Task<absl::Status> Handle(const ControlRequest& request, AttachPipe& message) {
    CO_ASSIGN_OR_RETURN(const std::shared_ptr<Ring> ring, FindRing(request, message.ring));
    absl::StatusOr<Fd> pipe;
    std::function<void()> work = [&] {
      pipe = LocateDescriptor(CallerOf(request), message.pipe_fd);
      if (pipe.ok()) pipe = OpenPipe(CallerOf(request), *pipe);
    };
    co_await RunOnHelper(std::move(work));
    CO_RETURN_IF_ERROR(pipe.status());
    const auto close_later = [this](Fd* fd) { helpers_.Post([fd] { delete fd; }); };
    co_return ring->AttachPipe(std::shared_ptr<Fd>(new Fd(*std::move(pipe)), close_later));
  }

  absl::Status Handle(const ControlRequest& request, RemoveRing& message) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Ring> ring, FindRing(request, message.ring));
    OpenOf(request)->rings.erase(message.ring);
    ring->Close();
    return absl::OkStatus();
  }

  Task<absl::Status> Handle(const ControlRequest& request, AddBuffer& message) {
    const std::shared_ptr<Open> open = OpenOf(request);
    RegisteredBuffer buffer = {.origin = message.origin, .open = request.open};
    buffer.origin.path.back() = '\0';
    CO_ASSIGN_OR_RETURN(buffer.memory, co_await MapDescriptor(request, message.memory_fd));
    if (open->released) co_return ErrnoError(EBADF);
    open->added_buffers = true;
    co_return Insert(request.uid, message.id, std::move(buffer));
  }

  absl::Status Handle(const ControlRequest& request, FindBuffer& message) {
    const auto& buffers = users_[request.uid].buffers;
    const auto found = buffers.find(message.id);
    if (found == buffers.end()) return ErrnoError(ENOENT);
    message.inode = found->second.memory->inode();
    message.origin = found->second.origin;
    return absl::OkStatus();
  }

  absl::Status Handle(const ControlRequest& request, RemoveBuffer& message) {
    return UnlinkBuffer(request.uid, message.id);
  }

  static Task<> Serve(std::shared_ptr<Ring> ring) { co_await ring->Serve(); }

  std::shared_ptr<Open> OpenOf(const ControlRequest& request) {
    std::shared_ptr<Open>& open = opens_[request.open];
    if (open == nullptr) open = std::make_shared<Open>();
    return open;
  }

  absl::StatusOr<std::shared_ptr<Ring>> FindRing(const ControlRequest& request, RingId id) {
    const auto& rings = OpenOf(request)->rings;
    const auto found = rings.find(id);
    if (found == rings.end()) return ErrnoError(EBADF);
    return found->second;
  }

  absl::Status Insert(uid_t uid, const BufferId& id, RegisteredBuffer&& buffer) {
    const bool added = users_[uid].buffers.try_emplace(id, std::move(buffer)).second;
    return added ? absl::OkStatus() : ErrnoError(EEXIST);
  }

  Task<> RunOnHelper(std::function<void()> work) {
    ++helper_calls_;
    co_await helpers_.Run(std::move(work));
    if (--helper_calls_ == 0) helpers_idle_.NotifyAll();
  }

  Task<absl::StatusOr<std::shared_ptr<const SharedMemory>>> MapDescriptor(
      const ControlRequest& request, int64_t fd) {
    const Caller caller = CallerOf(request);
    return Map(caller, [caller, fd] { return LocateDescriptor(caller, fd); });
  }

  // The mapping counts against the limits for as long as anything uses it.
  Task<absl::StatusOr<std::shared_ptr<const SharedMemory>>> Map(Caller caller, Locate locate) {
    if (closed_) co_return ErrnoError(ENOTCONN);
    absl::StatusOr<std::unique_ptr<SharedMemory>> mapped;
    std::function<void()> work = [&] {
      const absl::StatusOr<Fd> located = locate();
      mapped =
          located.ok() ? SharedMemory::Map(caller, *located, bytes_per_user_) : located.status();
    };
    co_await RunOnHelper(std::move(work));
    CO_RETURN_IF_ERROR(mapped.status());

    User& user = users_[caller.uid];
    ++mappings_;
    ++user.mappings;
    user.mapped_bytes += (*mapped)->size();
    const auto unmap = [this, &user](const SharedMemory* memory) {
      --mappings_;
      --user.mappings;
      user.mapped_bytes -= memory->size();
      helpers_.Post([memory] { delete memory; });  // Freeing gigabytes takes a while.
    };
    std::shared_ptr<const SharedMemory> memory(mapped->release(), unmap);
    if (closed_) co_return ErrnoError(ENOTCONN);
    if (mappings_ > kMappings || user.mappings > kMappingsPerUser ||
        user.mapped_bytes > bytes_per_user_) {
      co_return ErrnoError(EDQUOT);
    }
    co_return memory;
  }

  void DropBuffersIf(const std::function<bool(const RegisteredBuffer&)>& unwanted) {
    for (auto& [uid, user] : users_) {
      absl::erase_if(user.buffers, [&](const auto& entry) { return unwanted(entry.second); });
    }
  }

  // Runs again and again while any buffer is linked by name.
  void DropBuffersOfDeadProcesses() {
    bool any_left = false;
    DropBuffersIf([&any_left](const RegisteredBuffer& buffer) {
      if (buffer.process == 0) return false;
      const bool dead = kill(buffer.process, 0) != 0 && errno == ESRCH;
      any_left |= !dead;
      return dead;
    });
    if (any_left) {
      process_check_.Set(kProcessCheckInterval, [this] { DropBuffersOfDeadProcesses(); });
    }
  }

  FileSystem& file_system_;
  PageCache& page_cache_;
  const uint64_t bytes_per_user_ = sysconf(_SC_PHYS_PAGES) / 2 * sysconf(_SC_PAGESIZE);

  // For whatever touches a job's files, and so may block.
  WorkerPool helpers_{"usrbio", kHelperThreads};
  WorkerPool notifier_{"usrbio-notify", 1};
  uint32_t helper_calls_ = 0;
  Condition helpers_idle_;

  std::map<uid_t, User> users_;  // Rings and mappings refer to the entries, which are never erased.
  absl::flat_hash_map<OpenId, std::shared_ptr<Open>> opens_;
  TaskScope rings_;
  Timer process_check_;
  uint64_t rings_made_ = 0;
  uint32_t mappings_ = 0;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Service> Service::Start(FileSystem& file_system, PageCache& page_cache) {
  return std::make_unique<RingService>(file_system, page_cache);
}

}  // namespace redfs::usrbio
