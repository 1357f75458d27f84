// 3FS's C interface, on top of the native rings.
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "usrbio/lib/connection.h"
#include "usrbio/lib/include/hf3fs_usrbio.h"
#include "usrbio/lib/ring.h"

static_assert(sizeof(hf3fs_iov) == 312 && sizeof(hf3fs_ior) == 600 && sizeof(hf3fs_cqe) == 24);

namespace redfs::job {
namespace {

constexpr int kMaxPunchedRanges = 1000;

struct OpenFile {
  FileKey key{};
  int access_mode = 0;
  int handle = 0;  // Minus a duplicate of the descriptor, which keeps the file open.
};

// What 3FS's interface keeps per process.
struct Tables {
  static Tables& Get() {
    static Tables* const tables = [] {
      const auto unlock = [] { Get().mutex.unlock(); };
      pthread_atfork([] { Get().mutex.lock(); }, unlock, unlock);
      return new Tables;
    }();
    return *tables;
  }

  std::mutex mutex;
  std::unordered_map<int, OpenFile> files;  // By descriptor, and again by handle.
  std::map<std::string, std::weak_ptr<Connection>> connections;
};

bool IsMountPointName(const char* name) {
  return name != nullptr && name[0] != '\0' && std::strlen(name) < sizeof hf3fs_iov::mount_point;
}

int Connect(const char* mount_point, std::shared_ptr<Connection>& connection) {
  Tables& tables = Tables::Get();
  std::unique_lock lock(tables.mutex);
  std::shared_ptr<Connection> known = tables.connections[mount_point].lock();
  lock.unlock();
  if (usrbio::Hello hello; known != nullptr && known->Call(hello) == 0) {
    connection = std::move(known);
    return 0;
  }
  if (const int error = Connection::Open(mount_point, connection)) return error;
  lock.lock();
  tables.connections[mount_point] = connection;
  return 0;
}

BufferId IdOf(const void* bytes) {
  BufferId id;
  std::memcpy(id.data(), bytes, id.size());
  return id;
}

// Placement is a hint, and containers often forbid the call.
void PreferNode(const SharedBuffer& buffer, int node) {
  std::array<uint64_t, 16> nodes{};
  constexpr int kBits = sizeof nodes * CHAR_BIT;
  if (node < 0 || node >= kBits) return;
  nodes[node / 64] = uint64_t{1} << (node % 64);
  syscall(SYS_mbind, buffer.data(), buffer.size(), MPOL_PREFERRED, nodes.data(), kBits + 1, 0);
}

int Adopt(hf3fs_iov* iov, std::unique_ptr<SharedBuffer> buffer, const char* mount_point,
          size_t block_size, int numa) {
  PreferNode(*buffer, numa);
  const int error = hf3fs_iovwrap(iov, buffer->data(), buffer->id().data(), mount_point,
                                  buffer->size(), block_size, numa);
  if (error == 0) iov->iovh = buffer.release();
  return error;
}

// A ring whose requests have the small indices that 3FS's callers expect.
class IndexedRing {
 public:
  explicit IndexedRing(std::unique_ptr<Ring> ring)
      : ring_(std::move(ring)), slots_(ring_->entries()), completions_(ring_->entries()) {
    for (int index = static_cast<int>(slots_.size()); index > 0;) free_.push_back(--index);
  }

  static IndexedRing* Of(const hf3fs_ior* ior) {
    return ior == nullptr ? nullptr : static_cast<IndexedRing*>(ior->iorh);
  }

  Ring& ring() { return *ring_; }

  int Prepare(Submission request, const void* userdata) {
    if (ring_->connection().inherited()) return -ECHILD;
    const std::lock_guard lock(mutex_);
    if (free_.empty()) return -EAGAIN;
    const int index = free_.back();
    free_.pop_back();
    slots_[index] = {.userdata = userdata, .serial = ++prepared_};
    request.user_data = index;
    ring_->Push(request);
    return index;
  }

