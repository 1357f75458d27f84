// A job's link to a mount's daemon, and the memory that they share.
//
// This folder is linked into training jobs, so it uses the standard library alone. Calls that can
// fail return 0 or more for success, and -errno otherwise.
#pragma once

#include <sys/ioctl.h>
#include <sys/types.h>

#include <cerrno>
#include <cstddef>
#include <memory>

#include "usrbio/protocol.h"

namespace redfs::job {

using usrbio::BufferId;
using usrbio::FileKey;

// Sends `message` to the daemon behind `fd`, and overwrites it with the reply.
template <typename Message>
int Call(int fd, Message& message) {
  while (ioctl(fd, usrbio::kCommand<Message>, &message) != 0) {
    if (errno != EINTR) return errno == ECONNABORTED ? -ENOTCONN : -errno;
  }
  return 0;
}

// ENOTTY unless `fd` is open on a RedFS mount; EPROTONOSUPPORT if its daemon is of another version.
int Greet(int fd);

int RegisterFile(int fd, FileKey& key);

// Like strerror, but with the cause and the remedy for the errors that have a special meaning here.
const char* Explain(int error_number);

// An owned descriptor that a forked child closes, so that children never keep what a dead parent
// had registered.
class PrivateFd {
 public:
  PrivateFd() = default;
  PrivateFd(const PrivateFd&) = delete;
  PrivateFd& operator=(const PrivateFd&) = delete;
  ~PrivateFd() { Close(); }

  // Takes the result of a call that opens a descriptor, and returns 0 or that call's error.
  int Adopt(int fd);
  void Close();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  struct Registry;

  int fd_ = -1;
};

class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // Maps new zeroed memory that can never change its size, and leaves its file in `file`.
  int Create(const char* name, size_t size, PrivateFd& file);
  int Map(int fd, size_t size);

  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  char* data_ = nullptr;
  size_t size_ = 0;
};

// One open of a mount. The daemon drops what was made through it when it closes. Thread-safe.
class Connection {
 public:
  // `path` is any readable directory or file of the mount.
  static int Open(const char* path, std::shared_ptr<Connection>& connection);

  // Whether this process is a forked child of the one that opened it. Every call is then ECHILD.
  bool inherited() const { return !fd_.valid(); }
  dev_t device() const { return device_; }

  template <typename Message>
  int Call(Message& message) const {
    return inherited() ? -ECHILD : job::Call(fd_.get(), message);
  }

 private:
  PrivateFd fd_;
  dev_t device_ = 0;
};

BufferId RandomBufferId();

// Memory that the daemon reads and writes directly. It stays mapped in forked children.
class SharedBuffer {
 public:
  static int Create(std::shared_ptr<Connection> connection, size_t size,
                    std::unique_ptr<SharedBuffer>& buffer);

  // Also lets other processes of this user Attach() it, until StopOffering().
  static int CreateOffered(std::shared_ptr<Connection> connection, size_t size, size_t block_size,
                           std::unique_ptr<SharedBuffer>& buffer);
  void StopOffering() { file_.Close(); }

  // ENOENT unless the buffer is on offer with this `block_size`.
  static int Attach(std::shared_ptr<Connection> connection, const BufferId& id, size_t size,
                    size_t block_size, std::unique_ptr<SharedBuffer>& buffer);

  // Unregisters the buffer, for every process. Requests in flight keep the daemon's mapping.
  ~SharedBuffer();

  const BufferId& id() const { return id_; }
  char* data() const { return memory_.data(); }
  size_t size() const { return memory_.size(); }
  const Connection& connection() const { return *connection_; }

 private:
  static int Make(std::shared_ptr<Connection> connection, size_t size, bool offered,
                  size_t block_size, std::unique_ptr<SharedBuffer>& buffer);

  std::shared_ptr<Connection> connection_;  // Null until the buffer is registered.
  BufferId id_{};
  PrivateFd file_;
  Mapping memory_;
};

}  // namespace redfs::job
