#include "meta_client/standby_calls.h"

#include "base/random.h"

namespace redfs::meta_client {
namespace {

constexpr Duration kAnswerLimit = std::chrono::seconds(1);
constexpr Duration kRestAfterFailure = std::chrono::seconds(30);

}  // namespace

StandbyCalls::StandbyCalls(Transport& transport, const std::vector<Address>& servers)
    : transport_(transport) {
  if (servers.size() > 1) picked_ = servers[RandomId() % servers.size()];
}

Task<std::optional<std::string>> StandbyCalls::Ask(const Address& active, MethodId method,
                                                   std::string message) {
  if (!picked_ || *picked_ == active || Clock::now() < next_attempt_) co_return std::nullopt;
  if (connection_ == nullptr) {
    if (tasks_.size() == 0) tasks_.Spawn(Connect());
    co_return std::nullopt;
  }
  const std::shared_ptr<Connection> connection = connection_;
  Timer patience;
  patience.Set(kAnswerLimit, [&connection] { connection->Close(); });
  auto reply = co_await connection->Call(method, std::move(message), nullptr);
  if (reply.ok()) co_return *std::move(reply);
  if (absl::IsUnavailable(reply.status()) && connection == connection_) {
    std::exchange(connection_, nullptr)->Close();
    next_attempt_ = Clock::now() + kRestAfterFailure;
  }
  co_return std::nullopt;
}

Task<> StandbyCalls::Connect() {
  auto connected = co_await transport_.Connect(*picked_, nullptr);
  if (connected.ok()) {
    connection_ = *std::move(connected);
  } else {
    next_attempt_ = Clock::now() + kRestAfterFailure;
  }
}

}  // namespace redfs::meta_client
