// Threads beside the current loop: further loops, and workers for calls that block.
#pragma once

#include <condition_variable>
#include <coroutine>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <type_traits>
#include <vector>

#include "base/loop.h"
#include "base/sync.h"

namespace redfs {

// Suspends the caller and passes `start` a function that resumes it. That function may be called
// from any thread, once.
Task<> AwaitCallback(std::function<void(std::function<void()> resume)> start);

// A thread that turns a loop of its own until it is destroyed.
class LoopThread {
 public:
  static absl::StatusOr<std::unique_ptr<LoopThread>> Start(const std::string& name);
  ~LoopThread();

  Loop& loop() { return *loop_; }

 private:
  LoopThread() = default;
  Task<> AwaitStop();

  Loop* loop_ = nullptr;
  Condition stop_;
  std::thread thread_;
};

namespace threads_internal {

template <typename T>
Task<> Finish(Task<T> task, task_internal::Result<T>& result, std::function<void()> resume) {
  if constexpr (std::is_void_v<T>) {
    co_await task;
  } else {
    result.return_value(co_await task);
  }
  resume();
}

template <typename T>
Task<T> RunElsewhere(Loop& loop, Task<T> task) {
  task_internal::Result<T> result;
  std::function<void(std::function<void()>)> start = [&](const std::function<void()>& resume) {
    loop.Post([&, resume] { Spawn(Finish(std::move(task), result, resume)); });
  };
  co_await AwaitCallback(std::move(start));
  co_return result.Take();
}

}  // namespace threads_internal

// Runs `task` on `loop` and resumes the caller on its own. Costs nothing if they are the same.
template <typename T>
Task<T> RunOn(Loop& loop, Task<T> task) {
  if (loop.IsCurrent()) return task;
  return threads_internal::RunElsewhere(loop, std::move(task));
}

// Threads for blocking calls, which they take in order. Destruction finishes the queued ones.
class WorkerPool {
 public:
  WorkerPool(const std::string& name, int threads);
  ~WorkerPool();

  // Thread-safe.
  void Post(std::function<void()> work);

  // Runs `work` on a worker and resumes the caller on its loop.
  Task<> Run(std::function<void()> work);

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace redfs
