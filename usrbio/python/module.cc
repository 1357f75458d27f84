// redfs._native, on which the Python packages are built. redfs/_native.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <deque>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "usrbio/lib/connection.h"
#include "usrbio/lib/include/hf3fs_usrbio.h"
#include "usrbio/lib/ring.h"
#include "usrbio/python/batch_ring.h"

namespace py = pybind11;

namespace redfs::job {
namespace {

// Raises OSError for a negative result.
int Check(int result) {
  if (result >= 0) return result;
  PyErr_SetObject(PyExc_OSError, py::make_tuple(-result, Explain(-result)).ptr());
  throw py::error_already_set();
}

// Like py::gil_scoped_release, which aborts the process if a daemon thread is inside it at exit.
class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() { Acquire(); }

  // Runs the signal handlers, and returns whether one has raised.
  bool Interrupted() {
    Acquire();
    const bool raised = PyErr_CheckSignals() != 0;
    thread_ = PyEval_SaveThread();
    return raised;
  }

 private:
  void Acquire() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      // The interpreter is ending this thread, and its callers must not clean up without the GIL.
      while (true) pause();
    }
  }

  PyThreadState* thread_ = PyEval_SaveThread();
};

template <typename Function>
auto WithoutGil(Function function) {
  const GilReleased released;
  return function();
}

// Destroying these objects calls the daemon, which may be slow.
struct DeleteWithoutGil {
  template <typename T>
  void operator()(T* object) const {
    const GilReleased released;
    delete object;
  }
};

template <typename T>
using Owned = std::unique_ptr<T, DeleteWithoutGil>;

// Keeps an object's bytes where they are.
class View {
 public:
  View(py::handle object, bool writable) {
    const int flags = PyBUF_C_CONTIGUOUS | (writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw py::error_already_set();
  }
  View(const View&) = delete;
  View& operator=(const View&) = delete;
  ~View() { PyBuffer_Release(&view_); }

  std::span<char> bytes() const {
    return {static_cast<char*>(view_.buf), static_cast<size_t>(view_.len)};
  }

 private:
  Py_buffer view_{};
};

// Offers bytes through the buffer protocol. It owns them if they are a SharedBuffer.
class Memory {
 public:
  Memory(uintptr_t address, size_t size) : bytes_(reinterpret_cast<char*>(address), size) {}
  explicit Memory(std::unique_ptr<SharedBuffer> buffer)
      : bytes_(buffer->data(), buffer->size()), buffer_(buffer.release()) {
    ByAddress()[bytes_.data()] = buffer_.get();
  }
  ~Memory() {
    if (buffer_ != nullptr) ByAddress().erase(bytes_.data());
  }

  // The buffer that holds `bytes`, if the daemon behind `connection` is sure to have it mapped.
  static const SharedBuffer* Find(std::span<char> bytes, const Connection& connection) {
    const auto after = ByAddress().upper_bound(bytes.data());
    if (after == ByAddress().begin()) return nullptr;
    const SharedBuffer* buffer = std::prev(after)->second;
    const bool usable = bytes.data() + bytes.size() <= buffer->data() + buffer->size() &&
                        !buffer->connection().inherited() &&
                        buffer->connection().device() == connection.device();
    return usable ? buffer : nullptr;
  }

  py::buffer_info Describe() const {
    return {reinterpret_cast<uint8_t*>(bytes_.data()), std::ssize(bytes_)};
  }

 private:
  // Guarded by the GIL.
  static std::map<const char*, const SharedBuffer*>& ByAddress() {
    static auto* const buffers = new std::map<const char*, const SharedBuffer*>;
    return *buffers;
  }

