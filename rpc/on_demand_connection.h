// A connection that lets go of its link while it is idle, and dials again for the next call.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "base/sync.h"
#include "rpc/connection.h"

namespace redfs {

// Only for an end that serves no calls. It ends for good when a link or a dial fails.
class OnDemandConnection final : public Connection,
                                 public std::enable_shared_from_this<OnDemandConnection> {
 public:
  using Dial = std::function<Task<absl::StatusOr<std::shared_ptr<Connection>>>()>;

  OnDemandConnection(std::shared_ptr<Connection> link, Dial dial, Duration idle_limit);

  // Drops and makes links until the connection ends.
  Task<> Run();

  Task<absl::StatusOr<std::string>> Call(MethodId method, std::string message,
                                         Transfer* transfer) override;
  void Abandon(Transfer& transfer) override;
  void Close() override;
  bool closed() const override { return !end_.ok() || (link_ && link_->closed()); }
  const std::string& peer() const override { return peer_; }

 private:
  struct Waiter {
    const Transfer* transfer = nullptr;
    bool abandoned = false;
  };

  Task<absl::Status> AwaitLink(const Transfer* transfer);
  void End(const absl::Status& cause);

  std::shared_ptr<Connection> link_;
  const Dial dial_;
  const Duration idle_limit_;
  const std::string peer_;
  absl::Status end_;
  size_t calls_ = 0;
  bool used_ = false;  // Since Run() last looked.
  std::list<Waiter> waiters_;
  Condition waiters_changed_;
  Condition wanted_;  // Wakes Run().
};

}  // namespace redfs
