// Ways for the coroutines of one loop to wait for each other. None is thread-safe.
#pragma once

#include <coroutine>
#include <cstddef>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "base/loop.h"
#include "base/status.h"
#include "base/task.h"

namespace redfs {

// Use as `while (!wanted) co_await condition.Wait();`. It may be destroyed once it has notified.
class Condition {
 public:
  struct Awaiter : std::suspend_always {
    void await_suspend(std::coroutine_handle<> waiter) const {
      condition->waiters_.push_back(waiter);
    }

    Condition* condition;
  };

  Awaiter Wait() { return {{}, this}; }

  // Like Wait(), but also ends after `limit`.
  Task<> WaitFor(Duration limit);

  // Waiters resume later in the turn. Those in Wait() keep the order in which they came.
  void NotifyAll();

 private:
  struct TimedWaiter {
    struct Awaiter : std::suspend_always {
      void await_suspend(std::coroutine_handle<> coroutine) const { waiter->coroutine = coroutine; }

      TimedWaiter* waiter;
    };

    Timer timer;
    std::coroutine_handle<> coroutine;
  };

  std::vector<std::coroutine_handle<>> waiters_;
  std::vector<TimedWaiter*> timed_waiters_;
};

// A first-come, first-served lock that may be held across suspensions.
class Mutex {
 public:
  struct Unlocker {
    void operator()(Mutex* mutex) const { mutex->Unlock(); }
  };
  using Guard = std::unique_ptr<Mutex, Unlocker>;

  struct Awaiter {
    bool await_ready() const { return !std::exchange(mutex->locked_, true); }
    void await_suspend(std::coroutine_handle<> waiter) const { mutex->waiters_.push_back(waiter); }
    Guard await_resume() const { return Guard(mutex); }

    Mutex* mutex;
  };

  // `const Mutex::Guard guard = co_await mutex.Lock();`
  Awaiter Lock() { return {this}; }
  bool locked() const { return locked_; }

 private:
  void Unlock();

  bool locked_ = false;
  std::list<std::coroutine_handle<>> waiters_;
};

// Tasks that run beside their owner, which must await Join() or Stop() before it is destroyed.
class TaskScope {
 public:
  TaskScope() = default;
  TaskScope(const TaskScope&) = delete;
  TaskScope& operator=(const TaskScope&) = delete;
  ~TaskScope();

  // Runs `task` at once, up to its first suspension.
  void Spawn(Task<> task);

  // Awaits `task`, which meanwhile counts as one of the scope's.
  template <typename T>
  Task<T> Run(Task<T> task) {
    ++running_;
    const std::unique_ptr<TaskScope, Leaver> member(this);
    // What the task holds is dropped before its owner learns that it has ended.
    const Task<T> running = std::move(task);
    co_return co_await running;
  }

  // Waits until no task is left.
  Task<> Join();

  // Sets stopping(), cuts every Sleep() short, and joins.
  Task<> Stop();

  // Sleeps, and returns false if the scope is stopping: `while (co_await scope.Sleep(period))`.
  Task<bool> Sleep(Duration delay);

  bool stopping() const { return stopping_; }
  size_t size() const { return running_; }

 private:
  struct Leaver {
    void operator()(TaskScope* scope) const {
      if (--scope->running_ == 0) scope->emptied_.NotifyAll();
    }
  };

  size_t running_ = 0;
  bool stopping_ = false;
  Condition emptied_;
  Condition stopped_;
};

// Runs the tasks side by side until all have ended, and returns the first error to occur.
Task<absl::Status> AllOf(std::vector<Task<absl::Status>> tasks);

// Pauses between attempts, doubling from 10 ms to half a second, until a time limit.
class Backoff {
 public:
  explicit Backoff(Duration limit) : deadline_(Loop::Current().now() + limit) {}

  // Returns false, without a pause, once the limit has passed.
  Task<bool> Pause();

 private:
  Instant deadline_;
  Duration delay_ = std::chrono::milliseconds(10);
};

}  // namespace redfs