  int Wait(std::span<hf3fs_cqe> results, size_t minimum, Clock::time_point deadline) {
    size_t count = 0;
    do {
      const size_t room = std::min(results.size() - count, completions_.size());
      const int got = ring_->Wait({completions_.data(), room}, minimum - count, deadline);
      if (got == -EINTR) continue;
      if (got <= 0) return count > 0 ? static_cast<int>(count) : got;
      if (!Release(std::span(completions_).first(got), results.subspan(count))) return -EPROTO;
      count += got;
    } while (count < minimum);
    return static_cast<int>(count);
  }

 private:
  struct Slot {
    const void* userdata = nullptr;
    uint64_t serial = 0;  // 0 while the slot is free.
  };

  // Returns false if a completion is for no request.
  bool Release(std::span<Completion> completions, std::span<hf3fs_cqe> results) {
    const std::lock_guard lock(mutex_);
    const auto serial_of = [this](const Completion& completion) {
      return completion.user_data < slots_.size() ? slots_[completion.user_data].serial : 0;
    };
    std::ranges::sort(completions, {}, serial_of);
    auto result = results.begin();
    for (const Completion& completion : completions) {
      if (serial_of(completion) == 0) return false;
      const auto index = static_cast<int>(completion.user_data);
      *result++ = {.index = index, .result = completion.result, .userdata = slots_[index].userdata};
      slots_[index] = {};
      free_.push_back(index);
    }
    return true;
  }

  std::unique_ptr<Ring> ring_;
  std::mutex mutex_;  // The preparing and the waiting thread share the next three.
  std::vector<Slot> slots_;
  std::vector<int> free_;
  uint64_t prepared_ = 0;
  std::vector<Completion> completions_;
};

int CreateIor(hf3fs_ior* ior, const char* mount_point, int entries, const hf3fs_ior& settings) {
  if (ior == nullptr || !IsMountPointName(mount_point) || entries <= 0 || settings.timeout < 0 ||
      settings.io_depth > entries) {
    return -EINVAL;
  }
  std::shared_ptr<Connection> connection;
  if (const int error = Connect(mount_point, connection)) return error;
  // 3FS's callers publish what they have written without an fsync.
  uint64_t flags = usrbio::kWriteThrough;
  if ((settings.flags & HF3FS_IOR_FORBID_READ_HOLES) != 0) flags |= usrbio::kForbidHoles;
  std::unique_ptr<Ring> ring;
  if (const int error = Ring::Create(std::move(connection), entries, flags, ring)) return error;
  hf3fs_ior made = settings;
  made.iorh = new IndexedRing(std::move(ring));
  std::memcpy(made.mount_point, mount_point, std::strlen(mount_point) + 1);
  *ior = made;
  return 0;
}

// The highest directory on the way from `path` to the root that is still on the same file system.
std::string TopOf(std::string path) {
  struct stat start{};
  if (stat(path.c_str(), &start) != 0) return {};
  while (path != "/") {
    const std::string parent = path.substr(0, std::max<size_t>(path.rfind('/'), 1));
    struct stat above{};
    if (stat(parent.c_str(), &above) != 0 || above.st_dev != start.st_dev) break;
    path = parent;
  }
  return path;
}

}  // namespace
}  // namespace redfs::job

namespace job = redfs::job;

bool hf3fs_is_hf3fs(int fd) { return job::Greet(fd) == 0; }

int hf3fs_extract_mount_point(char* hf3fs_mount_point, int size, const char* path) {
  std::array<char, PATH_MAX> resolved{};
  if (path == nullptr || realpath(path, resolved.data()) == nullptr) return -1;
  const std::string top = job::TopOf(resolved.data());
  std::shared_ptr<job::Connection> connection;
  if (job::Connection::Open(top.c_str(), connection) != 0) return -1;
  const int needed = static_cast<int>(top.size()) + 1;
  if (needed <= size) std::memcpy(hf3fs_mount_point, top.c_str(), needed);
  return needed;
}

