#include "tests/fuzz/harness.h"

#include <filesystem>

#include "base/random.h"

namespace redfs::fuzz {
namespace {

constexpr Duration kPatience = std::chrono::milliseconds(30);
constexpr MethodId kMethodLimit = 512;

// Answers every call with an empty message.
class AgreeablePeer final : public Connection {
 public:
  explicit AgreeablePeer(std::string& last_call) : last_call_(last_call) {}

  Task<absl::StatusOr<std::string>> Call(MethodId /*method*/, std::string message,
                                         Transfer* /*transfer*/) override {
    last_call_ = std::move(message);
    co_await Yield();
    if (closed_) co_return absl::UnavailableError("the fuzzer hung up");
    co_return std::string();
  }
  void Abandon(Transfer& /*transfer*/) override {}
  void Close() override { closed_ = true; }
  bool closed() const override { return closed_; }
  const std::string& peer() const override { return name_; }

 private:
  std::string& last_call_;
  std::string name_ = "fuzzer";
  bool closed_ = false;
};

struct Pending {
  std::optional<absl::StatusOr<Reply>> reply;
  Condition answered;
};

Task<> Serve(Service& service, Request request, std::shared_ptr<Pending> pending) {
  Task<absl::StatusOr<Reply>> task = service.Handle(std::move(request));
  pending->reply = co_await task;
  pending->answered.NotifyAll();
}

}  // namespace

class Harness::NoNetwork final : public Transport {
 public:
  explicit NoNetwork(Harness& harness) : harness_(harness) {}

  Task<absl::StatusOr<std::shared_ptr<Connection>>> Connect(Address address,
                                                            Service* service) override {
    co_await Yield();
    if (address != kMetaAddress || service == nullptr)
      co_return absl::UnavailableError("no network");
    harness_.behind_heartbeats = service;
    serves_ = true;
    co_return std::shared_ptr<Connection>(std::make_shared<AgreeablePeer>(harness_.last_call));
  }

  absl::StatusOr<Address> Listen(const Address& address, Service& service) override {
    harness_.listener = &service;
    serves_ = true;
    return address;
  }

  Task<> Stop() override {
    if (!serves_) co_return;
    harness_.HangUp();
    co_await harness_.requests_.Join();
  }

 private:
  Harness& harness_;
  bool serves_ = false;
};

Loop& FuzzLoop() {
  static Loop* const loop = Loop::Create().value().release();
  return *loop;
}

Harness::Harness()
    : directory_(std::filesystem::temp_directory_path() / fmt::format("fuzz-{:x}", RandomId())) {
  std::filesystem::create_directory(directory_);
}

Harness::~Harness() {
  std::error_code ignored;
  std::filesystem::remove_all(directory_, ignored);
}

TransportOptions Harness::transport() {
  return {.substitute = [this](const TransportOptions& /*options*/, BufferPool* /*pool*/) {
    return std::make_unique<NoNetwork>(*this);
  }};
}

Task<std::optional<absl::StatusOr<Reply>>> Harness::Send(Service& service, MethodId method,
                                                         std::string message, Buffer payload) {
  if (connection_ && connection_->closed()) HangUp();
  if (!connection_) connection_ = std::make_shared<AgreeablePeer>(last_call);
  const auto pending = std::make_shared<Pending>();
  requests_.Spawn(
      Serve(service, {method, std::move(message), std::move(payload), connection_}, pending));
  if (!pending->reply) co_await pending->answered.WaitFor(kPatience);
  co_return pending->reply;
}

void Harness::HangUp() {
  if (const std::shared_ptr<Connection> connection = std::exchange(connection_, nullptr)) {
    connection->Close();
    listener->OnClosed(*connection);
  }
}

Task<std::vector<MethodId>> Harness::FindMethods(Service& service) {
  std::vector<MethodId> methods;
  for (MethodId method = 0; method < kMethodLimit; ++method) {
    const auto reply = co_await Send(service, method, "");
    if (!reply || !absl::IsUnimplemented(reply->status())) methods.push_back(method);
  }
  REDFS_CHECK(!methods.empty());
  co_return methods;
}

}  // namespace redfs::fuzz
