// redfs policy: shows and sets where a directory's new files are stored.

#include "proto/policy.h"

#include <sys/xattr.h>

#include <array>
#include <vector>

#include "absl/strings/str_split.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/values.h"
#include "proto/records.pb.h"

namespace redfs {
namespace {

absl::StatusOr<Policy> ReadPolicy(const std::string& path) {
  std::array<char, 256> value{};
  const ssize_t size = getxattr(path.c_str(), kPolicyXattr, value.data(), value.size());
  if (size < 0 && errno != ENODATA && errno != EOPNOTSUPP) return ErrnoError(errno, path);
  wire::Policy message;
  if (size < 0 || !message.ParseFromArray(value.data(), size)) {
    return BadInput("{} is not on a RedFS mount", path);
  }
  return FromWire(message);
}

absl::Status WritePolicy(const std::string& path, const Policy& policy) {
  RETURN_IF_ERROR(policy.Validate());
  const std::string value = ToWire(policy).SerializeAsString();
  if (setxattr(path.c_str(), kPolicyXattr, value.data(), value.size(), 0) == 0)
    return absl::OkStatus();
  if (errno == EPERM) return BadInput("only root and the owner of {} may set its policy", path);
  if (errno != ENODEV) return ErrnoError(errno, path);
  const std::string of_class = policy.device_class.empty()
                                   ? ""
                                   : fmt::format(" with devices of class {}", policy.device_class);
  return BadInput(
      "the cluster has too few failure domains{} for this policy, which needs one for each "
      "shard of a stripe; `redfs status` lists them",
      of_class);
}

absl::Status ParseCode(const std::string& text, Policy& policy) {
  policy.k = policy.m = 0;
  if (NormalizeName(text) == "default") return absl::OkStatus();
  const std::vector<std::string> parts = absl::StrSplit(text, '+');
  if (parts.size() != 2) return BadInput("'{}' is not K+M, such as 8+3, nor 'default'", text);
  const auto k = ParseCount(parts[0], 1, kMaxDataShards);
  const auto m = ParseCount(parts[1], kMinPolicyParityShards, kMaxParityShards);
  RETURN_IF_ERROR(Annotate(k.status(), "data shards"));
  RETURN_IF_ERROR(Annotate(m.status(), "parity shards"));
  policy.k = *k;
  policy.m = *m;
  return absl::OkStatus();
}

absl::StatusOr<std::chrono::seconds> ParseLifetime(const std::string& text) {
  if (NormalizeName(text) == "unknown") return std::chrono::seconds::zero();
  ASSIGN_OR_RETURN(const Duration lifetime, ParseDuration(text));
  return std::chrono::ceil<std::chrono::seconds>(lifetime);
}

}  // namespace

absl::Status PolicyCommand::Run() const {
  ASSIGN_OR_RETURN(Policy policy, ReadPolicy(path));
  if (code) RETURN_IF_ERROR(Annotate(ParseCode(*code, policy), "--code"));
  if (device_class)
    policy.device_class = NormalizeName(*device_class) == "any" ? "" : *device_class;
  if (lifetime) {
    const auto parsed = ParseLifetime(*lifetime);
    RETURN_IF_ERROR(Annotate(parsed.status(), "--lifetime"));
    policy.lifetime = *parsed;
  }
  if (code || device_class || lifetime) RETURN_IF_ERROR(WritePolicy(path, policy));

  const int64_t seconds = policy.lifetime.count();
  if (json) {
    PrintJson(JsonObject{{"k", policy.k},
                         {"m", policy.m},
                         {"class", policy.device_class},
                         {"lifetime_seconds", seconds}});
    return absl::OkStatus();
  }
  fmt::print("Code      {}\nClass     {}\nLifetime  {}\n",
             policy.k == 0 ? "default" : fmt::format("{}+{}", policy.k, policy.m),
             policy.device_class.empty() ? "any" : policy.device_class,
             seconds == 0 ? "unknown" : fmt::format("{} s", seconds));
  return absl::OkStatus();
}

}  // namespace redfs
