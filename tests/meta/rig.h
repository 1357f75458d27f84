// A real metadata server and its clients, all on the test's loop. Under tests/mount/postgres.py the
// metadata is in three PostgreSQL databases, and tests tagged [rocksdb] are to be left out.
#pragma once

#include <sys/stat.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/sync.h"
#include "meta_client/cluster_status.h"
#include "meta_client/meta_client.h"
#include "proto/meta.pb.h"
#include "server/meta/open_stores.h"
#include "tests/support/support.h"

namespace redfs::testing {

inline constexpr ClusterId kCluster{0xc1};
inline constexpr Duration kShortLease = std::chrono::milliseconds(600);

// A connection on which a test speaks the protocol itself. By default it answers no recall.
class RawPeer {
 public:
  explicit RawPeer(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  template <typename Response>
  absl::StatusOr<Response> Call(MethodId method, const google::protobuf::MessageLite& request) {
    ASSIGN_OR_RETURN(const std::string reply,
                     Await(connection_->Call(method, request.SerializeAsString(), nullptr)));
    return ParseMessage<Response>(reply);
  }

  // Attempt 1 takes out a new lease.
  wire::AttachReply Attach(MountId mount, uint64_t attempt, wire::AttachRequest claims = {});
  void Close() { connection_->Close(); }
  bool closed() const { return connection_->closed(); }

 private:
  std::shared_ptr<Connection> connection_;
};

// The stores of a server that has stopped.
class OpenedStores {
 public:
  explicit OpenedStores(const MetaOptions& options)
      : term_(Must(Await(meta::OpenStoresAlone(options)))) {}
  ~OpenedStores() { Await(term_->Stop()); }

  meta::Stores& operator*() const { return term_->stores(); }
  meta::Stores* operator->() const { return &term_->stores(); }

 private:
  std::unique_ptr<meta::Term> term_;
};

class Rig {
 public:
  explicit Rig(Duration lease = std::chrono::seconds(10));
  ~Rig();

  void StartServer();
  void StopServer();
  void Restart();

  // Of this rig's server, unless the options name others.
  MetaClient& Mount(MetaClientOptions options = {});
  RawPeer Connect(Service* recalls = nullptr, const std::optional<Address>& server = {});
  ClusterStatus Status();

  MetaOptions& options() { return options_; }
  MetaServer& server() { return *server_; }

 private:
  TempDirectory directory_;
  MetaOptions options_;
  std::unique_ptr<MetaServer> server_;
  std::unique_ptr<Transport> transport_;
  std::vector<std::unique_ptr<MetaClient>> clients_;
};

// A call that runs while the test goes on.
template <typename T>
class Pending {
 public:
  explicit Pending(Task<T> task) { Spawn(Run(std::move(task), result_)); }

  bool done() const { return result_->has_value(); }
  T Get() {
    AwaitCondition([this] { return done(); });
    return std::move(**result_);
  }

 private:
  static Task<> Run(Task<T> task, std::shared_ptr<std::optional<T>> result) {
    *result = co_await task;
  }

  std::shared_ptr<std::optional<T>> result_ = std::make_shared<std::optional<T>>();
};

// Counts the round trips that the process's clients make from now on.
class RoundTrips {
 public:
  RoundTrips() { Take(); }
  // How many there were since the last time.
  uint64_t Take();

 private:
  uint64_t seen_ = 0;
};

int Errno(Task<absl::Status> call);
template <typename T>
int Errno(Task<absl::StatusOr<T>> call) {
  return ErrnoOf(Await(std::move(call)).status());
}

InodeId MakeFile(MetaClient& client, InodeId directory, const std::string& name);
InodeId MakeDirectory(MetaClient& client, InodeId directory, const std::string& name);
Attributes Stat(MetaClient& client, InodeId inode);
std::vector<DirectoryEntry> ListAll(MetaClient& client, InodeId directory);

// A 2+1 group on devices 1 to 3, whose shards have the origin `id`.
Group MakeGroup(uint64_t id, uint64_t length, bool closed);
// Makes all of a file the start of one new, closed group.
FileDelta WholeFile(uint64_t group_id, uint64_t size);
// Acquires the file, commits and releases it.
FileState Write(MetaClient& client, InodeId inode, FileDelta delta);

// A seed from Catch's --rng-seed, or a random one. It is printed.
uint64_t PickSeed();

}  // namespace redfs::testing
