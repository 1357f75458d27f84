#include "cli/admin_session.h"

#include "cli/ask_cluster.h"

namespace redfs {

absl::StatusOr<std::unique_ptr<AdminSession>> AdminSession::Open(const std::string& source,
                                                                 const std::string& key_file) {
  ASSIGN_OR_RETURN(const ClusterConfig config, ResolveCluster(source, key_file));
  ASSIGN_OR_RETURN(const TransportOptions options, config.LoadTransport());
  ASSIGN_OR_RETURN(std::unique_ptr<Loop> loop, Loop::Create());
  ASSIGN_OR_RETURN(ClusterStatus status, loop->Run(AskCluster(config, options)));
  std::unique_ptr<AdminSession> session(new AdminSession(config, options, std::move(loop)));
  session->status_ = std::move(status);
  ASSIGN_OR_RETURN(session->link_, session->Await(recovery::MetaLink::Connect(
                                       *session->transport_, config.metadata_servers)));
  return session;
}

AdminSession::~AdminSession() { Await(transport_->Stop()); }

}  // namespace redfs