int hf3fs_iovcreate(hf3fs_iov* iov, const char* hf3fs_mount_point, size_t size, size_t block_size,
                    int numa) {
  if (iov == nullptr || !job::IsMountPointName(hf3fs_mount_point)) return -EINVAL;
  std::shared_ptr<job::Connection> connection;
  std::unique_ptr<job::SharedBuffer> buffer;
  int error = job::Connect(hf3fs_mount_point, connection);
  if (error == 0) error = job::SharedBuffer::CreateOffered(connection, size, block_size, buffer);
  if (error != 0) return error;
  return job::Adopt(iov, std::move(buffer), hf3fs_mount_point, block_size, numa);
}

int hf3fs_iovopen(hf3fs_iov* iov, const uint8_t id[16], const char* hf3fs_mount_point, size_t size,
                  size_t block_size, int numa) {
  if (iov == nullptr || id == nullptr || !job::IsMountPointName(hf3fs_mount_point)) return -EINVAL;
  std::shared_ptr<job::Connection> connection;
  std::unique_ptr<job::SharedBuffer> buffer;
  int error = job::Connect(hf3fs_mount_point, connection);
  if (error == 0) {
    error = job::SharedBuffer::Attach(connection, job::IdOf(id), size, block_size, buffer);
  }
  if (error != 0) return error;
  return job::Adopt(iov, std::move(buffer), hf3fs_mount_point, block_size, numa);
}

int hf3fs_iovwrap(hf3fs_iov* iov, void* base, const uint8_t id[16], const char* hf3fs_mount_point,
                  size_t size, size_t block_size, int numa) {
  if (iov == nullptr || id == nullptr || !job::IsMountPointName(hf3fs_mount_point)) return -EINVAL;
  // The arguments may point into `iov`.
  hf3fs_iov wrapped = {
      .base = static_cast<uint8_t*>(base), .size = size, .block_size = block_size, .numa = numa};
  std::memcpy(wrapped.id, id, sizeof wrapped.id);
  std::memcpy(wrapped.mount_point, hf3fs_mount_point, std::strlen(hf3fs_mount_point) + 1);
  *iov = wrapped;
  return 0;
}

void hf3fs_iovunlink(hf3fs_iov* iov) {
  if (iov != nullptr && iov->iovh != nullptr) {
    static_cast<job::SharedBuffer*>(iov->iovh)->StopOffering();
  }
}

void hf3fs_iovdestroy(hf3fs_iov* iov) {
  if (iov != nullptr) delete static_cast<job::SharedBuffer*>(std::exchange(iov->iovh, nullptr));
}

size_t hf3fs_ior_size(int entries) {
  return redfs::usrbio::RingLayout::BytesFor(std::max(entries, 0));
}

int hf3fs_iorcreate(hf3fs_ior* ior, const char* hf3fs_mount_point, int entries, bool for_read,
                    int io_depth, int numa) {
  return hf3fs_iorcreate2(ior, hf3fs_mount_point, entries, for_read, io_depth, 0, numa);
}

int hf3fs_iorcreate2(hf3fs_ior* ior, const char* hf3fs_mount_point, int entries, bool for_read,
                     int io_depth, int priority, int numa) {
  return hf3fs_iorcreate3(ior, hf3fs_mount_point, entries, for_read, io_depth, priority, 0, numa);
}

int hf3fs_iorcreate3(hf3fs_ior* ior, const char* hf3fs_mount_point, int entries, bool for_read,
                     int io_depth, int priority, int timeout, int /*numa*/) {
  return job::CreateIor(
      ior, hf3fs_mount_point, entries,
      {.for_read = for_read, .io_depth = io_depth, .priority = priority, .timeout = timeout});
}

int hf3fs_iorcreate4(hf3fs_ior* ior, const char* hf3fs_mount_point, int entries, bool for_read,
                     int io_depth, int timeout, int /*numa*/, uint64_t flags) {
  return job::CreateIor(
      ior, hf3fs_mount_point, entries,
      {.for_read = for_read, .io_depth = io_depth, .timeout = timeout, .flags = flags});
}

void hf3fs_iordestroy(hf3fs_ior* ior) {
  if (ior != nullptr) delete static_cast<job::IndexedRing*>(std::exchange(ior->iorh, nullptr));
}

