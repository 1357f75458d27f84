// The coroutine type.
//
// g++ 12 miscompiles some temporaries inside a co_await expression: lambdas with captures, braced
// aggregates and the arms of ?:. Give such a value a name in a statement of its own first.
#pragma once

#include <coroutine>
#include <exception>
#include <optional>
#include <type_traits>
#include <utility>

namespace redfs {
namespace task_internal {

template <typename T>
struct Result {
  template <typename From = T>
  void return_value(From&& from) {
    value.emplace(std::forward<From>(from));
  }
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a finished coroutine has returned.
  T Take() { return std::move(*value); }

  std::optional<T> value;
};

template <>
struct Result<void> {
  void return_void() {}
  void Take() {}
};

}  // namespace task_internal

// A coroutine that starts when it is awaited, and stays on the thread that started it. What its
// reference and view parameters point at must live until it finishes.
template <typename T = void>
class [[nodiscard]] Task {
 public:
  using Value = T;

  struct promise_type : task_internal::Result<T> {
    struct ResumeWaiter : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().waiter;
      }
    };

    Task get_return_object() {
      return Task(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    std::suspend_always initial_suspend() noexcept { return {}; }
    ResumeWaiter final_suspend() noexcept { return {}; }
    void unhandled_exception() { std::terminate(); }

    std::coroutine_handle<> waiter = std::noop_coroutine();
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Task& operator=(Task&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Task() {
    if (handle_) handle_.destroy();
  }

  struct Awaiter {
    // A task that finishes without suspending returns to its waiter like a plain call, so a loop
    // of such tasks needs no tail calls to keep the stack flat.
    bool await_ready() const {
      task.resume();
      return task.done();
    }
    void await_suspend(std::coroutine_handle<> waiter) const { task.promise().waiter = waiter; }
    T await_resume() const { return task.promise().Take(); }

    std::coroutine_handle<promise_type> task;
  };
  Awaiter operator co_await() const { return {handle_}; }

 private:
  explicit Task(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// Runs `task` at once, up to its first suspension, and frees it when it ends. The task must keep
// alive whatever it uses; TaskScope is for tasks that their owner outlives.
void Spawn(Task<> task);

}  // namespace redfs
