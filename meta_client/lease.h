// A mount's lease, and the connection that carries it: renews it, attaches again after a break,
// and holds calls back meanwhile.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/sync.h"
#include "meta_client/meta_client.h"
#include "meta_client/standby_calls.h"
#include "proto/meta.pb.h"

namespace redfs::meta_client {

// Whoever holds rights under the lease.
class Tenant {
 public:
  // When the kernel stops trusting all that it has been shown.
  virtual Instant KernelCachesExpireAt() const = 0;
  // Drops every cache, and lists what the mount still has to hold.
  virtual void Reclaim(wire::AttachRequest& request) = 0;
  // Says what has been lost, which after a fence is everything.
  virtual void OnAttachReply(const wire::AttachReply& reply) = 0;
  virtual void ShedGrants() = 0;
  virtual Task<wire::RecallReply> OnRecall(wire::RecallRequest request) = 0;

 protected:
  ~Tenant() = default;
};

struct CallOptions {
  // The server recognises a repeat only from the same mount id, so none is sent after a fence.
  bool changes_state = false;
  // If set, there is no time limit, and the call is EINTR rather than sent once this is true.
  const bool* interrupted = nullptr;
  bool background = false;  // It is no step of an operation on a name or a file.
};

class Lease final : private Service {
 public:
  Lease(MetaClientOptions options, const TransportOptions& transport, Tenant& tenant);

  // Tries each server once; but if only standbys answer, waits for one of them to take over.
  Task<absl::Status> Start();
  Task<> Stop();

  MountId mount() const { return mount_; }

  // For how much longer caches can be trusted; zero or less if they cannot be.
  Duration time_left() const;
  bool valid() const { return time_left() > Duration::zero(); }
  // Whether recalls can arrive.
  bool attached() const { return attached_; }

  // Sends the request again after each break, until there is an answer or io_timeout has passed.
  template <typename Response>
  Task<absl::StatusOr<Response>> Call(MethodId method, const google::protobuf::MessageLite& request,
                                      const CallOptions& options = kPlainCall) {
    CO_ASSIGN_OR_RETURN(const std::string reply, co_await Exchange(method, request, options));
    co_return ParseMessage<Response>(reply);
  }

  // Empty unless a standby has answered. It promises nothing about how recent its answer is.
  Task<std::optional<std::string>> AskStandby(MethodId method,
                                              const google::protobuf::MessageLite& request);

  // Sends a request now, if there is a connection, and never again: attaching makes up for it.
  void Post(MethodId method, const google::protobuf::MessageLite& request);

  // Has the calls that wait for a connection look at CallOptions::interrupted.
  void WakeCalls() { changed_.NotifyAll(); }

 private:
  static constexpr CallOptions kPlainCall{};

  Task<absl::StatusOr<Reply>> Handle(Request request) override;
  void OnClosed(Connection& connection) override;

  Task<absl::StatusOr<std::string>> Exchange(MethodId method,
                                             const google::protobuf::MessageLite& request,
                                             const CallOptions& options);
  Task<absl::StatusOr<std::string>> SendUntilAnswered(MethodId method,
                                                      const google::protobuf::MessageLite& request,
                                                      const CallOptions& options);
  Task<> Keep();
  Task<> Renew();
  Task<absl::Status> AttachToAny();
  Task<absl::Status> AttachOn(std::shared_ptr<Connection> connection);
  void Disconnect();

  const MetaClientOptions options_;
  Tenant& tenant_;
  const std::unique_ptr<Transport> transport_;
  StandbyCalls standby_{*transport_, options_.servers};
  std::shared_ptr<Connection> connection_;  // Set from when the request to attach is sent.
  size_t next_server_ = 0;
  bool attached_ = false;
  bool stopped_ = false;
  MountId mount_;
  bool is_new_ = true;
  uint64_t attempts_ = 0;
  uint64_t store_ = 0;
  Duration length_{};
  Duration expires_at_{};  // On CLOCK_BOOTTIME.
  absl::Status last_failure_;
  size_t calls_ = 0;
  Condition changed_;
  TaskScope tasks_;
};

}  // namespace redfs::meta_client
