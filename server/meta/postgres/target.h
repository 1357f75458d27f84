// A PostgreSQL database, as a connection string names it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/status.h"

namespace redfs::meta::postgres {

class Target {
 public:
  using Settings = std::map<std::string, std::string>;  // By libpq's keywords.

  // Takes a postgresql:// URL or libpq's keyword=value form. Errors never quote it.
  static absl::StatusOr<Target> Parse(const std::string& text);

  // HOST:PORT[,HOST:PORT]/DATABASE, which is fit for logs.
  const std::string& name() const { return name_; }

  bool has_password() const {
    return hosts_.front().contains("password") || hosts_.front().contains("sslpassword");
  }

  // One for each host, any of which may be the primary.
  const std::vector<Settings>& hosts() const { return hosts_; }

  // The host to try first. All connections share it, so a dead host delays only one of them.
  size_t preferred() const { return preferred_; }
  void Prefer(size_t host) { preferred_ = host % hosts_.size(); }

 private:
  std::string name_;
  std::vector<Settings> hosts_;
  size_t preferred_ = 0;
};

}  // namespace redfs::meta::postgres
