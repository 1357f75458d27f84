#include "rpc/on_demand_connection.h"

namespace redfs {

OnDemandConnection::OnDemandConnection(std::shared_ptr<Connection> link, Dial dial,
                                       Duration idle_limit)
    : link_(std::move(link)),
      dial_(std::move(dial)),
      idle_limit_(idle_limit),
      peer_(link_->peer()) {}

Task<> OnDemandConnection::Run() {
  while (!closed()) {
    if (link_) {
      used_ = false;
      co_await wanted_.WaitFor(idle_limit_);
      if (!used_ && calls_ == 0 && !closed()) std::exchange(link_, nullptr)->Close();
    } else if (waiters_.empty()) {
      co_await wanted_.Wait();
    } else {
      const absl::StatusOr<std::shared_ptr<Connection>> link = co_await dial_();
      link_ = link.value_or(nullptr);
      if (!link.ok() || !end_.ok()) End(link.status());
      waiters_changed_.NotifyAll();
    }
  }
}

Task<absl::StatusOr<std::string>> OnDemandConnection::Call(MethodId method, std::string message,
                                                           Transfer* transfer) {
  const std::shared_ptr<Connection> self = shared_from_this();
  ++calls_;
  absl::Status ready = end_;
  if (!link_ || !waiters_.empty()) ready = co_await AwaitLink(transfer);
  absl::StatusOr<std::string> reply;
  if (ready.ok()) {
    const std::shared_ptr<Connection> link = link_;
    reply = co_await link->Call(method, std::move(message), transfer);
  } else {
    reply = ready;
    if (transfer != nullptr) transfer->send.clear();
  }
  --calls_;
  used_ = true;
  co_return reply;
}

// Callers get past this in the order in which they came.
Task<absl::Status> OnDemandConnection::AwaitLink(const Transfer* transfer) {
  const auto waiter = waiters_.insert(waiters_.end(), {transfer});
  if (!link_) wanted_.NotifyAll();
  while (end_.ok() && !waiter->abandoned && (!link_ || waiter != waiters_.begin())) {
    co_await waiters_changed_.Wait();
  }
  const bool abandoned = waiter->abandoned;
  waiters_.erase(waiter);
  waiters_changed_.NotifyAll();
  if (abandoned) co_return absl::CancelledError("the call was abandoned");
  co_return end_;
}

void OnDemandConnection::Abandon(Transfer& transfer) {
  for (Waiter& waiter : waiters_) waiter.abandoned |= waiter.transfer == &transfer;
  waiters_changed_.NotifyAll();
  if (link_) link_->Abandon(transfer);
}

void OnDemandConnection::Close() {
  End(absl::UnavailableError(fmt::format("the connection to {} was closed", peer_)));
}

void OnDemandConnection::End(const absl::Status& cause) {
  if (end_.ok()) end_ = absl::UnavailableError(cause.message());
  if (link_) link_->Close();
  waiters_changed_.NotifyAll();
  wanted_.NotifyAll();
}

}  // namespace redfs
