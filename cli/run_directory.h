// How `redfs up` and `redfs down` find a server.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "base/fd.h"
#include "base/status.h"
#include "rpc/address.h"

namespace redfs {

// A folder in which a server keeps the file `pid` locked for as long as it lives, and writes the
// files `metrics` and `address` once it serves.
class RunDirectory {
 public:
  explicit RunDirectory(const std::string& path)
      : pid_file_(path + "/pid"),
        address_file_(path + "/address"),
        metrics_file_(path + "/metrics") {}

  const std::string& pid_file() const { return pid_file_; }

  // For the server, which keeps the result open. Fails if another server holds the folder.
  absl::StatusOr<Fd> Claim() const;
  absl::Status Announce(const Address& address) const;
  absl::Status AnnounceMetrics(const Address& address) const;

  // Nothing if no server is running; 0 if it runs in another pid namespace.
  absl::StatusOr<std::optional<pid_t>> Owner() const;
  absl::StatusOr<Address> AnnouncedAddress() const;
  void ForgetAddress() const;

 private:
  std::string pid_file_;
  std::string address_file_;
  std::string metrics_file_;
};

}  // namespace redfs
