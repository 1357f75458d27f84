#include "cli/metrics_endpoint.h"

#include <civetweb.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <mutex>

#include "absl/strings/ascii.h"
#include "base/check.h"
#include "base/metrics.h"
#include "base/sync.h"
#include "cli/hosts.h"
#include "cli/metrics_text.h"
#include "cli/values.h"

namespace redfs {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr Duration kCheckupLifetime = std::chrono::seconds(1);
constexpr Duration kCheckupLimit = std::chrono::seconds(5);

// How `redfs stats` finds a mount's endpoint.
Gauge metrics_port("metrics_port");

}  // namespace

// Carries the HTTP threads' questions to the loop.
class MetricsEndpoint::Examiner : public std::enable_shared_from_this<Examiner> {
 public:
  Examiner(std::string role, Examine examine)
      : role_(std::move(role)), examine_(std::move(examine)) {}

  const std::string& role() const { return role_; }

  // Blocks, so it is for any thread but the loop's.
  Checkup Ask() {
    std::unique_lock lock(mutex_);
    if (loop_ == nullptr) return {absl::UnavailableError("it is stopping")};
    if (!examining_ && Clock::now() >= examined_at_ + kCheckupLifetime) {
      examining_ = true;
      overdue_at_ = Clock::now() + kCheckupLimit;
      loop_->Post([self = shared_from_this()] {
        if (!self->tasks_.stopping()) self->tasks_.Spawn(self->Run());
      });
    }
    if (examined_.wait_until(lock, overdue_at_, [this] { return !examining_; })) return latest_;
    return {absl::DeadlineExceededError("it has stalled")};
  }

  Task<> Stop() {
    {
      const std::lock_guard lock(mutex_);
      loop_ = nullptr;
    }
    co_await tasks_.Stop();
  }

 private:
  Task<> Run() {
    Checkup checkup = co_await examine_();
    const std::lock_guard lock(mutex_);
    latest_ = std::move(checkup);
    examining_ = false;
    examined_at_ = Clock::now();
    examined_.notify_all();
  }

  const std::string role_;
  const Examine examine_;
  TaskScope tasks_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable examined_;
  Loop* loop_ = &Loop::Current();  // Null once stopped.
  bool examining_ = false;
  Instant overdue_at_;
  Instant examined_at_;
  Checkup latest_;
};

namespace {

using SharedExaminer = std::shared_ptr<MetricsEndpoint::Examiner>;

int Respond(mg_connection* connection, int code, const std::string& body) {
  const std::string head = fmt::format(
      "HTTP/1.1 {} {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nConnection: close\r\n\r\n",
      code, mg_get_response_code_text(connection, code), body.size());
  const bool head_only =
      std::string_view(mg_get_request_info(connection)->request_method) == "HEAD";
  const std::string response = head_only ? head : head + body;
  mg_write(connection, response.data(), response.size());
  return code;
}

// Takes every request, so that none reaches the library's own handling of files and scripts.
int Answer(mg_connection* connection) {
  const mg_request_info& request = *mg_get_request_info(connection);
  MetricsEndpoint::Examiner& examiner = **static_cast<SharedExaminer*>(request.user_data);
  const std::string_view method = request.request_method;
  const std::string_view path = request.local_uri != nullptr ? request.local_uri : "";
  if (method != "GET" && method != "HEAD") return Respond(connection, 405, "Use GET.\n");
  if (path == "/metrics") {
    return Respond(connection, 200, MetricsText(examiner.role(), examiner.Ask()));
  }
  if (path != "/health") return Respond(connection, 404, "There are /metrics and /health.\n");
  const absl::Status health = examiner.Ask().health;
  return Respond(connection, health.ok() ? 200 : 503, fmt::format("{}\n", health));
}

}  // namespace

MetricsAddress DefaultMetricsAddress() { return Address{kLoopback, 0}; }

absl::StatusOr<MetricsAddress> ParseMetricsAddress(const std::string& text) {
  const std::string word = NormalizeName(text);
  if (word == "off" || word == "false") return MetricsAddress();
  const bool only_port = std::ranges::all_of(word, absl::ascii_isdigit);
  const absl::StatusOr<Address> address =
      Address::Parse(only_port ? fmt::format("{}:{}", kLoopback, word) : Trimmed(text));
  if (!address.ok()) return BadInput("'{}' is not PORT, HOST:PORT, [IPV6]:PORT or off", text);
  return MetricsAddress(*address);
}

absl::StatusOr<std::unique_ptr<MetricsEndpoint>> MetricsEndpoint::Start(const Address& address,
                                                                        std::string role,
                                                                        Examine examine) {
  const std::string context = "cannot serve metrics on " + address.ToString();
  const absl::StatusOr<Address> numeric = TryToListen(address);  // The library gives no reasons.
  RETURN_IF_ERROR(Annotate(numeric.status(), context));
  // A plus sign has the IPv6 wildcard take IPv4 too.
  const std::string ports =
      numeric->host == "::" ? fmt::format("+{}", numeric->port) : numeric->ToString();
  // A request must arrive whole within the time limit, and within the library's 16 KiB.
  std::array<const char*, 7> options = {"listening_ports",    ports.c_str(), "num_threads", "2",
                                        "request_timeout_ms", "2000",        nullptr};

  // Stopping the library's threads takes seconds, so they and their share of the examiner last
  // until the process exits.
  static auto* const examiner = new SharedExaminer;
  REDFS_CHECK(*examiner == nullptr);
  *examiner = std::make_shared<Examiner>(std::move(role), std::move(examine));
  mg_init_library(MG_FEATURES_DEFAULT);
  const mg_callbacks callbacks = {.begin_request = Answer};
  const mg_context* server = mg_start(&callbacks, examiner, options.data());
  mg_server_port bound = {};
  if (server == nullptr || mg_get_server_ports(server, 1, &bound) != 1) {
    return absl::UnknownError(context);
  }
  metrics_port.Set(bound.port);
  const Address served = {address.host, static_cast<uint16_t>(bound.port)};
  return std::unique_ptr<MetricsEndpoint>(new MetricsEndpoint(served, *examiner));
}

MetricsEndpoint::MetricsEndpoint(Address address, std::shared_ptr<Examiner> examiner)
    : address_(std::move(address)), examiner_(std::move(examiner)) {}

MetricsEndpoint::~MetricsEndpoint() = default;

Task<> MetricsEndpoint::Stop() { return examiner_->Stop(); }

}  // namespace redfs
