// The parts of the RDMA transport that need no device.
#include <arpa/inet.h>

#include <deque>
#include <random>
#include <set>

#include "rpc/on_demand_connection.h"
#include "rpc/rdma_credits.h"
#include "rpc/rdma_path.h"
#include "tests/rpc/rig.h"

namespace redfs::testing {
namespace {

// One end of a link, which uses its credits as RdmaStream does.
struct End {
  struct Message {
    RdmaCredits::Grant grant;
    bool data = false;
  };

  bool Send(End& peer, bool keep_alive) {
    std::optional<RdmaCredits::Grant> grant;
    if (unsent > 0) grant = credits.SendData();
    const bool data = grant.has_value();
    if (!data && (keep_alive || credits.grant_due())) grant = credits.SendBare();
    if (!grant) return false;
    unsent -= data ? 1 : 0;
    REQUIRE(--peer.posted >= 0);  // Or the receiver is not ready.
    peer.arrived.push_back({*grant, data});
    return true;
  }

  bool Receive() {
    if (arrived.empty()) return false;
    const Message message = arrived.front();
    arrived.pop_front();
    REQUIRE(credits.Receive(message.grant));
    if (message.data) {
      ++unread;
    } else {
      Repost(false);
    }
    return true;
  }

  bool Read() {
    if (unread == 0) return false;
    --unread;
    Repost(true);
    return true;
  }

  void Repost(bool data) {
    ++posted;
    credits.Reposted(data);
  }

  RdmaCredits credits;
  int posted = RdmaCredits::kDataMessages + RdmaCredits::kBareMessages;
  std::deque<Message> arrived;
  int unsent = 0;
  int unread = 0;
};

void Settle(End& a, End& b, bool reading) {
  for (int steps = 0; a.Send(b, false) || b.Send(a, false) || a.Receive() || b.Receive() ||
                      (reading && (a.Read() || b.Read()));
       ++steps) {
    REQUIRE(steps < 10'000);  // Or grants answer grants for ever.
  }
}

TEST_CASE("credits never overrun a receiver, and never leave an end stuck or mute") {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    std::array<End, 2> ends;
    std::array<int, 5> weights{};
    for (int& weight : weights) weight = 1 << (random() % 6);
    std::discrete_distribution<int> step(weights.begin(), weights.end());
    for (int i = 0; i < 600; ++i) {
      const size_t side = random() % 2;
      End& end = ends[side];
      const int kind = step(random);
      if (kind == 0) ++end.unsent;
      if (kind == 1 || kind == 2) end.Send(ends[1 - side], /*keep_alive=*/kind == 2);
      if (kind == 3) end.Receive();
      if (kind == 4) end.Read();
    }
    for (size_t i = 0; i < 20; ++i) {
      Settle(ends[0], ends[1], /*reading=*/false);
      REQUIRE(ends[i / 10].Send(ends[1 - (i / 10)], /*keep_alive=*/true));
    }
    Settle(ends[0], ends[1], /*reading=*/true);
    CHECK(ends[0].unsent + ends[1].unsent == 0);
  }
}

TEST_CASE("a grant of receives that the peer cannot have is refused") {
  RdmaCredits credits;
  REQUIRE(credits.SendData());
  CHECK_FALSE(credits.Receive({.data = 2}));
  CHECK_FALSE(credits.Receive({.bare = 1}));
  CHECK(credits.Receive({.data = 1}));
}

IpEndpoint Ip(const char* text) {
  IpEndpoint endpoint;
  endpoint.v4 = {AF_INET, 1, {inet_addr(text)}};
  return endpoint;
}

TEST_CASE("paths through near NICs come first, equals share the load, and failures are avoided") {
  std::vector<RdmaPath> all;
  for (const char* local : {"192.0.2.1", "192.0.2.2", "192.0.2.3"}) {
    for (const char* remote : {"192.0.2.11", "192.0.2.12"}) {
      all.push_back({Ip(local), Ip(remote), Ip(local).host() != "192.0.2.1",
                     Ip(remote).host() == "192.0.2.12"});
    }
  }
  std::set<std::string> chosen;
  for (uint64_t seed = 0; seed < 20; ++seed) {
    std::vector<RdmaPath> paths = all;
    RankPaths(paths, seed);
    const RdmaPath best = paths.front();
    chosen.insert(best.local.host() + " " + best.remote.host());
    DropFailedPath(paths);
    CHECK(paths.front().local_is_near);
    CHECK(paths.front().local.host() != best.local.host());
    CHECK(paths.front().remote.host() != best.remote.host());
  }
  CHECK(chosen == std::set<std::string>{"192.0.2.2 192.0.2.12", "192.0.2.3 192.0.2.12"});
}

TEST_CASE_METHOD(Pair, "an idle link is dropped, and calls wait in order for the next") {
  bool reachable = true;
  const OnDemandConnection::Dial dial = [&] {
    return client->Connect(reachable ? address : Address{"127.0.0.1", 0}, nullptr);
  };
  const auto lazy =
      std::make_shared<OnDemandConnection>(connection, dial, std::chrono::milliseconds(20));
  TaskScope scope;
  scope.Spawn(lazy->Run());
  AwaitCondition([&] { return service.closed == 1; });
  CHECK_FALSE(lazy->closed());

  Transfer unwanted{{SomeBytes(9, 1)}};
  Started first(Echo(*lazy, kEcho, 1, 1));
  Started abandoned(StatusOf(lazy->Call(kEcho, "", &unwanted)));
  Started second(Echo(*lazy, kHold, 2, 2));
  lazy->Abandon(unwanted);
  CHECK(absl::IsCancelled(abandoned.Wait()));
  Must(first.Wait());
  Await(Sleep(std::chrono::milliseconds(60)));
  service.Release();
  Must(second.Wait());
  CHECK(service.payload_sizes == std::vector<size_t>{1, 2});

  AwaitCondition([&] { return service.closed == 2; });
  reachable = false;
  CHECK(absl::IsUnavailable(Await(Echo(*lazy, kEcho, 1, 1))));
  CHECK(lazy->closed());
  Await(scope.Join());
}

}  // namespace
}  // namespace redfs::testing
