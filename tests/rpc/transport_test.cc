#include "rpc/transport.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <fstream>

#include "base/metrics.h"
#include "base/sync.h"
#include "rpc/frame.h"
#include "rpc/secure_socket.h"
#include "rpc/tcp_connection.h"
#include "tests/support/support.h"

namespace redfs::testing {
namespace {

using std::chrono::milliseconds;

enum Method : MethodId { kEcho = 1, kFail, kHold, kCallBack };

class EchoService final : public Service {
 public:
  Task<absl::StatusOr<Reply>> Handle(Request request) override {
    ++handled;
    if (request.method == kFail) co_return ErrnoError(ENOTEMPTY, request.message);
    if (request.method == kCallBack) {
      CO_ASSIGN_OR_RETURN(request.message,
                          co_await request.connection->Call(kEcho, request.message, nullptr));
    }
    while (request.method == kHold && holding) co_await released.Wait();
    Reply reply{request.message, {request.payload}};
    co_return reply;
  }
  void OnClosed(Connection& /*connection*/) override { ++closed; }

  void Release() {
    holding = false;
    released.NotifyAll();
  }

  int handled = 0;
  int closed = 0;
  bool holding = true;
  Condition released;
};

Fd Dial(const Address& address) {
  Fd fd(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  const sockaddr_in target{AF_INET, htons(address.port), {htonl(INADDR_LOOPBACK)}};
  REQUIRE((connect(fd.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0 ||
           errno == EINPROGRESS));
  return fd;
}

struct Pair {
  Pair() {
    address = Must(server->Listen({"127.0.0.1", 0}, service));
    connection = Must(Await(client->Connect(address, &client_service)));
  }
  Pair(const Pair&) = delete;
  Pair& operator=(const Pair&) = delete;
  ~Pair() {
    service.Release();
    Await(client->Stop());
    Await(server->Stop());
  }

  // A socket that has proved the key, to send raw bytes through.
  std::unique_ptr<SecureSocket> RawSocket() const {
    auto socket = std::make_unique<SecureSocket>(Dial(address), "server");
    Must(Await(socket->Handshake(tls, SecureSocket::Role::kClient, true)));
    return socket;
  }

  Loop& loop = TestLoop();
  TransportOptions options{.key = ClusterKey::Generate(), .silence_limit = milliseconds(1200)};
  TlsContext tls{options.key};
  std::unique_ptr<BufferPool> pool = Must(BufferPool::Create(BufferPool::kMinBudgetBytes));
  EchoService service;
  EchoService client_service;
  std::unique_ptr<Transport> server = Transport::Tcp(options, pool.get());
  std::unique_ptr<Transport> client = Transport::Tcp(options, nullptr);
  Address address;
  std::shared_ptr<Connection> connection;
};

Task<absl::Status> Echo(Connection& connection, MethodId method, size_t size, uint64_t seed) {
  const std::string message = RandomBytes(seed % 700, seed);
  const Buffer payload = Buffer::CopyOf(RandomBytes(size, seed));
  std::string echoed(size + 10, '\0');
  Transfer transfer{{payload.Slice(0, size / 3), payload.From(size / 3)},
                    {std::span(echoed).first(size / 2), std::span(echoed).subspan(size / 2)}};
  CO_ASSIGN_OR_RETURN(const std::string reply,
                      co_await connection.Call(method, message, &transfer));
  echoed.resize(transfer.received_bytes);
  if (reply != message || echoed != payload.view()) co_return absl::DataLossError("wrong echo");
  co_return absl::OkStatus();
}

Task<absl::Status> StatusOf(Task<absl::StatusOr<std::string>> call) {
  const absl::StatusOr<std::string> reply = co_await call;
  co_return reply.status();
}

Task<> Keep(Task<absl::Status> task, std::optional<absl::Status>& result) {
  result = co_await task;
}

TEST_CASE_METHOD(Pair, "more payload than the server's budget comes back intact") {
  std::vector<Task<absl::Status>> calls;
  for (uint64_t i = 0; i < 300; ++i) {
    calls.push_back(Echo(*connection, kEcho, i % 12 == 0 ? kMaxPayloadBytes - i : i * i, i * 37));
  }
  Must(Await(AllOf(std::move(calls))));
  CHECK(service.handled == 300);
}

TEST_CASE_METHOD(Pair, "the calls of one turn share a batch") {
  const uint64_t before = Counter::ValueOf("rpc_batches_sent_total");
  std::vector<Task<absl::Status>> calls;
  for (uint64_t i = 0; i < 100; ++i) calls.push_back(Echo(*connection, kEcho, 0, i));
  Must(Await(AllOf(std::move(calls))));
  CHECK(Counter::ValueOf("rpc_batches_sent_total") - before == 2);
}

TEST_CASE_METHOD(Pair, "an error arrives with its code, text and errno") {
  const absl::Status status = Await(connection->Call(kFail, "rmdir", nullptr)).status();
  CHECK(status == ErrnoError(ENOTEMPTY, "rmdir"));
  CHECK(ErrnoOf(status) == ENOTEMPTY);
}

TEST_CASE_METHOD(Pair, "a server can call its client") {
  CHECK(Must(Await(connection->Call(kCallBack, "ping", nullptr))) == "ping");
  CHECK(client_service.handled == 1);
}

TEST_CASE_METHOD(Pair, "a host name is resolved") {
  const auto named = Must(Await(client->Connect({"localhost", address.port}, nullptr)));
  Must(Await(Echo(*named, kEcho, 10, 1)));
}

TEST_CASE_METHOD(Pair, "a wrong key is refused") {
  const auto stranger = Transport::Tcp({.key = ClusterKey::Generate()}, nullptr);
  const absl::Status status = Await(stranger->Connect(address, nullptr)).status();
  Await(stranger->Stop());
  CHECK(absl::IsUnauthenticated(status));
  CHECK(service.handled == 0);
}

TEST_CASE_METHOD(Pair, "a stopped server is unavailable") {
  Await(server->Stop());
  CHECK(absl::IsUnavailable(Await(Echo(*connection, kEcho, 1, 1))));
  CHECK(absl::IsUnavailable(Await(client->Connect(address, nullptr)).status()));
  CHECK(service.closed == 1);
}

TEST_CASE_METHOD(Pair, "a slow answer is waited for, beyond the silence limit") {
  std::optional<absl::Status> result;
  Spawn(Keep(Echo(*connection, kHold, 100, 1), result));
  Await(Sleep(2 * options.silence_limit));
  CHECK_FALSE(result.has_value());
  service.Release();
  AwaitCondition([&] { return result.has_value(); });
  CHECK(result == absl::OkStatus());
}

TEST_CASE_METHOD(Pair, "a call that hangs on a live peer is given up at the answer limit") {
  options.answer_limit = milliseconds(400);
  const auto impatient = Transport::Tcp(options, nullptr);
  const auto hanging = Must(Await(impatient->Connect(address, nullptr)));
  const absl::Status status = Await(Echo(*hanging, kHold, 0, 1));
  Await(impatient->Stop());
  CHECK(absl::IsUnavailable(status));
  CHECK(ErrnoOf(status) == ETIMEDOUT);
}

TEST_CASE_METHOD(Pair, "an abandoned call's late reply is dropped, and the connection lives on") {
  std::string destination(kMiB, 'x');
  Transfer transfer{{Buffer::CopyOf(RandomBytes(kMiB, 1))}, {destination}};
  std::optional<absl::Status> result;
  Spawn(Keep(StatusOf(connection->Call(kHold, "", &transfer)), result));
  AwaitCondition([&] { return service.handled == 1; });
  connection->Abandon(transfer);
  AwaitCondition([&] { return result.has_value(); });
  CHECK(absl::IsCancelled(*result));
  service.Release();
  Must(Await(Echo(*connection, kEcho, kMiB, 2)));
  CHECK(destination.find_first_not_of('x') == std::string::npos);
}

TEST_CASE_METHOD(Pair, "large payloads are lent to the kernel, and freed once they are read") {
  const uint64_t before = Counter::ValueOf("rpc_lent_bytes_total");
  Must(Await(Echo(*connection, kEcho, 3 * kMiB, 1)));
  CHECK(Counter::ValueOf("rpc_lent_bytes_total") - before == 6 * kMiB);
  AwaitCondition([&] { return pool->used_bytes() == 0; });
  CHECK_FALSE(connection->closed());
}

TEST_CASE_METHOD(Pair, "lent replies cannot keep out the requests that their receipts follow") {
  std::vector<Task<absl::Status>> calls;
  for (uint64_t i = 0; i < 40; ++i) calls.push_back(Echo(*connection, kEcho, 3 * kMiB, i));
  Must(Await(AllOf(std::move(calls))));
  CHECK(service.handled == 40);
}

TEST_CASE_METHOD(Pair, "a connection stops reading at its limit of requests") {
  std::vector<Task<absl::Status>> calls;
  for (size_t i = 0; i < kMaxRequestsInProgress + 50; ++i) {
    calls.push_back(Echo(*connection, kHold, 0, 1));
  }
  std::optional<absl::Status> result;
  Spawn(Keep(AllOf(std::move(calls)), result));
  AwaitCondition([&] { return service.handled >= static_cast<int>(kMaxRequestsInProgress); });
  CHECK(service.handled == kMaxRequestsInProgress);
  service.Release();
  AwaitCondition([&] { return result.has_value(); });
  CHECK(result == absl::OkStatus());
}

TEST_CASE_METHOD(Pair, "an oversized call is refused before it is sent") {
  CHECK(absl::IsInvalidArgument(Await(Echo(*connection, kEcho, kMaxPayloadBytes + 1, 1))));
  Must(Await(Echo(*connection, kEcho, 1, 1)));
}

TEST_CASE_METHOD(Pair, "a peer that breaks the framing, or stalls in a frame, is disconnected") {
  struct Prefix {
    BatchHeader batch{.control_bytes = kPrefixBytes, .frames = 1};
    FrameHeader frame{.call = 1, .method = kEcho, .kind = FrameKind::kRequest};
    std::array<char, kPrefixBytes - sizeof(BatchHeader) - sizeof(FrameHeader)> padding{};
  } prefix;
  SECTION("huge batch") { prefix.batch.control_bytes = UINT32_MAX; }
  SECTION("tiny batch") { prefix.batch.control_bytes = 1; }
  SECTION("message past the batch") { prefix.frame.message_bytes = kPrefixBytes; }
  SECTION("huge payload") { prefix.frame.payload_bytes = kMaxPayloadBytes + 1; }
  SECTION("reply to nothing") { prefix.frame.kind = FrameKind::kReply; }
  SECTION("payload that never comes") { prefix.frame.payload_bytes = 100; }
  const auto socket = RawSocket();
  iovec piece{&prefix, sizeof prefix};
  REQUIRE(Must(socket->Send({&piece, 1})) == sizeof prefix);
  AwaitCondition([&] { return service.closed == 1; });
  CHECK(service.handled == 0);
  CHECK(pool->used_bytes() == 0);
}

// A pair of Unix sockets is not loopback, so it stands for a link between hosts.
TEST_CASE_METHOD(Pair, "a link between hosts stays encrypted unless both ends say otherwise") {
  const bool client_encrypts = GENERATE(false, true);
  const bool server_encrypts = GENERATE(false, true);
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  const auto near = std::make_shared<SecureSocket>(Fd(ends[0]), "server");
  const auto far = std::make_shared<SecureSocket>(Fd(ends[1]), "client");
  std::vector<Task<absl::Status>> tasks;
  tasks.push_back(near->Handshake(tls, SecureSocket::Role::kClient, client_encrypts));
  tasks.push_back(far->Handshake(tls, SecureSocket::Role::kServer, server_encrypts));
  Must(Await(AllOf(std::exchange(tasks, {}))));

  std::string secret = "the name of a file";
  iovec piece{secret.data(), secret.size()};
  REQUIRE(Must(near->Send({&piece, 1})) == secret.size());
  std::string on_wire(256, '\0');
  REQUIRE(recv(ends[1], on_wire.data(), on_wire.size(), MSG_PEEK) > 0);
  CHECK((on_wire.find(secret) == std::string::npos) == (client_encrypts || server_encrypts));
  REQUIRE(Must(far->Receive({&piece, 1})) == secret.size());

  TaskScope scope;
  const auto caller = std::make_shared<TcpConnection>(near, nullptr, nullptr, options, scope);
  const auto callee = std::make_shared<TcpConnection>(far, &service, pool.get(), options, scope);
  scope.Spawn(caller->Run());
  scope.Spawn(callee->Run());
  for (uint64_t i = 0; i < 40; ++i) tasks.push_back(Echo(*caller, kEcho, i * i * 1024, i));
  const absl::Status status = Await(AllOf(std::move(tasks)));
  caller->Close();
  Await(scope.Join());
  Must(status);
}

TEST_CASE_METHOD(Pair, "a stranger who sends nothing is dropped") {
  const Fd silent = Dial(address);
  AwaitCondition([&] {
    char byte = 0;
    return recv(silent.get(), &byte, 1, 0) == 0;
  });
  CHECK(service.closed == 0);
}

TEST_CASE("addresses are parsed") {
  CHECK(Must(Address::Parse("node-1:7000")) == Address{"node-1", 7000});
  CHECK(Must(Address::Parse("[::1]:1")).ToString() == "[::1]:1");
  for (const char* bad : {"", "host", ":1", "host:", "host:65536", "host:-1", "::1:2", "a b:1"}) {
    CHECK_FALSE(Address::Parse(bad).ok());
  }
}

TEST_CASE("a key is saved once and loaded as editors leave it") {
  const TempDirectory directory;
  const std::string path = directory.path() + "/key";
  const ClusterKey key = ClusterKey::Generate();
  Must(key.Save(path));
  CHECK(ErrnoOf(ClusterKey::Generate().Save(path)) == EEXIST);
  std::ofstream(path, std::ios::app) << "\r\n \r\n";
  CHECK(Must(ClusterKey::Load(path)).bytes == key.bytes);
  std::ofstream(path) << "not a key";
  CHECK(absl::IsInvalidArgument(ClusterKey::Load(path).status()));
}

}  // namespace
}  // namespace redfs::testing