int hf3fs_io_entries(const hf3fs_ior* ior) {
  job::IndexedRing* ring = job::IndexedRing::Of(ior);
  return ring == nullptr ? -EINVAL : static_cast<int>(ring->ring().entries());
}

int hf3fs_reg_fd(int fd, uint64_t /*flags*/) {
  job::OpenFile file = {.access_mode = fcntl(fd, F_GETFL) & O_ACCMODE};
  if (const int error = job::RegisterFile(fd, file.key)) {
    return error == -ENOTTY || error == -EISDIR ? EBADF : -error;
  }
  job::Tables& tables = job::Tables::Get();
  const std::lock_guard lock(tables.mutex);
  if (tables.files.contains(fd)) return EINVAL;
  // Not 0, whose negation could not be told from a descriptor.
  const int duplicate = fcntl(fd, F_DUPFD_CLOEXEC, 1);
  if (duplicate < 0) return errno;
  file.handle = -duplicate;
  tables.files[fd] = tables.files[file.handle] = file;
  return file.handle;
}

void hf3fs_dereg_fd(int fd) {
  job::Tables& tables = job::Tables::Get();
  std::unique_lock lock(tables.mutex);
  if (fd < 0 || !tables.files.contains(fd)) return;
  const int handle = tables.files.extract(fd).mapped().handle;
  tables.files.erase(handle);
  lock.unlock();
  close(-handle);
}

int hf3fs_prep_io(const hf3fs_ior* ior, const hf3fs_iov* iov, bool read, void* ptr, int fd,
                  size_t off, uint64_t len, const void* userdata) {
  job::IndexedRing* ring = job::IndexedRing::Of(ior);
  if (ring == nullptr || iov == nullptr || read != ior->for_read || len == 0) return -EINVAL;
  const uintptr_t start = reinterpret_cast<uintptr_t>(ptr) - reinterpret_cast<uintptr_t>(iov->base);
  if (start > iov->size || len > iov->size - start) return -EINVAL;

  job::Tables& tables = job::Tables::Get();
  std::unique_lock lock(tables.mutex);
  const auto found = tables.files.find(fd);
  if (found == tables.files.end()) return -EBADF;
  const job::OpenFile file = found->second;
  lock.unlock();
  if (file.access_mode == (read ? O_WRONLY : O_RDONLY)) return -EACCES;

  return ring->Prepare({.operation = read ? job::Operation::kRead : job::Operation::kWrite,
                        .file = file.key,
                        .file_offset = off,
                        .buffer = job::IdOf(iov->id),
                        .buffer_offset = start,
                        .length = len},
                       userdata);
}

int hf3fs_submit_ios(const hf3fs_ior* ior) {
  job::IndexedRing* ring = job::IndexedRing::Of(ior);
  return ring == nullptr ? -EINVAL : ring->ring().Submit();
}

int hf3fs_wait_for_ios(const hf3fs_ior* ior, hf3fs_cqe* cqes, int cqec, int min_results,
                       const timespec* abs_timeout) {
  job::IndexedRing* ring = job::IndexedRing::Of(ior);
  if (ring == nullptr || cqes == nullptr || cqec <= 0) return -EINVAL;
  return ring->Wait({cqes, static_cast<size_t>(cqec)}, std::clamp(min_results, 0, cqec),
                    job::DeadlineOf(abs_timeout, CLOCK_REALTIME));
}

int hf3fs_hardlink(const char* target, const char* link_name) {
  return linkat(AT_FDCWD, target, AT_FDCWD, link_name, AT_SYMLINK_FOLLOW) == 0 ? 0 : errno;
}

int hf3fs_punchhole(int fd, int n, const size_t* start, const size_t* end, size_t /*flags*/) {
  if (n < 0 || n > job::kMaxPunchedRanges) return EINVAL;
  for (int i = 0; i < n; ++i) {
    if (end[i] < start[i]) return EINVAL;
  }
  for (int i = 0; i < n; ++i) {
    if (end[i] > start[i] &&
        fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(start[i]),
                  static_cast<off_t>(end[i] - start[i])) != 0) {
      return errno;
    }
  }
  return 0;
}
