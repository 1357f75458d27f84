// The cases tagged [any] hold for every transport: see rig.h.
#include "rpc/transport.h"

#include <fstream>

#include "tests/rpc/rig.h"

namespace redfs::testing {
namespace {

using std::chrono::milliseconds;

TEST_CASE_METHOD(Pair, "more payload than the server's budget comes back intact", "[any]") {
  std::vector<Task<absl::Status>> calls;
  for (uint64_t i = 0; i < 300; ++i) {
    calls.push_back(Echo(*connection, kEcho, i % 12 == 0 ? kMaxPayloadBytes - i : i * i, i * 37));
  }
  Must(Await(AllOf(std::move(calls))));
  CHECK(service.handled == 300);
}

TEST_CASE_METHOD(Pair, "requests start in the order of their calls, whatever their size", "[any]") {
  std::vector<size_t> sizes;
  std::vector<Task<absl::Status>> calls;
  for (uint64_t i = 0; i < 60; ++i) {
    sizes.push_back(i % 3 == 0 ? 0 : i * i * i % (200 * kKiB));
    calls.push_back(Echo(*connection, kEcho, sizes.back(), i));
  }
  Must(Await(AllOf(std::move(calls))));
  CHECK(service.payload_sizes == sizes);
}

TEST_CASE_METHOD(Pair, "the largest message goes both ways", "[any]") {
  const std::string message(SomeBytes(kMaxMessageBytes, 1).view());
  CHECK((Must(Await(connection->Call(kEcho, message, nullptr))) == message));
}

TEST_CASE_METHOD(Pair, "a payload in many pieces is gathered and scattered", "[any]") {
  const size_t pieces = GENERATE(100, 2000);
  const Buffer memory = Await(pool->Acquire(2 * pieces * 20, MemoryLevel::kRequest));
  std::ranges::copy(SomeBytes(memory.size(), 1).view(), memory.data());
  std::string expected(memory.view());
  Transfer transfer;
  for (size_t i = 0; i < pieces; ++i) {
    transfer.send.push_back(memory.Slice(20 * i, 10));
    transfer.receive.push_back(memory.span().subspan(20 * (pieces + i), 10));
    expected.replace(20 * (pieces + i), 10, transfer.send.back().view());
  }
  Must(Await(connection->Call(kEcho, "", &transfer)));
  CHECK((memory.view() == expected));
}

TEST_CASE_METHOD(Pair, "a reply that is longer than its room ends the connection", "[any]") {
  std::string room(20, 'x');
  Transfer transfer{{SomeBytes(11, 1)}, {std::span(room).first(10)}};
  CHECK(absl::IsUnavailable(Await(connection->Call(kEcho, "", &transfer)).status()));
  CHECK(room == std::string(20, 'x'));
}

TEST_CASE_METHOD(Pair, "a call may be abandoned at any moment", "[any]") {
  const Buffer payload = SomeBytes(2 * kMiB, 1);
  int cancelled = 0;
  for (int turns = 0; turns < 12; ++turns) {
    std::string destination(payload.size(), 'x');
    Transfer transfer{{payload}, {destination}};
    Started call(StatusOf(connection->Call(kEcho, "", &transfer)));
    for (int turn = 0; turn < turns; ++turn) Await(Yield());
    connection->Abandon(transfer);
    const absl::Status status = call.Wait();
    cancelled += absl::IsCancelled(status) ? 1 : 0;
    if (status.ok()) CHECK((destination == payload.view()));
    if (connection->closed()) {  // The peer was slow to give the memory back.
      REQUIRE(options.kind == TransportKind::kRdma);
      connection = Must(Await(client->Connect(address, nullptr)));
    }
    destination.assign(destination.size(), 'y');
    Must(Await(Echo(*connection, kEcho, 10, turns)));
    CHECK((destination == std::string(destination.size(), 'y')));
  }
  // On RDMA the peer may have answered before it hears of it.
  if (options.kind == TransportKind::kTcp) CHECK(cancelled > 0);
}

TEST_CASE_METHOD(Pair, "an error arrives with its code, text and errno", "[any]") {
  const absl::Status status = Await(connection->Call(kFail, "rmdir", nullptr)).status();
  CHECK(status == ErrnoError(ENOTEMPTY, "rmdir"));
  CHECK(ErrnoOf(status) == ENOTEMPTY);
}

TEST_CASE_METHOD(Pair, "a server can call its client", "[any]") {
  CHECK(Must(Await(connection->Call(kCallBack, "ping", nullptr))) == "ping");
  CHECK(client_service.handled == 1);
}

TEST_CASE_METHOD(Pair, "a host name is resolved", "[any]") {
  const auto named = Must(Await(client->Connect({"localhost", address.port}, nullptr)));
  Must(Await(Echo(*named, kEcho, 10, 1)));
}

TEST_CASE_METHOD(Pair, "a wrong key is refused", "[any]") {
  const auto stranger = Transport::Create(TestOptions(), nullptr);
  const absl::Status status = Await(stranger->Connect(address, nullptr)).status();
  Await(stranger->Stop());
  CHECK(absl::IsUnauthenticated(status));
  CHECK(service.handled == 0);
}

TEST_CASE_METHOD(Pair, "a stopped server is unavailable", "[any]") {
  Must(Await(Echo(*connection, kEcho, 1, 1)));
  Await(server->Stop());
  CHECK(absl::IsUnavailable(Await(Echo(*connection, kEcho, 1, 1))));
  CHECK(absl::IsUnavailable(Await(client->Connect(address, nullptr)).status()));
  CHECK(service.closed == 1);
}

TEST_CASE_METHOD(Pair, "a slow answer is waited for, beyond the silence limit", "[any]") {
  Started call(Echo(*connection, kHold, 100, 1));
  Await(Sleep(options.silence_limit * 3 / 2));
  CHECK_FALSE(call.ended());
  service.Release();
  Must(call.Wait());
}

TEST_CASE_METHOD(Pair, "a call that hangs on a live peer is given up at the answer limit",
                 "[any]") {
  options.answer_limit = milliseconds(400);
  const auto impatient = Transport::Create(options, nullptr);
  const auto hanging = Must(Await(impatient->Connect(address, nullptr)));
  const absl::Status status = Await(Echo(*hanging, kHold, 0, 1));
  Await(impatient->Stop());
  CHECK(absl::IsUnavailable(status));
  CHECK(ErrnoOf(status) == ETIMEDOUT);
}

TEST_CASE_METHOD(Pair, "an abandoned call's late reply is dropped, and the connection lives on",
                 "[any]") {
  std::string destination(kMiB, 'x');
  Transfer transfer{{SomeBytes(kMiB, 1)}, {destination}};
  Started call(StatusOf(connection->Call(kHold, "", &transfer)));
  AwaitCondition([&] { return service.handled == 1; });
  connection->Abandon(transfer);
  CHECK(absl::IsCancelled(call.Wait()));
  service.Release();
  Must(Await(Echo(*connection, kEcho, kMiB, 2)));
  CHECK(destination.find_first_not_of('x') == std::string::npos);
}

TEST_CASE_METHOD(Pair, "a connection stops reading at its limit of requests", "[any]") {
  std::vector<Task<absl::Status>> calls;
  for (size_t i = 0; i < kMaxRequestsInProgress + 50; ++i) {
    calls.push_back(StatusOf(connection->Call(kHold, "", nullptr)));
  }
  Started call(AllOf(std::move(calls)));
  AwaitCondition([&] { return service.handled >= static_cast<int>(kMaxRequestsInProgress); });
  CHECK(service.handled == kMaxRequestsInProgress);
  service.Release();
  Must(call.Wait());
}

TEST_CASE_METHOD(Pair, "an oversized call is refused before it is sent", "[any]") {
  CHECK(absl::IsInvalidArgument(Await(Echo(*connection, kEcho, kMaxPayloadBytes + 1, 1))));
  Must(Await(Echo(*connection, kEcho, 1, 1)));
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
