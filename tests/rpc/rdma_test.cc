// These need $REDFS_RDMA_HOST, and run only if their tag is named: rpc_test '[any],[rdma]'.
#include <arpa/inet.h>

#include "base/metrics.h"
#include "rpc/rdma_connection.h"
#include "rpc/rdma_handshake.h"
#include "tests/rpc/rig.h"

namespace redfs::testing {
namespace {

int64_t QueuePairs() { return Gauge::Snapshot().at("rdma_queue_pairs"); }

std::vector<IpEndpoint> Hosts(const TransportOptions& options) {
  IpEndpoint host;
  host.v4 = {AF_INET, 0, {inet_addr(options.rdma_hosts.at(0).c_str())}};
  return {host};
}

Task<absl::Status> Into(Task<RdmaHandshake::Result> handshake,
                        std::unique_ptr<RdmaStream>& stream) {
  CO_ASSIGN_OR_RETURN(stream, co_await handshake);
  co_return absl::OkStatus();
}

Task<absl::Status> EchoInPlace(Connection& connection, Buffer memory, uint64_t seed) {
  const size_t half = memory.size() / 2;
  std::ranges::copy(SomeBytes(half, seed).view(), memory.data());
  Transfer transfer{{memory.Slice(0, half)}, {memory.span().last(half)}};
  CO_RETURN_IF_ERROR((co_await connection.Call(kEcho, "", &transfer)).status());
  if (memory.From(half).view() == SomeBytes(half, seed).view()) co_return absl::OkStatus();
  co_return absl::DataLossError("wrong echo");
}

TEST_CASE_METHOD(Pair, "a pool's bytes move with no copy and no registration", "[.rdma]") {
  const Growth pulled("rdma_pulled_bytes_total");
  const Growth pushed("rdma_pushed_bytes_total");
  const Growth copied("rdma_copied_bytes_total");
  const Growth registered("rdma_region_registrations_total");
  Must(Await(EchoInPlace(*connection, Await(pool->Acquire(2 * kMiB, MemoryLevel::kRequest)), 1)));
  CHECK(pulled() == kMiB);
  CHECK(pushed() == kMiB);
  CHECK(copied() == 0);

  Must(Await(Echo(*connection, kEcho, 1000, 1)));
  CHECK(copied() == 2000);
  CHECK(registered() == 0);
}

TEST_CASE_METHOD(Pair, "work is posted in batches, and little of it is signalled", "[.rdma]") {
  const Growth requests("rdma_work_requests_total");
  const Growth posts("rdma_posts_total");
  const Growth completions("rdma_send_completions_total");
  const Buffer memory = Await(pool->Acquire(200 * kPageBytes, MemoryLevel::kRequest));
  std::vector<Transfer> transfers(200);
  std::vector<Task<absl::Status>> calls;
  for (size_t i = 0; i < transfers.size(); ++i) {
    transfers[i].receive = {memory.span().subspan(i * kPageBytes, kPageBytes)};
    calls.push_back(StatusOf(connection->Call(kEcho, "", &transfers[i])));
  }
  Must(Await(AllOf(std::move(calls))));
  CHECK(requests() >= 400);
  CHECK(posts() <= 40);
  CHECK(completions() <= 60);
}

TEST_CASE_METHOD(Pair, "deep queues on many connections all complete", "[.rdma]") {
  const Growth credit_waits("rdma_credit_waits_total");
  const Growth failures("rdma_failed_completions_total");
  std::vector<std::shared_ptr<Connection>> connections = {connection};
  while (connections.size() < 64) {
    connections.push_back(Must(Await(client->Connect(address, nullptr))));
  }
  CHECK(QueuePairs() == 128);
  const Buffer memory = Await(pool->Acquire(8 * kMiB, MemoryLevel::kReserve));
  std::vector<Task<absl::Status>> calls;
  for (size_t i = 0; i < 4000; ++i) {
    // Half go to one connection: more than its windows, its credits or its queues hold.
    Connection& chosen = *connections[i % 2 == 0 ? 0 : i / 2 % connections.size()];
    calls.push_back(EchoInPlace(chosen, memory.Slice(i * 2 * kKiB, 2 * kKiB), i));
  }
  for (size_t i = 0; i < 500; ++i) calls.push_back(Echo(*connections[1], kEcho, 0, 699));
  Must(Await(AllOf(std::move(calls))));
  CHECK(credit_waits() > 0);
  CHECK(failures() == 0);
}

TEST_CASE_METHOD(Pair, "an idle connection gives up its queue pair until it is used", "[.rdma]") {
  connection->Close();
  options.idle_limit = std::chrono::milliseconds(200);
  const auto thrifty = Transport::Create(options, nullptr);
  const auto lazy = Must(Await(thrifty->Connect(address, nullptr)));
  for (int round = 0; round < 3; ++round) {
    const Growth sleeps("rdma_sleeps_total");
    Must(Await(Echo(*lazy, kEcho, 100, round)));
    AwaitCondition([] { return QueuePairs() == 0; });
    CHECK(sleeps() > 0);
    CHECK_FALSE(lazy->closed());
  }
  Await(thrifty->Stop());
  CHECK(absl::IsUnavailable(Await(Echo(*lazy, kEcho, 100, 1))));
}

TEST_CASE_METHOD(Pair, "TCP is used if either end does not want RDMA", "[.rdma]") {
  const Growth pulled("rdma_pulled_bytes_total");
  const Growth spliced("rpc_lent_bytes_total");
  const auto plain = Transport::Tcp(options, pool.get());
  const Address plain_address = Must(plain->Listen({"127.0.0.1", 0}, service));
  Must(Await(Echo(*Must(Await(plain->Connect(address, nullptr))), kEcho, kMiB, 1)));
  Must(Await(Echo(*Must(Await(client->Connect(plain_address, nullptr))), kEcho, kMiB, 1)));
  Await(plain->Stop());
  CHECK(pulled() == 0);
  CHECK(spliced() == 0);  // The pool is pinned.
}

TEST_CASE_METHOD(Pair, "a queue pair needs the tickets of its TLS session", "[.rdma]") {
  const SocketPair to_server = SocketPair::Greet(tls, true, true);
  const SocketPair to_client = SocketPair::Greet(tls, true, true);
  RdmaHandshake accepting(*to_server.far, options.silence_limit);
  RdmaHandshake connecting(*to_client.near, options.silence_limit);
  const std::vector<IpEndpoint> hosts = Hosts(options);
  std::unique_ptr<RdmaStream> server_end;
  std::unique_ptr<RdmaStream> client_end;
  Started accepted(Into(accepting.Accept(hosts), server_end));
  RdmaOffer offer;
  Must(Await(to_server.near->ReceiveSecret({reinterpret_cast<char*>(&offer), sizeof offer})));
  const bool client_is_stranger = GENERATE(true, false);
  (client_is_stranger ? offer.client_ticket : offer.server_ticket).back() ^= 1;
  Must(Await(to_client.far->SendSecret(BytesOf(offer))));

  const absl::Status status = Await(Into(connecting.Connect(), client_end));
  CHECK_THAT(status.ToString(), Catch::Contains(client_is_stranger ? "REJECTED" : "stranger"));
  accepting.Interrupt();
  const absl::Status outcome = accepted.Wait();
  if (client_is_stranger) CHECK_FALSE(outcome.ok());
}

// A real caller, whose peer is a bare queue pair that the test works by hand. The caller has lent
// the second of four pages as a payload, and the third for the reply.
struct Lender : Pair {
  Lender() {
    RdmaHandshake accepting(*sockets.far, options.silence_limit);
    RdmaHandshake connecting(*sockets.near, options.silence_limit);
    const std::vector<IpEndpoint> hosts = Hosts(options);
    std::unique_ptr<RdmaStream> stream;
    Started accepted(Into(accepting.Accept(hosts), peer));
    Must(Await(Into(connecting.Connect(), stream)));
    Must(accepted.Wait());
    options.silence_limit = std::chrono::seconds(3);
    caller =
        RdmaConnection::Start(sockets.near, std::move(stream), nullptr, nullptr, options, scope);
    scope.Spawn(caller->Run());

    std::ranges::fill(memory.span(), 'x');
    std::ranges::fill(peer_memory.span(), 'p');
    transfer = {{memory.Slice(kPageBytes, kPageBytes)},
                {memory.span().subspan(2 * kPageBytes, kPageBytes)}};
    call.emplace(StatusOf(caller->Call(kEcho, "", &transfer)));
    std::string bytes;
    constexpr size_t kFrameBytes = sizeof(RdmaFrameHeader) + (2 * sizeof(RdmaSegment));
    AwaitCondition([&] {
      Must(Poll());
      peer->Read(bytes, kFrameBytes);
      return bytes.size() == kFrameBytes;
    });
    std::string_view rest = bytes;
    request = TakeStruct<RdmaFrameHeader>(rest).frame;
    source = TakeStruct<RdmaSegment>(rest);
    destination = TakeStruct<RdmaSegment>(rest);
  }
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  ~Lender() {
    caller->Close();
    Await(scope.Join());
  }

