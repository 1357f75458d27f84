#include "tests/simulation/network.h"

#include <algorithm>
#include <deque>

#include "base/sync.h"

namespace redfs::simulation {
namespace {

std::string Flatten(const BufferList& buffers) {
  std::string bytes;
  bytes.reserve(TotalSize(buffers));
  for (const Buffer& buffer : buffers) bytes += buffer.view();
  return bytes;
}

}  // namespace

// One end of a connection. Messages arrive in order, and both ends learn of a close at once.
class Network::End final : public Connection, public std::enable_shared_from_this<End> {
 public:
  End(Network& network, std::string host, Service* service, BufferPool* pool, TaskScope& scope)
      : network_(network), host_(std::move(host)), service_(service), pool_(pool), scope_(scope) {}

  static void Join(const std::shared_ptr<End>& one, const std::shared_ptr<End>& other) {
    one->Open(*other);
    other->Open(*one);
  }

  Task<absl::StatusOr<std::string>> Call(MethodId method, std::string message,
                                         Transfer* transfer) override {
    std::string payload = transfer != nullptr ? Flatten(std::exchange(transfer->send, {})) : "";
    if (closed()) co_return Ended();
    REDFS_CHECK(message.size() <= kMaxMessageBytes && payload.size() <= kMaxPayloadBytes);
    PendingCall call;
    call.transfer = transfer;
    calls_[++last_call_] = &call;
    Send({.call = last_call_,
          .exchange = {host_, peer_host_, method, std::move(message)},
          .payload = std::move(payload)});
    co_await call.finished.Wait();
    co_return std::move(call.result);
  }

  void Abandon(Transfer& transfer) override {
    const auto found = std::ranges::find(calls_, &transfer,
                                         [](const auto& call) { return call.second->transfer; });
    if (found != calls_.end()) Finish(found->first, absl::CancelledError("abandoned"));
  }

  void Close() override {
    if (closed()) return;
    End* const other = std::exchange(other_, nullptr);
    network_.ends_.erase(number_);
    while (!calls_.empty()) Finish(calls_.begin()->first, Ended());
    changed_.NotifyAll();
    other->Close();
  }

  bool closed() const override { return other_ == nullptr; }
  const std::string& peer() const override { return peer_host_; }
  const std::string& host() const { return host_; }
  const TaskScope& scope() const { return scope_; }

 private:
  struct Message {
    uint64_t call = 0;
    Exchange exchange;
    std::string payload;
    bool is_reply = false;
    absl::Status status;
    Instant due;
  };

  struct PendingCall {
    Transfer* transfer = nullptr;
    absl::StatusOr<std::string> result;
    Condition finished;
  };

  absl::Status Ended() const {
    return absl::UnavailableError("the connection to " + peer_host_ + " has ended");
  }

  void Open(End& other) {
    other_ = &other;
    peer_host_ = other.host_;
    number_ = ++network_.last_end_;
    network_.ends_[number_] = this;
    scope_.Spawn(Receive(shared_from_this()));
  }

  void Send(Message message) {
    message.due = Clock::now() + network_.Latency();
    if (!message.is_reply) message.due += network_.slowness[peer_host_];
    other_->inbox_.push_back(std::move(message));
    other_->changed_.NotifyAll();
  }

  Task<> Receive(std::shared_ptr<End> self) {
    while (!closed()) {
      if (inbox_.empty()) {
        co_await changed_.Wait();
      } else if (const Duration left = inbox_.front().due - Clock::now(); left.count() > 0) {
        co_await changed_.WaitFor(left);
      } else if (network_.reset_one_in != 0 && network_.dice_.OneIn(network_.reset_one_in)) {
        Close();
      } else {
        Message message = std::move(inbox_.front());
        inbox_.pop_front();
        if (message.is_reply) {
          TakeReply(std::move(message));
          continue;
        }
        Request request{message.exchange.method, message.exchange.request, {}, self};
        if (!message.payload.empty()) {
          request.payload = co_await pool_->Acquire(message.payload.size(), MemoryLevel::kRequest);
          message.payload.copy(request.payload.data(), message.payload.size());
        }
        scope_.Spawn(Serve(std::move(message), std::move(request)));
      }
    }
    if (service_ != nullptr) service_->OnClosed(*this);
  }

