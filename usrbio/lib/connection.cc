#include "usrbio/lib/connection.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_set>
#include <utility>

namespace redfs::job {
namespace {

// File systems differ in how they refuse an ioctl that they do not know.
int AsGreeting(int result) {
  const bool unknown = result == -EINVAL || result == -ENOSYS || result == -EOPNOTSUPP;
  return unknown ? -ENOTTY : result;
}

}  // namespace

int Greet(int fd) {
  usrbio::Hello hello;
  if (const int error = AsGreeting(Call(fd, hello))) return error;
  if (hello.magic != usrbio::kMagic) return -ENOTTY;
  return hello.version == usrbio::kProtocolVersion ? 0 : -EPROTONOSUPPORT;
}

int RegisterFile(int fd, FileKey& key) {
  usrbio::RegisterFile message;
  if (const int error = AsGreeting(Call(fd, message))) return error;
  if (message.key == FileKey{}) return -ENOTTY;
  key = message.key;
  return 0;
}

const char* Explain(int error_number) {
  switch (error_number) {
    case ENOTTY:
      return "Not on a RedFS mount";
    case ENOTCONN:
      return "The RedFS daemon has gone; mount again and make new rings";
    case EPROTONOSUPPORT:
      return "The RedFS library and the mount are of different versions; upgrade the older one";
    case EDQUOT:
      return "This user has too many rings or too much registered memory; destroy some";
    case ECHILD:
      return "Made before a fork; a child process needs its own mount handle and rings";
    case ESRCH:
      return "The RedFS daemon cannot see this process; run the daemon in the host's pid namespace";
    case EPROTO:
      return "The ring's memory has been overwritten; make a new ring";
    default:
      return std::strerror(error_number);
  }
}

struct PrivateFd::Registry {
  // Never destroyed, since descriptors in static objects may be closed after it would have been.
  static Registry& Get() {
    static Registry* const registry = [] {
      pthread_atfork([] { Get().mutex.lock(); }, [] { Get().mutex.unlock(); },
                     [] { Get().CloseInChild(); });
      return new Registry;
    }();
    return *registry;
  }

  void CloseInChild() {
    for (PrivateFd* fd : open) close(std::exchange(fd->fd_, -1));
    open.clear();
    mutex.unlock();
  }

  std::mutex mutex;
  std::unordered_set<PrivateFd*> open;
};

int PrivateFd::Adopt(int fd) {
  if (fd < 0) return -errno;
  Close();
  Registry& registry = Registry::Get();
  const std::lock_guard lock(registry.mutex);
  registry.open.insert(this);
  fd_ = fd;
  return 0;
}

void PrivateFd::Close() {
  if (!valid()) return;
  Registry& registry = Registry::Get();
  std::unique_lock lock(registry.mutex);
  registry.open.erase(this);
  const int fd = std::exchange(fd_, -1);
  lock.unlock();
  close(fd);
}

Mapping::~Mapping() {
  if (data_ != nullptr) munmap(data_, size_);
}

int Mapping::Create(const char* name, size_t size, PrivateFd& file) {
  if (const int error = file.Adopt(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING))) {
    return error;
  }
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return -errno;
  }
  return Map(file.get(), size);
}

int Mapping::Map(int fd, size_t size) {
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (address == MAP_FAILED) return -errno;
  data_ = static_cast<char*>(address);
  size_ = size;
  return 0;
}

int Connection::Open(const char* path, std::shared_ptr<Connection>& connection) {
  auto opened = std::make_shared<Connection>();
  PrivateFd& fd = opened->fd_;
  if (const int error = fd.Adopt(open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC))) {
    return error;
  }
  struct stat file{};
  if (fstat(fd.get(), &file) != 0) return -errno;
  if (!S_ISDIR(file.st_mode) && !S_ISREG(file.st_mode)) return -ENOTTY;
  if (const int error = Greet(fd.get())) return error;
  opened->device_ = file.st_dev;
  connection = std::move(opened);
  return 0;
}

BufferId RandomBufferId() {
  BufferId id;
  if (getentropy(id.data(), id.size()) != 0) std::abort();
  return id;
}

int SharedBuffer::Create(std::shared_ptr<Connection> connection, size_t size,
                         std::unique_ptr<SharedBuffer>& buffer) {
  return Make(std::move(connection), size, /*offered=*/false, 0, buffer);
}

int SharedBuffer::CreateOffered(std::shared_ptr<Connection> connection, size_t size,
                                size_t block_size, std::unique_ptr<SharedBuffer>& buffer) {
  return Make(std::move(connection), size, /*offered=*/true, block_size, buffer);
}

int SharedBuffer::Make(std::shared_ptr<Connection> connection, size_t size, bool offered,
                       size_t block_size, std::unique_ptr<SharedBuffer>& buffer) {
  auto made = std::make_unique<SharedBuffer>();
  if (const int error = made->memory_.Create("redfs-buffer", size, made->file_)) return error;
  made->id_ = RandomBufferId();
  usrbio::AddBuffer message = {.id = made->id_, .memory_fd = made->file_.get()};
  if (offered) {
    auto& path = message.origin.path;
    std::snprintf(path.data(), path.size(), "/proc/%d/fd/%d", getpid(), made->file_.get());
    message.origin.block_size = block_size;
  }
  if (const int error = connection->Call(message)) return error;
  if (!offered) made->StopOffering();
  made->connection_ = std::move(connection);
  buffer = std::move(made);
  return 0;
}

int SharedBuffer::Attach(std::shared_ptr<Connection> connection, const BufferId& id, size_t size,
                         size_t block_size, std::unique_ptr<SharedBuffer>& buffer) {
  usrbio::FindBuffer message = {.id = id};
  if (const int error = connection->Call(message)) return error;
  if (message.origin.block_size != block_size) return -ENOENT;

  // The path may have come to mean another file, which must not even be opened.
  const char* path = message.origin.path.data();
  struct stat file{};
  if (stat(path, &file) != 0) return -errno;
  if (file.st_ino != message.inode) return -ENOENT;
  PrivateFd fd;
  if (const int error = fd.Adopt(open(path, O_RDWR | O_CLOEXEC))) return error;
  if (fstat(fd.get(), &file) != 0 || file.st_ino != message.inode) return -ENOENT;
  if (std::cmp_greater(size, file.st_size)) return -EINVAL;

  auto attached = std::make_unique<SharedBuffer>();
  if (const int error = attached->memory_.Map(fd.get(), size)) return error;
  attached->id_ = id;
  attached->connection_ = std::move(connection);
  buffer = std::move(attached);
  return 0;
}

SharedBuffer::~SharedBuffer() {
  usrbio::RemoveBuffer message = {.id = id_};
  if (connection_ != nullptr) connection_->Call(message);
}

}  // namespace redfs::job
