#include <netinet/in.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <thread>

#include "rpc/frame.h"
#include "rpc/tcp_connection.h"
#include "tests/rpc/rig.h"

namespace redfs::testing {
namespace {

// A socket that has proved the key, to send raw bytes through.
std::unique_ptr<SecureSocket> RawSocket(const Pair& pair) {
  auto socket = std::make_unique<SecureSocket>(Dial(pair.address), "server");
  Must(Await(socket->Handshake(pair.tls, SecureSocket::Role::kClient, true)));
  return socket;
}

TEST_CASE_METHOD(Pair, "a server waits a moment for a port that is taken, and no longer") {
  CHECK(ErrnoOf(client->Listen(address, service).status()) == EADDRINUSE);

  Fd holder(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in taken{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof taken;
  REQUIRE(bind(holder.get(), reinterpret_cast<sockaddr*>(&taken), size) == 0);
  REQUIRE(getsockname(holder.get(), reinterpret_cast<sockaddr*>(&taken), &size) == 0);
  const std::jthread dying([&holder] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    holder = Fd();
  });
  Must(client->Listen({"127.0.0.1", ntohs(taken.sin_port)}, service));
}

TEST_CASE_METHOD(Pair, "the calls of one turn share a batch") {
  const Growth growth("rpc_batches_sent_total");
  std::vector<Task<absl::Status>> calls;
  for (uint64_t i = 0; i < 100; ++i) calls.push_back(Echo(*connection, kEcho, 0, i));
  Must(Await(AllOf(std::move(calls))));
  CHECK(growth() == 2);
}

TEST_CASE_METHOD(Pair, "large payloads are lent to the kernel, and freed once they are read") {
  const Growth growth("rpc_lent_bytes_total");
  Must(Await(Echo(*connection, kEcho, 3 * kMiB, 1)));
  CHECK(growth() == 6 * kMiB);
  AwaitCondition([&] { return pool->used_bytes() == 0; });
  CHECK_FALSE(connection->closed());
}

TEST_CASE_METHOD(Pair, "lent replies cannot keep out the requests that their receipts follow") {
  std::vector<Task<absl::Status>> calls;
  for (uint64_t i = 0; i < 40; ++i) calls.push_back(Echo(*connection, kEcho, 3 * kMiB, i));
  Must(Await(AllOf(std::move(calls))));
  CHECK(service.handled == 40);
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
  const auto socket = RawSocket(*this);
  iovec piece{&prefix, sizeof prefix};
  REQUIRE(Must(socket->Send({&piece, 1})) == sizeof prefix);
  AwaitCondition([&] { return service.closed == 1; });
  CHECK(service.handled == 0);
  CHECK(pool->used_bytes() == 0);
}

TEST_CASE_METHOD(Pair, "a link between hosts stays encrypted unless both ends say otherwise") {
  const bool client_encrypts = GENERATE(false, true);
  const bool server_encrypts = GENERATE(false, true);
  const auto [near, far, far_fd] = SocketPair::Greet(tls, client_encrypts, server_encrypts);

  std::string secret = "the name of a file";
  iovec piece{secret.data(), secret.size()};
  REQUIRE(Must(near->Send({&piece, 1})) == secret.size());
  std::string on_wire(256, '\0');
  REQUIRE(recv(far_fd, on_wire.data(), on_wire.size(), MSG_PEEK) > 0);
  CHECK((on_wire.find(secret) == std::string::npos) == (client_encrypts || server_encrypts));
  REQUIRE(Must(far->Receive({&piece, 1})) == secret.size());

  TaskScope scope;
  const auto caller = std::make_shared<TcpConnection>(near, nullptr, nullptr, options, scope);
  const auto callee = std::make_shared<TcpConnection>(far, &service, pool.get(), options, scope);
  scope.Spawn(caller->Run());
  scope.Spawn(callee->Run());
  std::vector<Task<absl::Status>> tasks;
  for (uint64_t i = 0; i < 40; ++i) tasks.push_back(Echo(*caller, kEcho, i * i * 1024, i));
  const absl::Status status = Await(AllOf(std::move(tasks)));
  caller->Close();
  Await(scope.Join());
  Must(status);
}

TEST_CASE_METHOD(Pair, "a peer that trickles a frame is disconnected") {
  options.silence_limit = std::chrono::milliseconds(120);
  const SocketPair sockets = SocketPair::Greet(tls, false, false);
  TaskScope scope;
  const auto callee =
      std::make_shared<TcpConnection>(sockets.far, &service, pool.get(), options, scope);
  scope.Spawn(callee->Run());
  std::string batch(BytesOf(BatchHeader{.control_bytes = kMaxControlBytes, .frames = 1}));
  batch.resize(kPrefixBytes);
  iovec piece{batch.data(), batch.size()};
  AwaitCondition([&] {
    const bool refused = !sockets.near->Send({&piece, 1}).ok();
    piece.iov_len = 1;
    return refused;
  });
  Await(scope.Join());
  CHECK(service.closed == 1);
}

TEST_CASE_METHOD(Pair, "a peer of another protocol version is refused, with both versions named") {
  std::array<int, 2> ends{};
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
  SecureSocket ours{Fd(ends[0]), "server"};
  const Fd their_end(ends[1]);
  const std::unique_ptr<SSL, decltype(&SSL_free)> theirs(SSL_new(tls.get()), SSL_free);
  SSL_set_fd(theirs.get(), their_end.get());
  SSL_set_accept_state(theirs.get());
  Started handshake(ours.Handshake(tls, SecureSocket::Role::kClient, true));
  const std::array<uint32_t, 2> hello = {kProtocolVersion + 1, 0};
  AwaitCondition([&] { return SSL_write(theirs.get(), hello.data(), sizeof hello) > 0; });
  const absl::Status status = handshake.Wait();
  CHECK(absl::IsFailedPrecondition(status));
  CHECK_THAT(status.ToString(),
             Catch::Contains(fmt::format("version {} and this program version {}", hello[0],
                                         kProtocolVersion)));
}

TEST_CASE_METHOD(Pair, "a stranger who sends nothing is dropped") {
  const Fd silent = Dial(address);
  AwaitCondition([&] {
    char byte = 0;
    return recv(silent.get(), &byte, 1, 0) == 0;
  });
  CHECK(service.closed == 0);
}

}  // namespace
}  // namespace redfs::testing
