#include "base/threads.h"

#include <pthread.h>

#include <future>

#include "base/simulator.h"

namespace redfs {
namespace {

constexpr Duration kSimulatedHandOver = std::chrono::microseconds(150);

void NameThisThread(const std::string& name) {
  constexpr size_t kLongestName = 15;
  pthread_setname_np(pthread_self(), name.substr(0, kLongestName).c_str());
}

struct CallbackAwaiter : std::suspend_always {
  void await_suspend(std::coroutine_handle<> waiter) const {
    (*start)([loop = &Loop::Current(), waiter] {
      loop->Post([loop, waiter] { loop->Schedule(waiter); });
    });
  }

  const std::function<void(std::function<void()>)>* start;
};

}  // namespace

Task<> AwaitCallback(std::function<void(std::function<void()> resume)> start) {
  const CallbackAwaiter called{{}, &start};
  co_await called;
}

absl::StatusOr<std::unique_ptr<LoopThread>> LoopThread::Start(const std::string& name) {
  std::unique_ptr<LoopThread> self(new LoopThread);
  std::promise<absl::Status> started;
  std::future<absl::Status> outcome = started.get_future();
  self->thread_ = std::thread([owner = self.get(), name, started = std::move(started)]() mutable {
    NameThisThread(name);
    const absl::StatusOr<std::unique_ptr<Loop>> loop = Loop::Create();
    if (loop.ok()) owner->loop_ = loop->get();
    started.set_value(loop.status());
    if (loop.ok()) (*loop)->Run(owner->AwaitStop());
  });
  RETURN_IF_ERROR(outcome.get());
  return self;
}

LoopThread::~LoopThread() {
  if (loop_ != nullptr) loop_->Post([this] { stop_.NotifyAll(); });
  thread_.join();
}

Task<> LoopThread::AwaitStop() { co_await stop_.Wait(); }

WorkerPool::WorkerPool(const std::string& name, int threads) {
  if (Simulator::current != nullptr) return;
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this, name] {
      NameThisThread(name);
      Work();
    });
  }
}

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::Post(std::function<void()> work) {
  if (threads_.empty()) return work();
  {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
  }
  changed_.notify_one();
}

Task<> WorkerPool::Run(std::function<void()> work) {
  if (threads_.empty()) {
    co_await Sleep(kSimulatedHandOver);
    work();
    co_await Sleep(kSimulatedHandOver);
    co_return;
  }
  std::function<void(std::function<void()>)> start = [&](const std::function<void()>& resume) {
    Post([&work, resume] {
      work();
      resume();
    });
  };
  co_await AwaitCallback(std::move(start));
}

void WorkerPool::Work() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    work();
  }
}

}  // namespace redfs