  std::span<char> bytes_;
  Owned<SharedBuffer> buffer_;
};

BufferId IdOf(const std::string& bytes) {
  BufferId id{};
  if (bytes.size() != id.size()) Check(-EINVAL);
  std::ranges::copy(bytes, id.begin());
  return id;
}

std::vector<int64_t> RunBatch(
    BatchRing& ring, uint32_t code,
    const std::vector<std::tuple<uint64_t, uint64_t, py::object>>& items) {
  const auto operation = static_cast<Operation>(code);
  std::deque<View> views;
  std::vector<Transfer> transfers;
  transfers.reserve(items.size());
  for (const auto& [file, offset, object] : items) {
    const std::span<char> bytes = views.emplace_back(object, operation == Operation::kRead).bytes();
    transfers.push_back({FileKey{file}, offset, bytes, Memory::Find(bytes, ring.connection())});
  }
  int error = 0;
  {
    GilReleased released;
    error = ring.Run(operation, transfers, [&] { return released.Interrupted(); });
  }
  if (error == -EINTR) throw py::error_already_set();
  Check(error);
  std::vector<int64_t> results(transfers.size());
  std::ranges::transform(transfers, results.begin(), &Transfer::result);
  return results;
}

void DefineNative(py::module_& module) {
  module.attr("READ") = static_cast<uint32_t>(Operation::kRead);
  module.attr("WRITE") = static_cast<uint32_t>(Operation::kWrite);
  module.attr("SYNC") = static_cast<uint32_t>(Operation::kSync);
  module.attr("MAX_ENTRIES") = usrbio::kMaxRingEntries;

  module.def("register_file", [](int fd) {
    FileKey key{};
    Check(WithoutGil([&] { return RegisterFile(fd, key); }));
    return static_cast<uint64_t>(key);
  });
  module.def("locate", [](py::handle object) {
    const View view(object, /*writable=*/true);
    return std::pair(reinterpret_cast<uintptr_t>(view.bytes().data()), view.bytes().size());
  });

  py::class_<Memory>(module, "Memory", py::buffer_protocol())
      .def(py::init<uintptr_t, size_t>())
      .def_buffer(&Memory::Describe);

  py::class_<BatchRing, Owned<BatchRing>>(module, "Ring").def("run", &RunBatch);

  using Shared = std::shared_ptr<Connection>;
  py::class_<Connection, Shared>(module, "Connection")
      .def(py::init([](const std::string& path) {
        Shared connection;
        Check(WithoutGil([&] { return Connection::Open(path.c_str(), connection); }));
        return connection;
      }))
      .def("device", &Connection::device)
      .def("make_ring",
           [](const Shared& self, uint32_t entries, bool write_through) {
             const uint64_t flags = write_through ? usrbio::kWriteThrough : 0;
             std::unique_ptr<Ring> ring;
             Check(WithoutGil([&] { return Ring::Create(self, entries, flags, ring); }));
             return Owned<BatchRing>(new BatchRing(self, std::move(ring)));
           })
      .def("allocate",
           [](const Shared& self, size_t size) {
             std::unique_ptr<SharedBuffer> buffer;
             Check(WithoutGil([&] { return SharedBuffer::Create(self, size, buffer); }));
             return std::make_unique<Memory>(std::move(buffer));
           })
      .def("share", [](const Shared& self, const std::string& id, int fd, const std::string& path,
                       uint64_t block_size) {
        usrbio::AddBuffer message = {IdOf(id), fd, {.block_size = block_size}};
        path.copy(message.origin.path.data(), message.origin.path.size() - 1);
        Check(WithoutGil([&] { return self->Call(message); }));
      });
}

struct Ior : hf3fs_ior {
  ~Ior() { hf3fs_iordestroy(this); }
};

std::vector<std::pair<uintptr_t, int64_t>> WaitForIos(const Ior& ior, int most, int least,
                                                      double deadline) {
  const timespec until = {static_cast<time_t>(deadline),
                          static_cast<int64_t>(std::fmod(deadline, 1) * 1e9)};
  std::vector<hf3fs_cqe> ready(std::min(most, hf3fs_io_entries(&ior)));
  ready.resize(Check(WithoutGil([&] {
    return hf3fs_wait_for_ios(&ior, ready.data(), static_cast<int>(ready.size()), least, &until);
  })));
  std::vector<std::pair<uintptr_t, int64_t>> results;
  results.reserve(ready.size());
  for (const hf3fs_cqe& entry : ready) {
    results.emplace_back(reinterpret_cast<uintptr_t>(entry.userdata), entry.result);
  }
  return results;
}

void DefineHf3fs(py::module_& module) {
  using NoGil = py::call_guard<GilReleased>;
  module.def("hf3fs_reg_fd", &hf3fs_reg_fd, NoGil());
  module.def("hf3fs_dereg_fd", &hf3fs_dereg_fd, NoGil());
  module.def("hf3fs_ior_size", &hf3fs_ior_size);
  module.def("hf3fs_hardlink", &hf3fs_hardlink, NoGil());
  module.def(
      "hf3fs_punchhole",
      [](int fd, const std::vector<size_t>& start, const std::vector<size_t>& end) {
        if (start.size() != end.size()) return EINVAL;
        return hf3fs_punchhole(fd, static_cast<int>(start.size()), start.data(), end.data(), 0);
      },
      NoGil());
  module.def("hf3fs_extract_mount_point", [](const char* path) {
    std::string found(PATH_MAX, '\0');
    WithoutGil([&] { return hf3fs_extract_mount_point(found.data(), PATH_MAX, path); });
    return py::bytes(found.c_str());
  });

  py::class_<Ior, Owned<Ior>>(module, "Ior")
      .def(py::init([](const char* mount_point, int entries, bool for_read, int io_depth,
                       int timeout, int numa, uint64_t flags) {
        Owned<Ior> ior(new Ior());
        Check(WithoutGil([&] {
          return hf3fs_iorcreate4(ior.get(), mount_point, entries, for_read, io_depth, timeout,
                                  numa, flags);
        }));
        return ior;
      }))
      .def("prepare",
           [](const Ior& self, const std::string& id, uintptr_t base, size_t start, size_t size,
              bool read, int fd, size_t offset, uintptr_t tag) {
             hf3fs_iov iov = {.base = reinterpret_cast<uint8_t*>(base), .size = start + size};
             std::ranges::copy(IdOf(id), iov.id);
             Check(hf3fs_prep_io(&self, &iov, read, iov.base + start, fd, offset, size,
                                 reinterpret_cast<const void*>(tag)));
           })
      .def("submit",
           [](const Ior& self) { Check(WithoutGil([&] { return hf3fs_submit_ios(&self); })); })
      .def("wait", &WaitForIos);
}

}  // namespace
}  // namespace redfs::job

PYBIND11_MODULE(_native, module) {
  redfs::job::DefineNative(module);
  redfs::job::DefineHf3fs(module);
}
