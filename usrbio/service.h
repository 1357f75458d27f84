// The daemon's side of USRBIO: the rings, buffers and files that jobs have registered with a mount.
#pragma once

#include <cstdint>
#include <memory>

#include "base/task.h"
#include "layout/file_system.h"
#include "layout/front_end.h"

namespace redfs::usrbio {

// A request that would pass one of these fails with EDQUOT.
struct Limits {
  uint32_t rings_per_user = 1024;
  uint32_t mappings_per_user = 8192;  // Rings and buffers together.
  uint64_t bytes_per_user = 0;        // Of rings and buffers; 0 is half of the machine's memory.
  uint32_t mappings = 32768;          // Of all users: half of what Linux allows a process.
};

// Belongs to the FileSystem's loop.
//
//   service = Service::Start(file_system, mount.page_cache());
//   mount.SetControlHandler(service.get());
//   ...
//   service->Close();
//   co_await mount.Stop();
//   co_await service->Join();
class Service : public ControlHandler {
 public:
  // Starts threads. The arguments must live until Join() has ended.
  static std::unique_ptr<Service> Start(FileSystem& file_system, PageCache& page_cache,
                                        Limits limits = {});

  virtual ~Service() = default;

  // Takes no more requests, and drops everything that is registered.
  virtual void Close() = 0;

  // Waits for the requests in flight; stopping the FileSystem ends those that are stalled. Must be
  // awaited, after Close(), before destruction.
  virtual Task<> Join() = 0;
};

}  // namespace redfs::usrbio