  Task<> Serve(Message message, Request request) {
    const std::shared_ptr<Connection> self = request.connection;
    network_.observer(message.exchange, Moment::kArrived);
    absl::StatusOr<Reply> reply = Ended();
    if (!closed()) reply = co_await service_->Handle(std::move(request));
    message.is_reply = true;
    message.status = reply.status();
    message.payload = reply.ok() ? Flatten(reply->payload) : "";
    if (reply.ok()) message.exchange.reply = std::move(reply->message);
    network_.observer(message.exchange, Moment::kHandled);
    if (!closed()) Send(std::move(message));
  }

  void TakeReply(Message message) {
    network_.observer(message.exchange, Moment::kDelivered);
    const auto found = calls_.find(message.call);
    if (found == calls_.end()) return;
    std::string_view payload = message.payload;
    if (Transfer* const transfer = found->second->transfer) {
      transfer->received_bytes = payload.size();
      for (const std::span<char> destination : transfer->receive) {
        payload.remove_prefix(payload.copy(destination.data(), destination.size()));
      }
    }
    REDFS_CHECK(payload.empty());
    if (message.status.ok()) {
      Finish(message.call, std::move(message.exchange.reply));
    } else {
      Finish(message.call, message.status);
    }
  }

  void Finish(uint64_t number, absl::StatusOr<std::string> result) {
    PendingCall& call = *calls_.extract(number).mapped();
    call.result = std::move(result);
    call.finished.NotifyAll();
  }

  Network& network_;
  const std::string host_;
  Service* const service_;
  BufferPool* const pool_;
  TaskScope& scope_;
  End* other_ = nullptr;
  std::string peer_host_;
  uint64_t number_ = 0;
  std::deque<Message> inbox_;
  Condition changed_;
  std::map<uint64_t, PendingCall*> calls_;
  uint64_t last_call_ = 0;
};

class Network::Port final : public Transport {
 public:
  Port(Network& network, std::string host, BufferPool* pool)
      : network_(network), host_(std::move(host)), pool_(pool) {}

  Task<absl::StatusOr<std::shared_ptr<Connection>>> Connect(Address address,
                                                            Service* service) override {
    const bool running = co_await scope_.Sleep(network_.Latency());
    const auto found = network_.listeners_.find(address.ToString());
    if (!running || found == network_.listeners_.end() || network_.IsCut(host_, address.host)) {
      co_return absl::UnavailableError("cannot connect to " + address.ToString());
    }
    const std::shared_ptr<End> near = NewEnd(service);
    End::Join(near, found->second.port->NewEnd(found->second.service));
    co_return near;
  }

  absl::StatusOr<Address> Listen(const Address& address, Service& service) override {
    REDFS_CHECK(network_.listeners_.emplace(address.ToString(), Listener{this, &service}).second);
    return address;
  }

  Task<> Stop() override {
    std::erase_if(network_.listeners_, [this](const auto& at) { return at.second.port == this; });
    for (const auto& [number, end] : std::map(network_.ends_)) {
      if (&end->scope() == &scope_) end->Close();
    }
    co_await scope_.Stop();
  }

 private:
  std::shared_ptr<End> NewEnd(Service* service) {
    return std::make_shared<End>(network_, host_, service, pool_, scope_);
  }

  Network& network_;
  const std::string host_;
  BufferPool* const pool_;
  TaskScope scope_;
};

TransportOptions Network::OptionsFor(const std::string& host) {
  TransportOptions options{.key = key_};
  options.substitute = [this, host](const TransportOptions& /*options*/, BufferPool* pool) {
    return std::make_unique<Port>(*this, host, pool);
  };
  return options;
}

void Network::Cut(const std::string& host, const std::string& other) {
  cuts_.insert(std::minmax(host, other));
  for (const auto& [number, end] : std::map(ends_)) {
    if (IsCut(end->host(), end->peer())) end->Close();
  }
}

void Network::Mend(const std::string& host, const std::string& other) {
  cuts_.erase(std::minmax(host, other));
}

bool Network::IsCut(const std::string& host, const std::string& other) const {
  return cuts_.contains({"", host}) || cuts_.contains({"", other}) ||
         cuts_.contains(std::minmax(host, other));
}

// Now and then a message is much slower than those on other connections.
Duration Network::Latency() {
  return std::chrono::microseconds(dice_.Between(20, dice_.OneIn(20) ? 5000 : 200));
}

}  // namespace redfs::simulation
