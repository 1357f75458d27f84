// The table from method numbers to the parts of the server that answer them.
#pragma once

#include <functional>

#include "absl/container/flat_hash_map.h"
#include "base/check.h"
#include "rpc/connection.h"
#include "server/meta/sessions.h"

namespace redfs::meta {

template <typename Message>
absl::StatusOr<Reply> ToReply(const absl::StatusOr<Message>& result) {
  if (!result.ok()) return result.status();
  return Reply{.message = result->SerializeAsString()};
}

// Each method takes a protobuf message, and returns a StatusOr of one.
class Router {
 public:
  explicit Router(const Sessions& sessions) : sessions_(sessions) {}

  // For the mount whose lease the connection carries.
  template <typename Part, typename Result, typename Message>
  void ForMount(MethodId id, Part& part, Task<Result> (Part::*method)(Caller, const Message&)) {
    Add(id, [this, &part, method](Request request) {
      return Answer<Message>(part, method, std::move(request.message),
                             sessions_.CallerOn(request.connection));
    });
  }

  // For whoever has the cluster key.
  template <typename Part, typename Result, typename Message>
  void ForAnybody(MethodId id, Part& part, Task<Result> (Part::*method)(const Message&)) {
    Add(id, [&part, method](Request request) {
      return Answer<Message>(part, method, std::move(request.message));
    });
  }

  template <typename Part, typename Result, typename Message>
  void ForAnybody(MethodId id, Part& part,
                  Task<Result> (Part::*method)(std::shared_ptr<Connection>, const Message&)) {
    Add(id, [&part, method](Request request) {
      return Answer<Message>(part, method, std::move(request.message),
                             absl::StatusOr<std::shared_ptr<Connection>>(request.connection));
    });
  }

  // The task must be awaited at once.
  Task<absl::StatusOr<Reply>> Route(Request request) const {
    const auto handler = handlers_.find(request.method);
    if (handler == handlers_.end()) return Refuse(request.method);
    return handler->second(std::move(request));
  }

 private:
  using Handler = std::function<Task<absl::StatusOr<Reply>>(Request)>;

  void Add(MethodId id, Handler handler) {
    REDFS_CHECK(!handlers_.contains(id));
    handlers_[id] = std::move(handler);
  }

  template <typename Message, typename Part, typename Method, typename... From>
  static Task<absl::StatusOr<Reply>> Answer(Part& part, Method method, std::string bytes,
                                            absl::StatusOr<From>... from) {
    absl::Status known;
    (known.Update(from.status()), ...);
    CO_RETURN_IF_ERROR(known);
    CO_ASSIGN_OR_RETURN(const Message message, ParseMessage<Message>(bytes));
    auto task = (part.*method)(*std::move(from)..., message);
    co_return ToReply(co_await task);
  }

  static Task<absl::StatusOr<Reply>> Refuse(MethodId id) {
    co_return absl::UnimplementedError(
        fmt::format("this is a metadata server, and has no method {}", id));
  }

  const Sessions& sessions_;
  absl::flat_hash_map<MethodId, Handler> handlers_;
};

}  // namespace redfs::meta
