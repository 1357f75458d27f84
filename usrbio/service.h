// The daemon's side of USRBIO: the rings, buffers and files that jobs have registered with a mount.
#pragma once

#include <memory>

#include "base/task.h"
#include "layout/file_system.h"
#include "layout/front_end.h"

namespace redfs::usrbio {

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
  static std::unique_ptr<Service> Start(FileSystem& file_system, PageCache& page_cache);

  virtual ~Service() = default;

  // Takes no more requests, and drops everything that is registered.
  virtual void Close() = 0;

  // Waits for the requests in flight; stopping the FileSystem ends those that are stalled. Must be
  // awaited, after Close(), before destruction.
  virtual Task<> Join() = 0;
};

}  // namespace redfs::usrbio