  absl::Status Poll() {
    std::vector<RdmaQueuePair::Received> received;
    std::vector<std::function<void()>> done;
    RETURN_IF_ERROR(peer->queue_pair().Poll(received, done).status());
    for (const RdmaQueuePair::Received& message : received) REQUIRE(peer->Accept(message));
    return absl::OkStatus();
  }

  void Post(decltype(&RdmaQueuePair::Write) how, RdmaSegment segment) {
    RdmaQueuePair& pair = peer->queue_pair();
    (pair.*how)(peer_memory.data(), *pair.nic().RegistrationOf(peer_memory.span()), segment);
    pair.Then([] {}, /*urgent=*/true);
    Must(pair.Flush());
  }

  absl::Status Access(decltype(&RdmaQueuePair::Write) how, RdmaSegment segment) {
    Post(how, segment);
    absl::Status status;
    AwaitCondition([&] {
      status.Update(Poll());
      return !status.ok() || !peer->queue_pair().busy();
    });
    return status;
  }

  void Send(const RdmaFrameHeader& header) {
    peer->Write(BytesOf(header));
    Must(peer->Flush());
  }

  bool untouched() const { return memory.view() == std::string(memory.size(), 'x'); }

  const SocketPair sockets = SocketPair::Greet(tls, true, true);
  const Buffer memory = Await(pool->Acquire(4 * kPageBytes, MemoryLevel::kRequest));
  const Buffer peer_memory = Await(pool->Acquire(2 * kPageBytes, MemoryLevel::kRequest));
  TaskScope scope;
  std::unique_ptr<RdmaStream> peer;
  std::shared_ptr<RdmaConnection> caller;
  Transfer transfer;
  std::optional<Started> call;
  FrameHeader request;
  RdmaSegment source;
  RdmaSegment destination;
};

TEST_CASE_METHOD(Lender, "a peer reaches only what was lent, and only as it was lent", "[.rdma]") {
  auto how = &RdmaQueuePair::Write;
  RdmaSegment segment = destination;
  CHECK(source.address == reinterpret_cast<uintptr_t>(memory.data() + kPageBytes));
  CHECK(destination.address == source.address + kPageBytes);
  CHECK((source.length == kPageBytes && destination.length == kPageBytes));
  // Soft-RoCE checks an access against the whole registration, and not against the window.
  if (!peer->queue_pair().nic().name.starts_with("rxe")) {
    SECTION("one byte after") { segment = {segment.address + segment.length, 1, segment.key}; }
    SECTION("one byte before") { segment = {segment.address - 1, 1, segment.key}; }
  }
  SECTION("writing to a payload") { segment = source; }
  SECTION("reading a destination") { how = &RdmaQueuePair::Read; }
  SECTION("the pool's own key") {
    segment.key = peer->queue_pair().nic().RegistrationOf(memory.span())->rkey;
  }
  CHECK_THAT(Access(how, segment).ToString(), Catch::Contains("remote access error"));
  CHECK(untouched());
  CHECK(peer_memory.view() == std::string(peer_memory.size(), 'p'));
  CHECK(absl::IsUnavailable(call->Wait()));
}

TEST_CASE_METHOD(Lender, "a late write cannot land in memory that was handed back", "[.rdma]") {
  Must(Access(&RdmaQueuePair::Write, destination));
  REQUIRE_FALSE(untouched());
  SECTION("after the reply") {
    Send({{.call = request.call, .kind = FrameKind::kReply}});
    Must(call->Wait());
    CHECK_FALSE(caller->closed());
  }
  SECTION("after the peer froze") { CHECK(absl::IsUnavailable(call->Wait())); }
  SECTION("after the call was abandoned") {
    caller->Abandon(transfer);
    CHECK_THAT(call->Wait().ToString(), Catch::Contains("does not give back"));
  }
  std::ranges::fill(memory.span(), 'x');
  Post(&RdmaQueuePair::Write, destination);
  // A queue pair that is gone sends no refusal, so let a later transfer pass through the NIC.
  Must(Await(Echo(*connection, kEcho, kMiB, 1)));
  CHECK((!Poll().ok() || peer->queue_pair().busy()));
  CHECK(untouched());
}

TEST_CASE_METHOD(Lender, "a peer that breaks the framing over RDMA is disconnected", "[.rdma]") {
  RdmaFrameHeader header{{.call = request.call, .kind = FrameKind::kReply}};
  SECTION("huge message") { header.frame.message_bytes = UINT32_MAX; }
  SECTION("too many pieces") { header.destinations = UINT32_MAX; }
  SECTION("reply to nothing") { ++header.frame.call; }
  SECTION("payload with no memory") { header.frame = {.payload_bytes = 1, .kind = request.kind}; }
  Send(header);
  CHECK_THAT(call->Wait().ToString(), Catch::Contains("server sent"));
}

}  // namespace
}  // namespace redfs::testing
