#include "tests/rpc/rig.h"

#include <arpa/inet.h>
#include <sys/socket.h>

#include <cstdlib>

namespace redfs::testing {
namespace {

Task<> Keep(Task<absl::Status> task, std::optional<absl::Status>& result) {
  result = co_await task;
}

}  // namespace

Task<absl::StatusOr<Reply>> EchoService::Handle(Request request) {
  ++handled;
  payload_sizes.push_back(request.payload.size());
  if (request.method == kFail) co_return ErrnoError(ENOTEMPTY, request.message);
  if (request.method == kCallBack) {
    CO_ASSIGN_OR_RETURN(request.message,
                        co_await request.connection->Call(kEcho, request.message, nullptr));
  }
  while (request.method == kHold && holding) co_await released.Wait();
  Reply reply{request.message, {request.payload}};
  co_return reply;
}

void EchoService::Release() {
  holding = false;
  released.NotifyAll();
}

TransportOptions TestOptions() {
  TransportOptions options{.key = ClusterKey::Generate()};
  if (const char* host = std::getenv("REDFS_RDMA_HOST")) {
    options.kind = TransportKind::kRdma;
    options.rdma_hosts = {host};
    options.silence_limit = std::chrono::seconds(6);  // Emulation is slow.
  } else {
    options.silence_limit = std::chrono::milliseconds(1200);
  }
  return options;
}

Pair::Pair() {
  address = Must(server->Listen({"127.0.0.1", 0}, service));
  connection = Must(Await(client->Connect(address, &client_service)));
}

Pair::~Pair() {
  service.Release();
  Await(client->Stop());
  Await(server->Stop());
}

SocketPair SocketPair::Greet(const TlsContext& tls, bool client_encrypts, bool server_encrypts) {
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  SocketPair pair{std::make_shared<SecureSocket>(Fd(ends[0]), "server"),
                  std::make_shared<SecureSocket>(Fd(ends[1]), "client"), ends[1]};
  std::vector<Task<absl::Status>> tasks;
  tasks.push_back(pair.near->Handshake(tls, SecureSocket::Role::kClient, client_encrypts));
  tasks.push_back(pair.far->Handshake(tls, SecureSocket::Role::kServer, server_encrypts));
  Must(Await(AllOf(std::move(tasks))));
  return pair;
}

Fd Dial(const Address& address) {
  Fd fd(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  const sockaddr_in target{AF_INET, htons(address.port), {htonl(INADDR_LOOPBACK)}};
  REQUIRE((connect(fd.get(), reinterpret_cast<const sockaddr*>(&target), sizeof target) == 0 ||
           errno == EINPROGRESS));
  return fd;
}

Buffer SomeBytes(size_t size, uint64_t seed) {
  static const Buffer kAll = Buffer::CopyOf(RandomBytes(kMaxPayloadBytes + (64 * kKiB), 1));
  return kAll.Slice(seed % (kAll.size() - size), size);
}

Task<absl::Status> Echo(Connection& connection, MethodId method, size_t size, uint64_t seed) {
  const std::string message(SomeBytes(seed % 700, seed).view());
  const Buffer payload = SomeBytes(size, seed);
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

Started::Started(Task<absl::Status> task) { Spawn(Keep(std::move(task), result_)); }

absl::Status Started::Wait() {
  AwaitCondition([this] { return ended(); });
  return *result_;
}

}  // namespace redfs::testing
