// What a command needs in order to work with a running cluster.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/loop.h"
#include "cli/config.h"
#include "meta_client/cluster_status.h"
#include "recovery/meta_link.h"

namespace redfs {

class AdminSession {
 public:
  // Takes what ResolveCluster() does, and fails as AskCluster() does.
  static absl::StatusOr<std::unique_ptr<AdminSession>> Open(const std::string& source,
                                                            const std::string& key_file);
  ~AdminSession();

  const ClusterConfig& config() const { return config_; }
  const TransportOptions& transport_options() const { return options_; }
  // As it was when the session began.
  const ClusterStatus& status() const { return status_; }
  const recovery::MetaLink& link() const { return *link_; }

  template <typename T>
  T Await(Task<T> task) {
    return loop_->Run(std::move(task));
  }

 private:
  AdminSession(ClusterConfig config, TransportOptions options, std::unique_ptr<Loop> loop)
      : config_(std::move(config)), options_(std::move(options)), loop_(std::move(loop)) {}

  const ClusterConfig config_;
  const TransportOptions options_;
  const std::unique_ptr<Loop> loop_;
  const std::unique_ptr<Transport> transport_ = Transport::Tcp(options_, nullptr);
  ClusterStatus status_;
  std::optional<recovery::MetaLink> link_;
};

}  // namespace redfs
